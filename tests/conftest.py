import os
import signal
from pathlib import Path

# A background job ignores Ctrl-C, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Likewise a hang-up, under `nohup`. A handler, unlike that, is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
# SciPy reads this when it is imported.
os.environ["SCIPY_ARRAY_API"] = "1"
for name in [name for name in os.environ if name.startswith("AFIELD_")]:
    if not name.startswith("AFIELD_TEST_"):
        del os.environ[name]
# `make test-grpc`: no worker has a socket, so the same tests run with every stream on gRPC.
if os.environ.get("AFIELD_TEST_TRANSPORT") == "grpc":
    os.environ["AFIELD_NO_LOCAL_SOCKET"] = "true"

import psutil  # noqa: E402
import pytest  # noqa: E402

import afield as af  # noqa: E402
from afield_proto import warm  # noqa: E402
from afield_service.launch import warm as warm_cluster  # noqa: E402
from contexts import as_default, out_of_sight  # noqa: E402
from daemons import Daemons  # noqa: E402
from routes import ROUTES  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def no_process_is_left_behind():
    yield
    _, alive = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=10)
    assert not [process.cmdline() for process in alive]


@pytest.fixture(scope="session", autouse=True)
def the_users_warm_cluster_is_out_of_sight(tmp_path_factory):
    os.environ["AFIELD_STATE_DIR"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def path_to_test_backends(tmp_path_factory):
    """With this PYTHONPATH, a worker finds the tests' own backends by their entry points."""
    metadata = tmp_path_factory.mktemp("site") / "afield_test_backends-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: afield-test-backends\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[afield.backends]\n"
        "boxes = boxes:devices\n"
        "twins = torch_twins:devices\n"
        "one = torch_one:devices\n"
        "nothing = builtins:list\n"
        "broken = a_module_that_is_not_installed:devices [fast]\n"
    )
    plugins = Path(__file__).parent / "service" / "backends" / "plugins"
    return os.pathsep.join([str(metadata.parent), str(plugins)])


@pytest.fixture(scope="session")
def shared_context(path_to_test_backends):
    ray, backend = os.environ.get("AFIELD_TEST_RAY"), os.environ.get("AFIELD_TEST_BACKEND")
    is_spread = bool(os.environ.get("AFIELD_TEST_SPREAD"))
    with pytest.MonkeyPatch.context() as patch:
        # `make test-cuda`: each worker has this device of PyTorch's, and no other.
        if os.environ.get("AFIELD_TEST_DEVICE"):
            patch.setenv("PYTHONPATH", path_to_test_backends, prepend=os.pathsep)
            backend = "one"
        context = af.connect(workers=2 + is_spread, spread=is_spread, ray=ray, backend=backend)
    if is_spread:
        # `make test-spread`: every tensor of two elements or more is in pieces.
        context._session.spread_above = 0
    with context, out_of_sight(context):
        yield context


@pytest.fixture
def ctx(shared_context):
    """A context on a private cluster of two workers. It is the default one during the test."""
    with as_default(shared_context):
        yield shared_context
    session = shared_context._session
    session.workers.settle(60)
    for failure in session.failures.unseen:
        session.failures.see(failure)


@pytest.fixture
def daemons(tmp_path):
    """Starts `afield` commands, and ends them after the test."""
    with Daemons(tmp_path) as started:
        yield started


@pytest.fixture(scope="module")
def module_daemons(tmp_path_factory):
    """For a cluster that the tests of one module share, each leaving it whole.

    Wait for a client script to exit: one that is killed leaves its context to the next test.
    """
    with Daemons(tmp_path_factory.mktemp("daemons")) as started:
        yield started


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """`afield up` with two workers, for tests that do it no harm."""
    with Daemons(tmp_path_factory.mktemp("cluster")) as started:
        yield started.up(workers=2)


@pytest.fixture
def client(cluster):
    """A new context on that cluster, with no tensors and no failures."""
    with af.connect(cluster.address, workers=2) as context:
        yield context


@pytest.fixture(params=ROUTES)
def routed(request, cluster):
    """The same, once by each route."""
    with af.connect(cluster.address, workers=2, **ROUTES[request.param]) as context:
        yield context


@pytest.fixture
def state(tmp_path, monkeypatch):
    """A folder of its own for the warm cluster, which is ended after the test."""
    monkeypatch.setenv("AFIELD_STATE_DIR", str(tmp_path / "state"))
    yield warm.folder()
    warm_cluster.stop()
