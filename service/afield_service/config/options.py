"""Command-line options, and the types of value that they take."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from afield_core.units import parse_duration, parse_size, parse_switch
from afield_proto.endpoint.address import Address

_LONGEST_WAIT_S = 86_400


class ValueType(NamedTuple):
    """A type of value for an option: its name in the help, and its parser.

    `parse` raises a ValueError that says what it expected.
    """

    name: str
    parse: Callable[[str], Any]


class Option(NamedTuple):
    """One setting as a user gives it: a flag, or the AFIELD_* variable of the same name."""

    flag: str
    type: ValueType
    default: str | None
    help: str
    # Its value is then a tuple, and its variable a list with commas.
    repeats: bool = False
    has_variable: bool = True

    @property
    def variable(self) -> str:
        return "AFIELD_" + self.flag.removeprefix("--").replace("-", "_").upper()


def count(least: int, most: int) -> ValueType:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            raise ValueError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return ValueType("N", parse)


def size(least: str, most: str) -> ValueType:
    def parse(text: str) -> int:
        if not parse_size(least) <= parse_size(text) <= parse_size(most):
            raise ValueError(f"{text!r} is not a size from {least} to {most}")
        return parse_size(text)

    return ValueType("SIZE", parse)


def one_of(name: str, *words: str) -> ValueType:
    def parse(text: str) -> str:
        if text.strip().lower() not in words:
            raise ValueError(f"{text!r} is not one of {', '.join(words)}")
        return text.strip().lower()

    return ValueType(name, parse)


def _parse_wait(text: str) -> float:
    if parse_duration(text) > _LONGEST_WAIT_S:
        raise ValueError(f"{text!r} is longer than a day")
    return parse_duration(text)


def _parse_advertised(text: str) -> Address:
    # Kubernetes gives a pod's IPv6 address without brackets.
    is_bare_ipv6 = text.count(":") > 1 and not set(text) & set("[/")
    return Address.parse_tcp(f"[{text.strip()}]" if is_bare_ipv6 else text, default_port=0)


def _parse_name(text: str) -> str:
    if not (0 < len(text.strip()) <= 100 and text.strip().isprintable()):
        raise ValueError(f"{text!r:.120} is not a name of 1 to 100 printable characters")
    return text.strip()


def _parse_amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (amount := float(text)) < 1 or (1 <= amount <= 4096 and amount.is_integer()):
            return amount
    raise ValueError(f"{text!r} is neither a whole number up to 4096 nor a fraction below 1")


def _parse_ray_address(text: str) -> str:
    word = text.strip().lower()
    if word.startswith("ray://"):
        raise ValueError(
            "Ray's client mode gives the workers no way back to this host. Run `afield up --ray "
            "auto` on a node of that cluster, and connect to it."
        )
    return word if word in ("auto", "local") else str(Address.parse_tcp(word, default_port=6379))


ADDRESS = ValueType("HOST:PORT", Address.parse)
ADVERTISED = ValueType("HOST[:PORT]", _parse_advertised)
AMOUNT = ValueType("AMOUNT", _parse_amount)
DURATION = ValueType("DURATION", parse_duration)
LISTEN = ValueType("HOST:PORT", Address.parse_tcp)
NAME = ValueType("NAME", _parse_name)
RAY_ADDRESS = ValueType("ADDRESS", _parse_ray_address)
SIZE = ValueType("SIZE", parse_size)
SWITCH = ValueType("", parse_switch)
WAIT = ValueType("DURATION", _parse_wait)
