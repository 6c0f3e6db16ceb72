"""Reads a proxy's answer out of the words in which gRPC reports it."""

import http
import re

# Nothing listens there, so no proxy stands between.
REFUSED = "Connection refused"

_STATUS = re.compile(r"(?:header with status: |HTTP status(?: code)?:? )(\d{3})", re.I)
_PHRASES = {status.value: status.phrase for status in http.HTTPStatus}
_NO_LOGIN = "afield cannot log in to a proxy: let its calls through"
_NO_DAEMON = "Check that the daemon is running, and that the proxy can reach it"
_BODY_LIMIT = "Lift its limit on a request's body: in nginx, `client_max_body_size 0`"
# Once a call has been answered, a proxy can only reset it.
_RESET = re.compile(r"RST_STREAM with error code 2\b")
_ADVICE = {
    401: _NO_LOGIN,
    403: _NO_LOGIN,
    404: "Check the address, and that the proxy passes gRPC on",
    413: _BODY_LIMIT,
    502: _NO_DAEMON,
    503: _NO_DAEMON,
    504: _NO_DAEMON,
}
# A status, a reset, or a page that ends with no status of gRPC's.
_ANSWERED = re.compile(r"header with status|RST_STREAM with error code [0-2]\b|END_STREAM|removed$")


def holds_the_connection(details: str) -> bool:
    """Whether the call reached a server that speaks HTTP/2, and got no daemon's answer."""
    return bool(_ANSWERED.search(details))


def answer_in(details: str) -> str | None:
    """What a web server has answered, and what to do about it."""
    if _RESET.search(details):
        return f"a proxy resets the call, as one does at a limit or a timeout. {_BODY_LIMIT}"
    if not (found := _STATUS.search(details)):
        return None
    status = int(found[1])
    answer = f"a proxy or a web server answers {status} {_PHRASES.get(status, '')}".rstrip()
    return f"{answer}. {_ADVICE.get(status, _ADVICE[404])}"
