"""Which context a new tensor goes to."""

import asyncio
import threading

import afield as af
from scenes import in_thread


def is_default(context):
    return af.ones(1).device in context.devices and af.asarray([1]).device in context.devices


def test_a_block_chooses_its_context_for_itself_and_for_threads_that_choose_none(cluster):
    first, second = af.connect(cluster.address), af.connect(cluster.address)
    assert is_default(second)
    with af.device(second.devices[1]):
        with first:
            assert is_default(first)
            assert in_thread(is_default, first).result()
        assert af.ones(1).device == second.devices[1]
    assert is_default(second)
    second.close()


def test_threads_keep_to_their_own_contexts(client, cluster):
    together = threading.Barrier(3, timeout=60)

    def work():
        with af.connect(cluster.address) as own:
            together.wait()
            found = is_default(own)
            together.wait()
        return found

    threads = [in_thread(work), in_thread(work)]
    together.wait()
    found = [is_default(client), in_thread(is_default, client).result()]
    together.wait()
    assert found + [thread.result() for thread in threads] == [True] * 4


def test_tasks_keep_to_their_own_contexts(cluster):
    async def work(context, together):
        with context:
            await together.wait()
            return is_default(context)

    async def main(contexts):
        together = asyncio.Barrier(3)
        return await asyncio.gather(*(work(context, together) for context in contexts))

    assert asyncio.run(main([af.connect(cluster.address) for _ in range(3)])) == [True] * 3
