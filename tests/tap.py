"""A TCP relay on loopback that keeps every byte, as an eavesdropper would."""

import contextlib
import socket
import socketserver
import threading


class Tap(socketserver.ThreadingTCPServer):
    """`target` may be set afterwards. `heard` has each direction of each connection."""

    daemon_threads = True

    def __init__(self, target=None):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.heard = target, []
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def finish_request(self, near, _):
        if self.target is None:
            return
        port = self.target.rpartition(":")[2]
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
            back = threading.Thread(target=self._carry, args=(far, near), daemon=True)
            back.start()
            self._carry(near, far)
            back.join()

    def _carry(self, source, sink):
        self.heard.append(kept := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(2**20):
                kept += data
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
