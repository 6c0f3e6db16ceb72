"""The S3 server of `data.py`, in a process of its own, so that its proxy has its own GIL."""

import contextlib
import multiprocessing
import os

import s3fs

from s3_server import S3Server


def _serve(folder, delay_s, line):
    with S3Server(folder) as server, contextlib.suppress(EOFError):
        line.send((server.environment, server.fs))
        while True:
            server.delay_s = delay_s
            line.recv()
            line.send((len(server.requests), server.bytes_served))
            server.reset()


class Store(contextlib.ExitStack):
    """`fs` has the delay, as have workers that start afterwards. `direct` is for set-up."""

    def __init__(self, folder, delay_s):
        super().__init__()
        spawning = multiprocessing.get_context("spawn")
        self._line, far = spawning.Pipe()
        server = spawning.Process(target=_serve, args=(folder, delay_s, far), daemon=True)
        with far:
            server.start()
        self.callback(server.join)
        self.callback(self._line.close)
        environment, self.direct = self._line.recv()
        # The user's own settings could lead to another server.
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            del os.environ[name]
        os.environ.update(environment)
        self.fs = s3fs.S3FileSystem(use_listings_cache=False)

    def traffic(self):
        """The requests and the bytes served since the last call."""
        self._line.send(None)
        return self._line.recv()
