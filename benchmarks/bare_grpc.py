"""The floor for anything built on grpcio: an echo on an open stream, and a stream of raw chunks.

Usage: python bare_grpc.py direct|threads|asyncio WORKLOAD...   (the last two are kinds of relay)

The server and the relay are processes of their own, and end when their standard input does.
They serve TCP on loopback, without TLS.
Whoever receives an array allocates a fresh one before the first chunk, and fills it in place.
"""

import asyncio
import contextlib
import functools
import json
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from afield_proto.shm import heap
from workloads import BULK_BYTES, bulk, median_seconds, scaled

CHUNK_BYTES = 2**20
METHODS = ("echo", "put", "get")


def chunks_of(array):
    data = memoryview(array).cast("B")
    return (bytes(data[at : at + CHUNK_BYTES]) for at in range(0, len(data), CHUNK_BYTES))


def array_of(chunks):
    array, at = np.empty(BULK_BYTES // 4, np.int32), 0
    data = memoryview(array).cast("B")
    for chunk in chunks:
        data[at : at + len(chunk)] = chunk
        at += len(chunk)
    assert at == BULK_BYTES
    return array


def dial(address, api=grpc):
    channel = api.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
    return {name: channel.stream_stream(f"/Bare/{name}") for name in METHODS}


def listen(server, methods):
    handlers = {name: grpc.stream_stream_rpc_method_handler(call) for name, call in methods.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", handlers)])
    print(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", flush=True)


def serve(methods):
    server = grpc.server(ThreadPoolExecutor(4))
    listen(server, methods)
    server.start()
    sys.stdin.read()
    server.stop(0).wait()


def endpoint():
    held = bulk()
    serve(
        {
            "echo": lambda messages, _: messages,
            "put": lambda chunks, _: iter([array_of(chunks)[-1].tobytes()]),
            "get": lambda *_: chunks_of(held),
        }
    )


def relay_on_threads(target):
    upstream = dial(target)
    serve({name: lambda messages, _, name=name: upstream[name](messages) for name in METHODS})


async def relay_on_asyncio(target):
    async def forward(method, messages, call):
        async for reply in method(messages):
            await call.write(reply)

    server, upstream = grpc.aio.server(), dial(target, grpc.aio)
    listen(server, {name: functools.partial(forward, upstream[name]) for name in METHODS})
    await server.start()
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(0)


@contextlib.contextmanager
def echo(methods):
    """Gives what makes one round trip."""
    outgoing, message = queue.SimpleQueue(), bytes(64)
    replies = methods["echo"](iter(outgoing.get, None))

    def action():
        outgoing.put(message)
        assert next(replies) == message

    yield action
    outgoing.put(None)
    assert not list(replies)


def roundtrip_us(methods):
    with echo(methods) as action:
        return 1e6 * median_seconds(action, scaled(2000), warmups=30)


def put_gb_s(methods):
    array = bulk()

    def action():
        assert list(methods["put"](chunks_of(array))) == [array[-1].tobytes()]

    return BULK_BYTES / 1e9 / median_seconds(action, 5)


def get_gb_s(methods):
    def action():
        assert array_of(methods["get"](iter(())))[-1] == BULK_BYTES // 4 - 1

    return BULK_BYTES / 1e9 / median_seconds(action, 5)


@contextlib.contextmanager
def served(route):
    with contextlib.ExitStack() as servers:
        address = ""
        for role in ["direct"] if route == "direct" else ["direct", route]:
            command = [sys.executable, __file__, "serve", role, address]
            server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            address = servers.enter_context(server).stdout.readline().decode().strip()
        yield dial(address)


def main(route, *wanted):
    with served(route) as methods:
        figures = {
            workload.__name__: workload(methods)
            for workload in (roundtrip_us, put_gb_s, get_gb_s)
            if workload.__name__ in wanted
        }
        print("FIGURES", json.dumps(figures), flush=True)


if __name__ == "__main__":
    # afield's own remedy for malloc's page faults, or this would be no floor.
    heap.keep_freed_chunks()
    match sys.argv[1:]:
        case ["serve", "direct", _]:
            endpoint()
        case ["serve", "threads", target]:
            relay_on_threads(target)
        case ["serve", "asyncio", target]:
            asyncio.run(relay_on_asyncio(target))
        case arguments:
            main(*arguments)
