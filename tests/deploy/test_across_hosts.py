"""Daemons and clients on hosts of their own: network namespaces with no way out."""

import shlex
import subprocess
import sys

import pytest

from daemons import AFIELD

TOKEN = {"AFIELD_TOKEN": "a token that is for tests"}

CLIENT = """
import socket, sys
import numpy as np
import afield as af

address, direct = sys.argv[1], sys.argv[2] == "direct"
with af.connect(address, workers=2, direct=direct, shared_memory=False, timeout=60) as ctx:
    values = np.arange(2**19)
    for source, target in (ctx.devices, ctx.devices[::-1]):
        moved = af.asarray(values, device=source).to_device(target)
        assert np.array_equal((moved + 1).numpy(), values + 1)
    print("copied")
    for line in sys.stdin:
        print("answer", eval(line))
"""

# A port that a NAT gateway forwards.
FORWARDER = """
import asyncio, sys

async def pour(reader, writer):
    while data := await reader.read(2**16):
        writer.write(data)
        await writer.drain()
    writer.close()

async def forward(reader, writer):
    inner_reader, inner_writer = await asyncio.open_connection(*sys.argv[2:])
    await asyncio.gather(pour(reader, inner_writer), pour(inner_reader, writer))

async def main():
    server = await asyncio.start_server(forward, "0.0.0.0", sys.argv[1])
    print("forwarding")
    await server.serve_forever()

asyncio.run(main())
"""


class Network:
    """Its hosts share one hosts file, and have no name server."""

    def __init__(self, daemons):
        self.daemons = daemons
        self.hosts_file, self.resolver_file = daemons.folder / "hosts", daemons.folder / "resolv"
        self.resolver_file.write_text("nameserver 127.0.0.1\n")
        self.name()
        self._links = 0

    def name(self, **addresses):
        entries = {"localhost": "127.0.0.1", **addresses}.items()
        self.hosts_file.write_text("".join(f"{address} {name}\n" for name, address in entries))

    def switch(self, addresses):
        """Join the hosts, each with its address."""
        switch = Host(self)
        switch.ip("link add switch up type bridge")
        for host, address in addresses.items():
            self._links += 1
            link = f"link{self._links}"
            switch.ip(f"link add {link} up master switch type veth peer {link} netns {host.pid}")
            host.ip(f"address add {address} dev {link} {'nodad' if ':' in address else ''}")
            host.ip(f"link set {link} up")


class Host:
    def __init__(self, network):
        self._daemons = network.daemons
        setup = (
            f"mount --bind {shlex.quote(str(network.hosts_file))} /etc/hosts && "
            f"mount --bind {shlex.quote(str(network.resolver_file))} /etc/resolv.conf && "
            "ip link set lo up && echo ready && exec cat"
        )
        holder = self._daemons.start(["unshare", "--net", "--mount", "sh", "-c", setup])
        holder.expect("ready")
        self.pid = holder.pid
        self._enter = ["nsenter", "--target", str(self.pid), "--net", "--mount"]

    def ip(self, command):
        subprocess.run([*self._enter, "ip", *command.split()], check=True)

    def afield(self, command):
        return self._daemons.start([*self._enter, *AFIELD, *command.split()], TOKEN)

    def python(self, source, *arguments):
        command = [sys.executable, "-u", "-c", source, *arguments]
        return self._daemons.start([*self._enter, *command], TOKEN)


@pytest.fixture
def network(daemons):
    probe = "unshare --net --mount ip link add one type veth peer two"
    tried = subprocess.run(probe, shell=True, capture_output=True, text=True)
    if tried.returncode:
        pytest.skip(f"no network namespace can be made here: {tried.stderr.strip()}")
    return Network(daemons)


@pytest.mark.parametrize(
    ("wildcard", "inside", "outside", "front_door"),
    [
        ("0.0.0.0", "192.0.2.{}/24", "198.51.100.{}/24", "198.51.100.1"),
        ("[::]", "2001:db8:1::{}/64", "2001:db8:2::{}/64", "[2001:db8:2::1]"),
    ],
    ids=["IPv4", "IPv6"],
)
def test_a_client_needs_a_route_to_the_coordinator_alone(
    network, wildcard, inside, outside, front_door
):
    hub, laptop, *workers = (Host(network) for _ in range(4))
    network.switch({host: inside.format(n) for n, host in enumerate([hub, *workers], start=1)})
    network.switch({hub: outside.format(1), laptop: outside.format(2)})
    network.name(hub=inside.format(1).partition("/")[0])
    hub.afield(f"coordinator --listen {wildcard}:7410")
    for host in workers:
        host.afield(f"worker --coordinator hub --listen {wildcard}:7411")
    client = laptop.python(CLIENT, front_door, "relayed")
    client.expect("copied")
    client.tell(f"socket.create_connection(({inside.format(2).partition('/')[0]!r}, 7411))")
    client.expect("Network is unreachable")


def test_the_workers_of_up_are_reached_from_other_hosts(network):
    hub, laptop, extra = (Host(network) for _ in range(3))
    network.switch({hub: "192.0.2.1/24", laptop: "192.0.2.2/24", extra: "192.0.2.3/24"})
    hub.afield("up --listen 0.0.0.0:7410")
    extra.afield("worker --coordinator 192.0.2.1 --listen 0.0.0.0:0")
    laptop.python(CLIENT, "192.0.2.1", "direct").expect("copied", 25)


@pytest.mark.slow
def test_a_worker_behind_a_gateway_says_it_is_unreachable_until_it_advertises(network):
    hub, gateway, hidden = (Host(network) for _ in range(3))
    network.switch({hub: "192.0.2.1/24", gateway: "192.0.2.2/24"})
    network.switch({gateway: "198.51.100.1/24", hidden: "198.51.100.2/24"})
    hub.afield("coordinator --listen 0.0.0.0:7410")
    hub.afield("worker --listen 0.0.0.0:7411")
    for port in ("7410", "7411"):
        gateway.python(FORWARDER, port, "192.0.2.1", port).expect("forwarding")
    gateway.python(FORWARDER, "9000", "198.51.100.2", "7412").expect("forwarding")

    join = "worker --coordinator 198.51.100.1 --listen 0.0.0.0:7412"
    unreachable = hidden.afield(join)
    unreachable.expect(r"cannot reach this worker at 192\.0\.2\.2:7412\. Check .* --advertise")
    check = hidden.afield("health --address 127.0.0.1:7412")
    assert check.wait() == 1 and "not in a cluster" in check.log
    unreachable.terminate()
    assert unreachable.wait(30) == 0

    hidden.afield(f"{join} --advertise 192.0.2.2:9000")
    hub.python(CLIENT, "127.0.0.1", "relayed").expect("copied")
    assert hidden.afield("health --address 127.0.0.1:7412").wait() == 0


@pytest.mark.slow
def test_names_may_resolve_late_and_the_coordinator_may_move(network):
    old, new, node, laptop = hosts = [Host(network) for _ in range(4)]
    network.switch({host: f"192.0.2.{n}/24" for n, host in enumerate(hosts, start=1)})
    first = old.afield("coordinator --listen 0.0.0.0:7410")
    join = "worker --coordinator hub --listen 0.0.0.0:0 --advertise node"
    workers = [node.afield(join) for _ in range(2)]
    workers[0].expect("waiting to join: the coordinator at hub:7410 does not answer")
    network.name(hub="192.0.2.1")
    workers[0].expect("cannot reach this worker at node:")
    network.name(hub="192.0.2.1", node="192.0.2.3")
    client = laptop.python(CLIENT, "hub", "relayed")
    client.expect("copied")

    first.kill()
    network.name(hub="192.0.2.2", node="192.0.2.3")
    new.afield("coordinator --listen 0.0.0.0:7410")
    client.tell("moved.to_device(ctx.devices[1])[-1].item() == values[-1]")
    client.expect("answer True")
