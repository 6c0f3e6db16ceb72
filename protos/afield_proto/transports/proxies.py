"""What to tell a user whose call was answered by a proxy or a web server, and not by a daemon."""

import http

from afield_proto.transports.error_text import Cause

_PHRASES = {status.value: status.phrase for status in http.HTTPStatus}
_NO_LOGIN = "afield cannot log in to a proxy: let its calls through"
_NO_DAEMON = "Check that the daemon is running, and that the proxy can reach it"
_BODY_LIMIT = "Lift its limit on a request's body: in nginx, `client_max_body_size 0`"
_ADVICE = {
    401: _NO_LOGIN,
    403: _NO_LOGIN,
    404: "Check the address, and that the proxy passes gRPC on",
    413: _BODY_LIMIT,
    502: _NO_DAEMON,
    503: _NO_DAEMON,
    504: _NO_DAEMON,
}


def answer_in(details: str) -> str | None:
    """What a web server has answered, and what to do about it."""
    if Cause.PROXY_RESET.found_in(details):
        return f"a proxy resets the call, as one does at a limit or a timeout. {_BODY_LIMIT}"
    if not (found := Cause.HTTP_STATUS.found_in(details)):
        return None
    status = int(found[1])
    answer = f"a proxy or a web server answers {status} {_PHRASES.get(status, '')}".rstrip()
    return f"{answer}. {_ADVICE.get(status, _ADVICE[404])}"
