"""A cluster's status as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CollectorRegistry, CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from afield_service.status import Entry

# What `generate_latest` writes. The library's own constant has moved on to later versions.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# No metric has a context as a label, since each context would leave a series behind.
_OF_EACH_WORKER = [
    (GaugeMetricFamily, "tensors", "live_tensors", "Live tensors."),
    (GaugeMetricFamily, "memory_bytes", "live_bytes", "What the live tensors hold."),
    (GaugeMetricFamily, "memory_limit_bytes", "memory_limit_bytes", "The limit for tensors."),
    (GaugeMetricFamily, "threads", "threads", "Threads for kernels."),
    (CounterMetricFamily, "ops", "ops", "Ops that have finished, failed or been skipped."),
    (CounterMetricFamily, "failures", "failures", "Ops that failed first-hand."),
    (CounterMetricFamily, "sent_bytes", "sent_bytes", "Arrays sent to clients and workers."),
    (CounterMetricFamily, "received_bytes", "received_bytes", "Arrays received from them."),
    (CounterMetricFamily, "cpu_seconds", "cpu_s", "Processor time, without that of helpers."),
]


class _Status(Collector):
    def __init__(self, data: Entry) -> None:
        self._data = data

    def collect(self) -> Iterator[Metric]:
        data, workers = self._data, self._data["workers"]
        yield GaugeMetricFamily("afield_workers", "Members of the cluster.", len(workers))
        yield GaugeMetricFamily("afield_contexts", "Open contexts.", len(data["contexts"]))
        yield GaugeMetricFamily("afield_view", "Rises with each join or loss.", data["view_id"])
        up = GaugeMetricFamily("afield_worker_up", "Whether it answered.", labels=["worker"])
        busy = GaugeMetricFamily(
            "afield_worker_busy_contexts", "Contexts with unfinished work.", labels=["worker"]
        )
        for worker in workers:
            name = worker["name"]
            up.add_metric([name], worker["answered"])
            if worker["answered"]:
                busy.add_metric([name], sum(each["worker"] == name for each in data["running"]))
        yield from (up, busy)
        for kind, name, key, meaning in _OF_EACH_WORKER:
            family = kind(f"afield_worker_{name}", meaning, labels=["worker"])
            # A zero for a silent worker would be taken for a counter's reset.
            for worker in (worker for worker in workers if worker["answered"]):
                family.add_metric([worker["name"]], worker[key])
            yield family


def render(data: Entry) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Status(data))
    return generate_latest(registry)
