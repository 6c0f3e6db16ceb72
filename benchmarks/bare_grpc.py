"""The floor for anything built on grpcio: an echo on an open stream, and a stream of raw chunks.

Usage: python bare_grpc.py direct|relayed WORKLOAD...

The server and the relay are processes of their own. Whoever receives an array allocates a fresh
one before the first chunk, and fills it in place.
"""

import contextlib
import json
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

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


def dial(port):
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    return {name: channel.stream_stream(f"/Bare/{name}") for name in METHODS}


def serve(upstream_port=None):
    """Serve until standard input ends: as a relay, if there is an upstream."""
    if upstream_port:
        methods = dial(upstream_port)
    else:
        held = bulk()
        methods = {
            "echo": lambda messages: messages,
            "put": lambda chunks: iter([array_of(chunks)[-1].tobytes()]),
            "get": lambda _: chunks_of(held),
        }
    handlers = {
        name: grpc.stream_stream_rpc_method_handler(lambda messages, _, call=call: call(messages))
        for name, call in methods.items()
    }
    server = grpc.server(
        ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("Bare", handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
    server.stop(0).wait()


def roundtrip_us(methods):
    outgoing, message = queue.SimpleQueue(), bytes(64)
    replies = methods["echo"](iter(outgoing.get, None))

    def action():
        outgoing.put(message)
        assert next(replies) == message

    seconds = median_seconds(action, scaled(2000), warmups=30)
    outgoing.put(None)
    return 1e6 * seconds


def put_gb_s(methods):
    array = bulk()

    def action():
        assert list(methods["put"](chunks_of(array))) == [array[-1].tobytes()]

    return BULK_BYTES / 1e9 / median_seconds(action, 5)


def get_gb_s(methods):
    def action():
        assert array_of(methods["get"](iter(())))[-1] == BULK_BYTES // 4 - 1

    return BULK_BYTES / 1e9 / median_seconds(action, 5)


def main(route, *wanted):
    with contextlib.ExitStack() as servers:
        port = ""
        for _ in range({"direct": 1, "relayed": 2}[route]):
            command = [sys.executable, __file__, "serve", port]
            server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            port = servers.enter_context(server).stdout.readline().decode().strip()
        methods = dial(port)
        figures = {
            workload.__name__: workload(methods)
            for workload in (roundtrip_us, put_gb_s, get_gb_s)
            if workload.__name__ in wanted
        }
        print("FIGURES", json.dumps(figures), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    else:
        main(*sys.argv[1:])
