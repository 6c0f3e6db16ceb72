"""Values that come from the environment, and not from the user."""

import pytest

import afield as af
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_service.config.settings import WorkerSettings, options_of
from daemons import afield


def test_a_private_cluster_does_not_take_the_token_of_the_environment(monkeypatch):
    monkeypatch.setenv("AFIELD_TOKEN", "the token of the whole team")
    with af.connect() as own, af.connect(own.address):
        assert "refused the token" in afield("status", "--address", own.address).stderr


def test_a_file_in_the_home_of_nobody_is_named():
    with pytest.raises(ValueError, match="cannot read the token file ~no-such-user/t"):
        Access.load(token_file="~no-such-user/t")


@pytest.mark.parametrize("text", ["fd00::7", "[fd00::7]"])
def test_an_ipv6_address_is_advertised_with_or_without_brackets(text):
    assert options_of(WorkerSettings)["advertise"].type.parse(text) == Address("fd00::7", 0)
