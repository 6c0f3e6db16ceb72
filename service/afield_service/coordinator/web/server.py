"""Serves the page, its data and the metrics, to whoever has the cluster's token."""

import asyncio
import base64
import contextlib
import functools
import hmac
import json
import logging
import math
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib import resources

from tornado import httpserver, netutil, web

from afield_core.errors import AfieldError
from afield_proto.endpoint import tokens
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.v1.cluster_pb2 import ClusterStatus
from afield_service.config.settings import SettingsError
from afield_service.coordinator.web import metrics
from afield_service.serving import grpc_server
from afield_service.status import stop_commands, summary

_log = logging.getLogger("afield.coordinator")
# However many are watching, workers are asked no more often than this.
_FRESH_S = 0.5
_IDLE_CONNECTION_S = 30
_REQUEST_BYTES = 16 * 2**10
_Ask = Callable[[], Awaitable[ClusterStatus]]
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Server": "afield",
}


class _StatusCache:
    """The latest status, which all readers of the page and the metrics share.

    Requests are tasks on the coordinator's event loop. `_lock` lets one of them refresh it.
    """

    def __init__(
        self, ask: _Ask, address: Address, commands_for: Callable[[str], dict[str, object]]
    ) -> None:
        self.commands_for = commands_for
        self._ask, self._address = ask, address
        self._lock = asyncio.Lock()
        self._latest: summary.Entry = {}
        self._gathered_at = -math.inf

    async def report(self) -> summary.Entry:
        async with self._lock:
            if time.monotonic() - self._gathered_at > _FRESH_S:
                asked_at = time.monotonic()
                data = summary.as_data(await self._ask(), str(self._address))
                self._latest, self._gathered_at = data | {"clock_s": asked_at}, time.monotonic()
            return self._latest


class _Handler(web.RequestHandler):
    """Answers one HTTP request, if it carries the token."""

    def initialize(self, cache: _StatusCache, token: str) -> None:
        self._cache, self._token = cache, token

    def set_default_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        if not hmac.compare_digest(self._offered_token(), self._token.encode()):
            self.set_header("WWW-Authenticate", 'Basic realm="afield", charset="UTF-8"')
            self._refuse(
                401,
                "This needs the cluster's token: as the password, with any user name, "
                "or in the header `Authorization: Bearer TOKEN`.",
            )

    async def get(self) -> None:
        try:
            await self._answer()
        except AfieldError as error:
            self._refuse(502, str(error))

    async def _answer(self) -> None:
        path = self.request.path
        if path == "/metrics":
            self._send(metrics.render(await self._cache.report()), metrics.CONTENT_TYPE)
        elif path == "/status.json":
            data = await self._cache.report() | self._cache.commands_for(self.request.host)
            self._send(json.dumps(data), "application/json")
        elif path in _FILES:
            name, kind = _FILES[path]
            file = resources.files(__package__).joinpath("page", name)
            self._send(file.read_bytes(), f"{kind}; charset=utf-8")
        else:
            self._refuse(404, "There is the page at /, /status.json and /metrics.")

    def _offered_token(self) -> bytes:
        # Tornado decodes headers as Latin-1.
        header = self.request.headers.get("Authorization", "").encode("latin-1")
        scheme, _, offered = header.partition(b" ")
        if scheme.lower() == b"basic":
            with contextlib.suppress(ValueError):
                return base64.b64decode(offered).partition(b":")[2].strip()
        return offered.strip() if scheme.lower() == b"bearer" else b""

    def _refuse(self, code: int, why: str) -> None:
        self.set_status(code)
        self._send(f"{why}\n", "text/plain; charset=utf-8")

    def _send(self, body: str | bytes, content_type: str) -> None:
        self.set_header("Content-Type", content_type)
        self.finish(body)


def _tls(access: Access) -> ssl.SSLContext | None:
    """Browsers reject a certificate that is made from the token, so it takes the user's own."""
    if not (access.own and access.identity_files):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*access.identity_files)
    if access.is_mutual and access.own.ca:
        context.load_verify_locations(cadata=access.own.ca.decode("ascii", "ignore"))
        context.verify_mode = ssl.CERT_REQUIRED
    return context


@contextlib.asynccontextmanager
async def running(
    listen: Address,
    access: Access,
    ask: _Ask,
    cluster: Address,
    commands: dict[str, str] | None = None,
) -> AsyncIterator[str]:
    """Gives its URL. `commands` are for a page that is served beside its reader."""
    if access.is_derived and not listen.is_loopback:
        raise SettingsError(
            f"cannot serve the page on {listen}: beyond loopback it needs a certificate that "
            "browsers accept. Give --tls-cert and --tls-key, or --no-tls behind a proxy that ends "
            "TLS, or keep the page on 127.0.0.1 and forward its port."
        )
    grpc_server.warn_if_in_clear(listen, access)
    # Tornado would log each URL, where someone may have put the token, and each failed handshake.
    for logger in ("tornado.access", "tornado.general"):
        logging.getLogger(logger).disabled = True
    commands_for: Callable[[str], dict[str, object]] = (
        (lambda _: {"commands": commands, "commands_note": ""})
        if commands
        else functools.partial(stop_commands.for_page, cluster, access)
    )
    given = {"cache": _StatusCache(ask, cluster, commands_for), "token": access.token}
    server = httpserver.HTTPServer(
        web.Application(default_handler_class=_Handler, default_handler_args=given),
        ssl_options=_tls(access),
        max_header_size=_REQUEST_BYTES,
        max_buffer_size=4 * _REQUEST_BYTES,
        idle_connection_timeout=_IDLE_CONNECTION_S,
        body_timeout=_IDLE_CONNECTION_S,
    )
    try:
        sockets = netutil.bind_sockets(listen.port, listen.host)
    except OSError as error:
        raise SettingsError(
            f"cannot serve the page on {listen}: {error.strerror}. "
            "Choose another address with --http."
        ) from None
    server.add_sockets(sockets)
    scheme, port = "https" if access.own else "http", sockets[0].getsockname()[1]
    url = f"{scheme}://{listen._replace(port=port)}/"
    _log.info("the page is at %s with /metrics", url)
    if access.is_default_token:
        _log.info("the page's password is the token in %s", tokens.default_path())
    try:
        yield url
    finally:
        server.stop()
        await server.close_all_connections()
