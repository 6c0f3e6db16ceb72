"""Each call of a py_function uses the function, and the user's modules, as they are then."""

import importlib
import os
import pickle
import random
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import afield as af
from daemons import status, until

SCALE = 2
TOKEN = {"AFIELD_TOKEN": "a token that is for tests"}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module of the user's own, in a folder that no worker was started with."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, source):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    yield write
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.fixture
def load(write):
    def load(name, source):
        write(f"{name}.py", source)
        is_loaded = name in sys.modules
        return importlib.reload(sys.modules[name]) if is_loaded else importlib.import_module(name)

    return load


@pytest.fixture
def elsewhere(monkeypatch):
    """The worker takes the client for one on another host, and so looks at none of its files."""
    monkeypatch.setattr("afield_proto.encoding.own_code.this_host", lambda: ("another host", ""))


def test_each_call_sees_globals_cells_defaults_and_arrays_as_they_are(ctx, monkeypatch):
    offset, table = 0, np.zeros(10**5)

    def compute(extra=[0]):  # noqa: B006
        return SCALE + offset + table[-1] + extra[0]

    function = af.py_function(compute, shape=(), dtype="float64")
    results = [function()]
    monkeypatch.setitem(globals(), "SCALE", 3)
    results.append(function())
    offset = 10
    results.append(function())
    table[-1] = 100
    results.append(function())
    compute.__defaults__[0][0] = 1000
    results.append(function())
    assert [each.item() for each in results] == [2, 3, 13, 113, 1113]


def test_what_a_call_does_to_its_own_values_does_not_reach_the_next(ctx, load):
    own = load(
        "own_counter",
        """
        import numpy as np
        calls, table = 0, np.zeros(1000)
        def count():
            global calls, made
            calls += 1
            table[0] += 1
            was_made, made = "made" in globals(), True
            return calls + table[0] + was_made
        """,
    )
    count = af.py_function(own.count)
    assert [count().item(), count().item()] == [2, 2]


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_random_generator_goes_on_from_call_to_call_until_it_changes_here(ctx, make):
    generator, twin = make(1), make(1)
    draw = af.py_function(lambda: generator.random())
    expected = [twin.random(), twin.random()]
    assert [draw().item(), draw().item()] == expected
    generator = make(1)
    assert draw().item() == expected[0]
    assert [generator.random(), generator.random()] == expected
    assert draw().item() == twin.random()


@pytest.mark.parametrize(
    "large",
    [
        np.arange(10**5),
        np.arange(2 * 10**5)[::2],
        [np.full(300, n) for n in range(300)],
        [{"n": n, "x": np.float32(n)} for n in range(5000)],
        "text" * 10**5,
    ],
    ids=["array", "strided", "arrays", "records", "text"],
)
def test_what_has_not_changed_is_not_sent_again(ctx, large):
    small = 0
    function = af.py_function(lambda: len(large) + small)
    function()
    before = ctx.stats().bytes_sent
    small = 10**6
    assert function().item() == len(large) + small
    assert ctx.stats().bytes_sent - before < 40_000


def test_a_methods_object_is_current_and_is_not_sent_again(ctx):
    class Model:
        @af.py_function
        def predict(self, x):
            return self.weights[-1] * x + self.bias

    model = Model()
    model.weights, model.bias = np.ones(10**5), af.asarray(1)
    assert model.predict(2).item() == 3
    before, model.bias = ctx.stats().bytes_sent, af.asarray(5)
    assert model.predict(2).item() == 7
    assert ctx.stats().bytes_sent - before < 10_000


def test_one_list_under_two_names_stays_one_list(ctx):
    grid = [[n, n] for n in range(1000)]
    row = grid[3]
    assert af.py_function(lambda: row is grid[3])().item()


def test_old_versions_do_not_pile_up(ctx):
    table = np.zeros(2**20)

    def read():
        return helper(), os.getpid()

    def helper():
        return table[0] if read else None

    def held():
        ctx.sync()
        return sum(worker["live_bytes"] for worker in status(ctx.address, token)["workers"])

    token = {"AFIELD_TOKEN": ctx._session.route.access.token}
    process = psutil.Process(af.py_function(read)()[1].item())
    before, resident = held(), process.memory_info().rss
    for version in range(16):
        table[0] = version
        assert af.py_function(read)()[0].item() == version
    assert held() - before < table.nbytes
    assert process.memory_info().rss - resident < 10 * table.nbytes


def test_a_reloaded_module_runs_its_new_code_and_an_edited_one_does_not(ctx, load, write):
    own = load("own_helper", "def f(x): return x + 1")
    function = af.py_function(lambda x: own.f(x))
    assert function(1).item() == 2
    write("own_helper.py", "def f(x): return x + 2")
    assert function(1).item() == 2
    importlib.reload(own)
    assert function(1).item() == af.py_function(own.f)(1).item() == 3


def test_a_package_travels_with_the_values_that_the_program_has_given_it(ctx, write, elsewhere):
    write("own_package/__init__.py", "from .inner.maths import scaled")
    write("own_package/config.py", "SCALE = 2\nSHIFT = 0")
    write(
        "own_package/inner/maths.py",
        """
        from .. import config
        def scaled(x, name):
            from ..config import SHIFT
            return x * getattr(config, name) + SHIFT
        """,
    )
    import own_package

    function = af.py_function(lambda x, name: own_package.scaled(x, name))
    assert function(5, "SCALE").item() == 10
    own_package.config.OTHER, own_package.config.SHIFT = 3, 1
    assert function(5, "OTHER").item() == 16
    del own_package.config.OTHER
    with pytest.raises(AttributeError, match="OTHER"):
        function(5, "OTHER")


def test_a_module_that_only_the_function_imports_travels_too(ctx, write, load, elsewhere):
    config = load("own_config", "SCALE = 2")
    write("own_lazy/deep.py", "import own_config\ndef f(): return own_config.SCALE")
    write("own_front.py", "from own_lazy.deep import *")

    @af.py_function
    def by_statement():
        import own_front

        return own_front.f()

    by_name = af.py_function(lambda: importlib.import_module("own_lazy.deep").f())
    assert by_statement().item() == 2
    config.SCALE = 3
    assert by_name().item() == 3
    write("own_lazy/deep.py", "import own_config\ndef f(): return -own_config.SCALE")
    assert by_statement().item() == -3
    assert "own_front" not in sys.modules
    importlib.import_module("own_front").f = lambda: 7
    assert by_statement().item() == 7
    del sys.modules["own_front"]
    assert by_statement().item() == -3


def test_a_module_that_only_a_file_names_is_found_on_the_clients_host(ctx, load, tmp_path):
    source = "class Model:\n    def value(self): return {}"
    saved = pickle.dumps(load("own_saved", source.format(1)).Model())
    function = af.py_function(lambda: pickle.loads(saved).value())
    assert function().item() == 1
    load("own_saved", source.format(2))
    assert function().item() == 2


def test_a_module_may_hold_what_cannot_be_pickled(ctx, load, tmp_path):
    own = load(
        "own_stateful",
        f"""
        import functools, logging, sqlite3, threading
        import afield as af

        LOCK, LOGGER, TENSOR = threading.Lock(), logging.getLogger("own"), af.ones(2)
        LOG = open({str(tmp_path / "log")!r}, "w", 1)
        STATE = {{"scale": 2, "database": sqlite3.connect(":memory:")}}

        @functools.cache
        def scale():
            return STATE["scale"]

        def log(x):
            with LOCK:
                LOGGER.debug("called")
                print(x, file=LOG)

        def query():
            return STATE["database"].execute("select 10").fetchone()[0] * scale()
        """,
    )
    with own.LOG:
        print("first", file=own.LOG)
        assert not af.py_function(lambda name: getattr(own, name).locked())("LOCK").item()
        af.py_function(own.log)("second")
    assert (tmp_path / "log").read_text() == "first\nsecond\n"
    with pytest.raises(TypeError, match=r"STATE cannot be pickled.*NoContextError.*af.resource"):
        af.py_function(own.query)()
    with pytest.raises(TypeError, match="as an argument"):
        af.py_function(lambda: own.TENSOR.sum())()

    source = Path(own.__file__).read_text().replace("af.ones(2)", "None")
    query = af.py_function(load("own_stateful", source).query)
    assert query().item() == 20
    own.STATE["scale"] = 3
    assert query().item() == 30
    own.LOG.close()


def test_a_module_may_hold_a_library_a_mapped_file_and_a_proxy(ctx, load, tmp_path):
    own = load(
        "own_system",
        f"""
        import ctypes, numpy as np

        class Proxy:
            def __init__(self, **values):
                self.values = values
            def __getattr__(self, name):
                return self.values[name]

        LIBC, CONFIG = ctypes.CDLL(None), Proxy(number=0)
        OUT = np.memmap({str(tmp_path / "out")!r}, "int64", "w+", shape=2)

        def store():
            OUT[1] = LIBC.abs(CONFIG.number)
        """,
    )
    own.CONFIG.values["number"] = -7
    af.py_function(own.store)()
    assert own.OUT.tolist() == [0, 7]


def test_a_lock_that_no_module_holds_is_refused(ctx, monkeypatch):
    impostor = type("Library", (), {"__slots__": (), "__class__": type(sys)})()
    monkeypatch.setitem(sys.modules, "made_by_cffi", impostor)
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot pickle.*lock"):
        af.py_function(lambda: lock.locked())()


CLASSES = """
    import abc, contextlib, dataclasses, enum, functools, typing

    T, Id, SCALE, REGISTRY = typing.TypeVar("T"), typing.NewType("Id", int), 1, {}

    class Mode(enum.Enum):
        FAST = 1

    class Planet(enum.Enum):
        EARTH = 1, 2
        def __init__(self, mass, radius):
            self.radius = radius

    class Pair(typing.NamedTuple):
        first: Id

    @dataclasses.dataclass(frozen=True, slots=True)
    class Options:
        mode: Mode = Mode.FAST
        tags: frozenset = frozenset("abcdef")

    class Box(abc.ABC, typing.Generic[T]):
        @functools.cached_property
        def size(self):
            return SCALE

    class Registered:
        def __init_subclass__(cls, *, key):
            REGISTRY[key] = cls.weight

    class Layer(Registered, key="layer"):
        weight = 1
        def value(self):
            return self.weight * SCALE

    @functools.singledispatch
    def measure(x):
        return 0

    @measure.register
    def _(x: Options):
        return SCALE

    @contextlib.contextmanager
    def scaled():
        yield SCALE

    def everything(options):
        with scaled() as scale:
            return (
                options.mode is Mode.FAST, Planet.EARTH.radius, Pair(Id(3)).first, Box().size,
                Layer().value(), measure(options), scale,
            )
"""


def test_classes_and_decorated_functions_behave_as_they_do_here(ctx, load, elsewhere):
    own = load("own_classes", CLASSES)
    everything = af.py_function(own.everything)
    for own.SCALE, own.Layer.weight in [(1, 1), (5, 7)]:
        assert tuple(x.item() for x in everything(own.Options())) == own.everything(own.Options())
    assert af.py_function(lambda x: pickle.loads(pickle.dumps(x)) == x)(own.Options()).item()


EXTENSION = """
#include <Python.h>
static PyObject *answer(PyObject *self, PyObject *none) { return PyLong_FromLong(42); }
static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "own_compiled", NULL, -1, methods};
PyMODINIT_FUNC PyInit_own_compiled(void) { return PyModule_Create(&module); }
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux's cc")
def test_a_compiled_extension_travels(ctx, write, tmp_path, elsewhere):
    write("own.c", EXTENSION)
    built = tmp_path / "own_compiled.so"
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["cc", "-shared", "-fPIC", include, "-o", built, tmp_path / "own.c"], check=True)
    import own_compiled

    # It keeps the next calls queued until the file is gone.
    af.py_function(lambda: until(lambda: not built.exists()), shape=(), dtype="bool")()
    results = [
        af.py_function(function, shape=(), dtype="int64")()
        for function in (own_compiled.answer, lambda: own_compiled.answer())
    ]
    built.unlink()
    assert [each.item() for each in results] == [42, 42]


def test_each_call_starts_in_the_clients_folder(ctx, tmp_path, monkeypatch):
    @af.py_function
    def read_and_leave():
        number = int(Path("number").read_text())
        os.chdir("/")
        return number

    for number in (1, 2):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "number").write_text(str(number))
        np.save(folder / "number.npy", number)
        monkeypatch.chdir(folder)
        assert read_and_leave().item() == read_and_leave().item() == number
        assert af.read("number.npy").item() == number
    shutil.rmtree(folder)
    for read in (read_and_leave, lambda: af.read("number.npy")):
        with pytest.raises(OSError, match="number"):
            read()
    assert af.read(tmp_path / "1" / "number.npy").item() == 1


def test_a_client_on_another_host_does_not_choose_the_folder(ctx, tmp_path, monkeypatch, elsewhere):
    monkeypatch.chdir(tmp_path)
    assert not af.py_function(lambda: os.path.samefile(".", tmp_path))().item()


@pytest.mark.parametrize(("first", "second"), [(af.special.erf, af.special.erfc), (af.sin, af.cos)])
def test_factories_that_differ_in_one_of_afields_functions_are_told_apart(ctx, first, second):
    def look_up(function):
        return af.resource(f"uses {first.__name__}", lambda: function.__name__)

    assert look_up(first) == look_up(first)
    with pytest.raises(ValueError, match="replace=True"):
        look_up(second)


def test_an_edited_factory_does_not_give_the_old_object(ctx, load):
    own, size = load("own_factory", "def make(size): return [1] * size"), 2
    total = af.py_function(sum)

    def look_up(**options):
        return af.resource("edited", lambda: own.make(size), **options)

    first = look_up()
    load("own_factory", "# Only its line has changed.\ndef make(size): return [1] * size")
    assert look_up() == look_up(replace=True) == first
    size = 3
    with pytest.raises(ValueError, match=r"'edited'.*replace=True"):
        look_up()
    size = 2
    load("own_factory", "def make(size): return [5] * size")
    with pytest.raises(ValueError, match=r"'edited'.*replace=True"):
        look_up()
    assert total(first).item() == 2
    assert total(look_up(replace=True)).item() == 10
    with pytest.raises(af.ResourceLostError, match="replaced"):
        total(first)


PROGRAM = """
    import numpy, os, pathlib, sys
    import afield as af
    import own_classes, own_helper

    os.chdir(os.path.dirname(__file__))
    af.connect(sys.argv[1])

    UNSEEDED = numpy.random.default_rng()

    def make():
        return [own_classes.everything(own_classes.Options()), {"a", "b", "c"}, UNSEEDED]

    @af.py_function
    def visit(shared):
        import own_lazy

        shared.append(None)
        return len(shared), own_helper.WHO, own_lazy.WHO, int(pathlib.Path("who").read_text())

    shared = af.resource("shared", make, "together")
    for _ in sys.stdin:
        print("saw", *(each.item() for each in visit(shared)))
"""


def test_two_programs_share_a_resource_but_not_their_modules_or_folders(daemons, tmp_path):
    cluster, programs = daemons.up("--allow-code", env=TOKEN), []
    for who in (1, 2):
        (folder := tmp_path / str(who)).mkdir()
        (folder / "who").write_text(str(who))
        (folder / "own_helper.py").write_text(f"WHO = {who}")
        (folder / "own_lazy.py").write_text(f"WHO = {who}")
        (folder / "own_classes.py").write_text(textwrap.dedent(CLASSES))
        (folder / "main.py").write_text("\n" * who + textwrap.dedent(PROGRAM))
        command = [sys.executable, "-u", folder / "main.py", cluster.address]
        programs.append(daemons.start(command, TOKEN | {"PYTHONHASHSEED": str(who)}))
    for visits, who in enumerate([1, 2, 1, 2], start=4):
        programs[who - 1].tell()
        programs[who - 1].expect(f"saw {visits} {who} {who} {who}\n")
