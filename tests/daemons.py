"""Real `afield` processes for tests, and waiting on conditions."""

import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil

import afield as af

AFIELD = [sys.executable, "-m", "afield_service"]


def until(condition, timeout_s=30):
    """The first true value of `condition()`."""
    give_up_at = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"not true within {timeout_s} s"
        time.sleep(0.01)
    return value


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def serving(handler):
    """The address of a gRPC server in this process, at which `handler` answers every call."""
    with ThreadPoolExecutor(8) as threads:
        server = grpc.server(threads, [handler])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def afield(*arguments, env=None):
    """Run a command that ends by itself."""
    return subprocess.run(
        [*AFIELD, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=60,
        env=os.environ | (env or {}),
    )


def status(address, env=None):
    done = afield("status", "--address", address, "--json", env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class Process(subprocess.Popen):
    """Its output goes to a file, which a test can wait on."""

    def __init__(self, command, log_path, env=None):
        self.log_path = log_path
        with open(log_path, "wb") as log:
            super().__init__(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
                start_new_session=True,
            )

    @property
    def log(self):
        return self.log_path.read_text()

    def expect(self, pattern, timeout_s=60):
        until(lambda: re.search(pattern, self.log) or self.poll() is not None, timeout_s)
        match = re.search(pattern, self.log)
        assert match, self.log
        return match

    def tell(self, line=""):
        self.stdin.write(f"{line}\n".encode())
        self.stdin.flush()


class Daemons(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.shows_logs = True
        self._count = 0

    def start(self, command, env=None):
        self._count += 1
        process = Process(list(map(str, command)), self.folder / f"{self._count}.log", env)
        self.callback(self._show_log, process)
        self.callback(_end, process)
        return process

    def script(self, source, *arguments, env=None):
        path = self.folder / f"script_{self._count}.py"
        path.write_text(textwrap.dedent(source))
        return self.start([sys.executable, "-u", path, *arguments], env)

    def coordinator(self, *flags, listen="127.0.0.1:0", env=None):
        process = self.start([*AFIELD, "coordinator", "--listen", listen, *flags], env)
        process.address = process.expect(r"listening on ([^\s\"]+)")[1]
        return process

    def worker(self, coordinator, name, *flags, env=None):
        return self.start(
            [*AFIELD, "worker", "--coordinator", coordinator, "--name", name, *flags], env
        )

    def up(self, *flags, workers=1, env=None):
        command = [*AFIELD, "up", "--workers", workers, "--listen", "127.0.0.1:0", *flags]
        process = self.start(command, env)
        process.address = process.expect(r"ready at (\S+)\. ")[1]
        return process

    def connect(self, *arguments, **options):
        return self.enter_context(af.connect(*arguments, **options))

    @contextlib.contextmanager
    def one_name(self, cluster, workers):
        """Each call of what it gives opens the same new name, which is emptied at the end."""
        name = f"n-{uuid.uuid4().hex[:8]}"
        yield functools.partial(self.connect, cluster.address, name=name, workers=workers)
        with af.connect(cluster.address, name=name) as context:
            context.kept.clear()

    def _show_log(self, process):
        if self.shows_logs and process.log:
            print(f"--- {' '.join(process.args[1:])}\n{process.log[-4000:]}")


def _end(process):
    family = []
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            family = psutil.Process(process.pid).children(recursive=True)
    for member in [process, *family]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    process.stdin.close()
