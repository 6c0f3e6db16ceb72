"""`afield health`, as a probe of readiness and of liveness."""

from daemons import afield, until
from rig import frozen


def test_a_worker_is_alive_without_its_coordinator_and_not_when_it_is_frozen(daemons):
    coordinator = daemons.coordinator()
    worker = daemons.worker(coordinator.address, "a")
    address = worker.expect(r"listening on ([^\s\"]+)")[1]
    worker.expect("registered with")
    assert afield("health", "--address", address).stdout == f"{address} is ready.\n"

    coordinator.kill()
    until(lambda: "is not in a cluster" in afield("health", "--address", address).stderr)
    alive = afield("health", "--alive", "--address", address)
    assert (alive.returncode, alive.stdout) == (0, f"{address} is alive.\n")
    with frozen(worker.pid):
        assert afield("health", "--alive", "--address", address).returncode == 1
