import os

import pytest

import afield as af
from contexts import as_default, out_of_sight


@pytest.fixture(scope="package")
def three_workers():
    ray, backend = os.environ.get("AFIELD_TEST_RAY"), os.environ.get("AFIELD_TEST_BACKEND")
    options = {"ray": ray, "ray_cpus": ray and 0.5, "backend": backend}
    with af.connect(workers=3, threads=1, **options) as context, out_of_sight(context):
        yield context


@pytest.fixture
def trio(three_workers):
    """A context of three workers. No failure is left unseen in it."""
    with as_default(three_workers):
        yield three_workers
        three_workers.sync()


@pytest.fixture
def group(trio):
    """The enclosing device, which spreads every tensor of two elements or more."""
    with af.device(group := af.DeviceGroup(trio.devices, spread_above=0)):
        yield group
