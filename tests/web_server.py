"""A real HTTP server on loopback, whose manners a test can change."""

import contextlib
import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class WebServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.redirects, self.asked = {}, {}, []
        self.bytes_served = 0
        # For the next requests. None answers as usual.
        self.statuses = []
        self.has_ranges = True
        self.validators = lambda content: {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        self.before_get = lambda: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def serve(self, folder):
        """Put up all files under it, as they are now."""
        for path in filter(Path.is_file, folder.rglob("*")):
            self.files[f"/{path.relative_to(folder)}"] = path.read_bytes()

    def __exit__(self, *exception):
        self.shutdown()
        super().__exit__(*exception)


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server = self.server
        server.asked.append(self.path)
        status, headers, body = 404, {}, b""
        if server.statuses and (planned := server.statuses.pop(0)):
            status = planned
        elif self.path in server.redirects:
            status, headers = 302, {"Location": server.redirects[self.path]}
        elif (content := server.files.get(self.path)) is not None:
            status, headers, body = 200, server.validators(content), content
            span = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
            if span and server.has_ranges:
                stop = int(span[2]) + 1 if span[1] and span[2] else None
                status, body = 206, content[int(span[1] or f"-{span[2]}") : stop]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.server.before_get()
        with contextlib.suppress(ConnectionError):
            body = self.do_HEAD()
            self.server.bytes_served += len(body)
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
