"""The causes of a failed call that gRPC tells only in the text of its error.

All matching of that text is done here. Use a status code, or `rpc.is_ours`, wherever one will do.
The channel's state is no help: it is the same for each way to fail to connect, and the same for a
proxy as for a daemon.
"""

import enum
import re


class Cause(enum.Enum):
    """A cause, with the pattern of gRPC's words for it."""

    # Each of these has the status UNAVAILABLE, as does any broken connection.
    # Nothing listens there, so no proxy stands between.
    REFUSED = "Connection refused"
    UNRESOLVED_NAME = "errors resolving|DNS resolution failed"
    UNANSWERED_PING = "(?i)ping timeout|keepalive"
    UNTRUSTED_CERTIFICATE = "(?i)CERTIFICATE_VERIFY_FAILED|not in peer cert|verification check"
    PEER_WITHOUT_TLS = "WRONG_VERSION_NUMBER"

    # A daemon's gRPC sends this without our metadata. Its status, RESOURCE_EXHAUSTED, is also that
    # of a proxy that sheds load, which another try may get past.
    MESSAGE_TOO_LARGE = "message larger than max"

    # gRPC gives a proxy's answer a status that a daemon or the network could have caused.
    HTTP_STATUS = r"(?i)(?:header with status: |HTTP status(?: code)?:? )(\d{3})"
    # Once a call has been answered, a proxy can only reset it.
    PROXY_RESET = r"RST_STREAM with error code 2\b"
    # Any answer in HTTP/2 but not in gRPC: a status, a reset, or a page that just ends.
    NOT_GRPC = r"header with status|RST_STREAM with error code [0-2]\b|END_STREAM|removed$"

    def found_in(self, error: str | Exception) -> re.Match[str] | None:
        """Takes gRPC's details, or an error of afield's that quotes them."""
        return re.search(self.value, str(error))
