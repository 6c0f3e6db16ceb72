"""A real S3 server, SeaweedFS, on loopback, behind a proxy whose manners a test can change."""

import contextlib
import fcntl
import http.client
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import s3fs

WEED = Path(__file__).parents[1] / ".venv-s3/bin/weed"
BUCKETS, REGION = ("private", "public"), "us-east-1"
_START_TIMEOUT_S = 60
_PIECE_BYTES = 2**20


class S3Server:
    """The bucket "private" needs credentials. Anyone may read and list the bucket "public".

    Both environments lead to the proxy. `fs` goes round it, so set-up shows in no count. The
    proxy has a thread for each connection, and they change the counts under one lock.
    """

    def __init__(self, folder):
        self._folder, self._lock = Path(folder).absolute(), threading.Lock()
        self.in_flight = 0
        self.reset()

    def reset(self):
        """Forget the counts and the manners, but keep the objects."""
        with self._lock:
            self.delay_s, self.before_request, self._failures = 0.0, lambda method, path: None, []
            self.loses_answer = lambda method, path: False
            self.requests, self.bytes_served, self.most_at_once = [], 0, 0

    def fail_next(self, count, status=503):
        with self._lock:
            self._failures = [status] * count

    def __enter__(self):
        # S3 clients look for credentials at a cloud's metadata address.
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            raise RuntimeError("S3Server needs a network with loopback alone: benchmarks/isolated")
        if not WEED.exists():
            raise RuntimeError("S3Server needs SeaweedFS: make .venv-s3/ready")
        key, secret = secrets.token_hex(8), secrets.token_hex(16)
        with contextlib.ExitStack() as stack:
            self._port = self._start_weed(stack, key, secret)
            self.fs = s3fs.S3FileSystem(
                key=key,
                secret=secret,
                endpoint_url=f"http://127.0.0.1:{self._port}",
                client_kwargs={"region_name": REGION},
                use_listings_cache=False,
                skip_instance_cache=True,
            )
            for bucket in BUCKETS:
                self.fs.call_s3("create_bucket", Bucket=bucket)
            proxy = stack.enter_context(_Proxy(self))
            self._stack = stack.pop_all()
        self.anonymous_environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}",
            "AWS_DEFAULT_REGION": REGION,
        }
        self.environment = self.anonymous_environment | {
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
        }
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def _start_weed(self, stack, key, secret):
        """Gives the port of its S3 gateway, once that listens."""
        self._folder.mkdir(parents=True, exist_ok=True)
        owner = {"name": "owner", "actions": ["Admin", "Read", "List", "Tagging", "Write"]}
        owner["credentials"] = [{"accessKey": key, "secretKey": secret}]
        anyone = {"name": "anonymous", "actions": ["Read:public", "List:public"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [owner, anyone]}))
        parts = ("master", "volume", "filer", "s3")
        ports = _free_ports([f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")])
        options = ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        # It ends with this thread, even if the tests are killed.
        command = ["setpriv", "--pdeathsig", "KILL", WEED, "-logtostderr", "server"]
        command += [f"-{name}={value}" for name, value in options.items()]
        log = self._folder / "log"
        with log.open("wb") as output:
            weed = subprocess.Popen(
                command,
                cwd=self._folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self._folder)},
                stdout=output,
                stderr=output,
            )
        stack.callback(weed.wait)
        # Asked to stop, it would take ten seconds.
        stack.callback(weed.kill)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not _is_listening(ports["s3.port"]):
            if weed.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.01)
        return ports["s3.port"]

    @contextlib.contextmanager
    def _admitted(self, method, path, span):
        """Gives the status that the request is to fail with, or None."""
        with self._lock:
            self.requests.append((method, path, span))
            self.in_flight += 1
            self.most_at_once = max(self.most_at_once, self.in_flight)
            failure = self._failures.pop() if self._failures else None
        try:
            self.before_request(method, path)
            if self.delay_s:
                time.sleep(self.delay_s)
            yield failure
        finally:
            with self._lock:
                self.in_flight -= 1

    def _count(self, size):
        with self._lock:
            self.bytes_served += size


def _free_ports(names):
    with contextlib.ExitStack() as stack:
        held = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names}
        return {name: listener.getsockname()[1] for name, listener in held.items()}


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.s3 = s3
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        super().__exit__(*exception)

    def handle_error(self, *arguments):
        # Clients are cancelled and killed.
        if not isinstance(sys.exception(), ConnectionError | http.client.IncompleteRead):
            super().handle_error(*arguments)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        self.far = http.client.HTTPConnection("127.0.0.1", self.server.s3._port)
        with contextlib.closing(self.far):
            super().handle()

    def forward(self):
        s3, size = self.server.s3, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            raise ConnectionResetError
        with s3._admitted(self.command, self.path, self.headers["Range"]) as failure:
            if failure:
                code = "SlowDown" if failure == 503 else "InternalError" if failure >= 500 else ""
                error = f"<Error><Code>{code or failure}</Code><Message>Planned</Message></Error>"
                self.answer(failure, {"Content-Type": "application/xml"}, error.encode())
                return
            # The signature covers Host, so that passes unchanged.
            headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
            self.far.request(self.command, self.path, body or None, headers)
            with self.far.getresponse() as response:
                if s3.loses_answer(self.command, self.path):
                    raise ConnectionResetError
                headers = {k: v for k, v in response.getheaders() if k != "Transfer-Encoding"}
                is_large = (response.length or 0) > 2**16
                start = response.read1(2**16) if is_large else response.read()
                s3._count(len(start))
                self.answer(response.status, headers, start)
                if is_large:
                    self.splice(response.length)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def answer(self, status, headers, start):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(start)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(start)

    def splice(self, left):
        """The kernel passes the bytes on with no copy, which leaves the cores to a benchmark."""
        outlet, inlet = os.pipe()
        try:
            with contextlib.suppress(PermissionError):
                fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIECE_BYTES)
            while left:
                held = os.splice(self.far.sock.fileno(), inlet, min(left, _PIECE_BYTES))
                if not held:
                    raise ConnectionResetError
                left -= held
                self.server.s3._count(held)
                while held:
                    held -= os.splice(outlet, self.connection.fileno(), held)
        finally:
            os.close(outlet)
            os.close(inlet)

    def log_message(self, *arguments):
        pass
