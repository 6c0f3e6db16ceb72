"""A stream's two ends on a made-up line, whose queue has no bound and whose clock is the test's."""

import heapq
import itertools

import pytest

from afield_core.errors import ProtocolError
from afield_proto import limits
from afield_proto.stream.link import Link
from afield_proto.v1 import stream_pb2 as pb
from raw import frame

DATA = memoryview(bytes(limits.FRAME_BYTES))


class Line:
    """One end of each stream always has more to send, unless `is_idle`."""

    def __init__(self, bits_per_s, round_trip_s, free_bytes=0, frame_s=0.0):
        self.bits_per_s, self.round_trip_s, self._free_bytes = bits_per_s, round_trip_s, free_bytes
        self.is_idle, self.longest_wait_s, self.now = False, 0.0, 0.0
        self._frame_s, self._free_at, self._arrived_bytes = frame_s, 0.0, 0
        self._events, self._order, self._streams = [], itertools.count(), []
        self.add_stream()
        self._post(limits.BEAT_S, None, None)

    def add_stream(self):
        sender, receiver = Link(), Link()
        receiver.answer(sender.dial(pb.Hello()))
        self._streams.append((sender, receiver))

    def share_used_in(self, seconds):
        """Runs for so long. It notes how long a cancel might have waited behind the data."""
        end, self._arrived_bytes, self.longest_wait_s = self.now + seconds, 0, 0.0
        self._send()
        while self._events[0][0] < end:
            self.now, _, link, arrival = heapq.heappop(self._events)
            if link is None:
                for each in itertools.chain(*self._streams):
                    each.beat()
                self._post(self.now + limits.BEAT_S, None, None)
            elif fresh := link.accept(arrival, self.now):
                self._arrived_bytes += len(fresh[1])
            self._send()
        self.now = end
        return 8 * self._arrived_bytes / self.bits_per_s / seconds

    def _send(self):
        for sender, receiver in self._streams:
            while leaving := sender.pull(self._take, self.now):
                self._free_bytes -= len(leaving)
                taken_s = 8 * len(leaving) / self.bits_per_s * (self._free_bytes < 0)
                self._free_at = max(self._free_at, self.now) + taken_s + self._frame_s
                self.longest_wait_s = max(self.longest_wait_s, self._free_at - self.now)
                self._post(self._free_at + self.round_trip_s / 2, receiver, leaving)
            while leaving := receiver.pull(lambda _: None, self.now):
                self._post(self.now + self.round_trip_s / 2, sender, leaving)

    def _take(self, nbytes):
        return None if self.is_idle else (pb.CHUNK, DATA[:nbytes])

    def _post(self, at, link, leaving):
        heapq.heappush(self._events, (at, next(self._order), link, leaving))


def used_for(seconds, line):
    line.share_used_in(seconds)
    return line


@pytest.mark.parametrize("round_trip_s", [0.001, 0.05, 0.6])
@pytest.mark.parametrize("bits_per_s", [256e3, 1e6, 20e6])
def test_a_line_is_kept_full_with_about_a_second_queued(bits_per_s, round_trip_s):
    line = used_for(10, Line(bits_per_s, round_trip_s))
    assert line.longest_wait_s < 1.5
    assert line.share_used_in(40) > 0.95
    assert line.longest_wait_s < 1.5


def test_streams_that_share_a_line_do_not_add_up_their_queues():
    line = Line(1e6, 0.02)
    for _ in range(7):
        line.share_used_in(3)
        line.add_stream()
    assert line.share_used_in(300) > 0.95
    assert line.longest_wait_s < 3


def test_streams_that_start_at_once_leave_time_for_a_pings_answer():
    line = Line(256e3, 0.02)
    for _ in range(7):
        line.add_stream()
    line.share_used_in(60)
    assert line.longest_wait_s < limits.PING_INTERVAL_S


def test_an_end_that_is_slow_with_each_frame_is_sent_large_ones():
    line = used_for(10, Line(10e9, 0.001, frame_s=0.1))
    frames_per_s = line.share_used_in(5) * line.bits_per_s / 8 / limits.FRAME_BYTES
    assert frames_per_s > 9


def test_a_long_fat_line_is_full_after_six_round_trips():
    line = used_for(6 * 0.02, Line(4e9, 0.02))
    assert line.share_used_in(0.1) > 0.95


def test_a_burst_that_a_limiter_lets_through_is_not_taken_for_the_rate():
    line = used_for(20, Line(1e6, 0.001, free_bytes=2**16))
    assert line.longest_wait_s < 3


def test_the_queue_follows_a_rate_that_drops_and_recovers():
    line = used_for(2, Line(20e6, 0.02))
    line.bits_per_s = 1e6
    line.share_used_in(25)
    assert line.share_used_in(5) > 0.9
    assert line.longest_wait_s < 1.5
    line.bits_per_s = 100e6
    line.share_used_in(1)
    assert line.share_used_in(2) > 0.9


def test_a_route_that_grows_longer_is_filled_again():
    line = used_for(1, Line(20e6, 0.002))
    line.round_trip_s = 0.3
    line.share_used_in(15)
    assert line.share_used_in(10) > 0.88


def test_a_rate_is_not_trusted_after_a_long_pause():
    line = used_for(1, Line(200e6, 0.02))
    line.is_idle = True
    line.share_used_in(15)
    line.is_idle, line.bits_per_s = False, 256e3
    line.share_used_in(10)
    assert line.longest_wait_s < 1.5


def test_parts_without_an_end_are_refused_at_a_bound():
    link = Link()
    link.answer(Link().dial(pb.Hello()))
    with pytest.raises(ProtocolError, match="parts of one body"):
        for number in range(1, 2 + limits.BODY_BYTES // len(DATA)):
            link.accept(frame(pb.PART, number, DATA), 0)
