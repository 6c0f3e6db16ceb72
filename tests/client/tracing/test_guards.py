"""A traced function follows what it reads from outside itself, and nothing else."""

import cProfile
import importlib
import sys
import textwrap
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import afield as af

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, enum, functools, logging, operator
import itertools, os, queue, random, threading, time, types, weakref
import numpy as np
import afield as af
from types import SimpleNamespace as NS
class Box:
    def __init__(self, **attributes): self.__dict__.update(attributes)
"""


def program(source):
    """The globals of a user's module."""
    names = {"__name__": "users_program"}
    exec(PRELUDE + textwrap.dedent(source), names)
    return names


def counted(fn):
    traces = []
    return af.function(lambda x: traces.append(1) or fn(x)), traces


# A program with a function `f`, what must leave its trace alone, and changes that it must follow.
CASES = {
    "global": ("r = 2.5; n = 0\nf = lambda x: x * r", "n = 1; r = float('2.5')", "r = 3", "r = 4"),
    "signed zero": ("r = 0.0\nf = lambda x: af.copysign(x, r)", "", "r = -0.0"),
    "nan": ("r = np.nan\nf = lambda x: x * (2 if r != r else r)", "r = float('nan')", "r = 0.5"),
    "shadowed built-in": ("f = lambda x: x * abs(-2)", "n = 1", "abs = lambda n: 7"),
    "untaken branch": (
        "on = False; n = 0\nf = lambda x: x * n if on else x",
        "n = 2",
        "on = True",
        "n = 3",
    ),
    "cell": (
        """
        def make(r, n):
            def put(a, b):
                nonlocal r, n
                r, n = a, b
            return lambda x: sum(x * r for _ in range(2)) if r else n, put
        f, put = make(2, 0)
        """,
        "put(2, 1)",
        "put(3, 1)",
    ),
    "two closures of one code": (
        "make = lambda r: lambda x: x * r\ng, h = make(2), make(3)\nf = lambda x: g(x) - h(x)",
        "",
        "h.__closure__[0].cell_contents = 2",
        "g = make(5)",
    ),
    "defaults": (
        "def f(x, a=2, d={'r': 1, 'n': 0}, *, k=1): return x * a * d['r'] + k",
        "f.__defaults__[1]['n'] = 1",
        "f.__defaults__[1]['r'] = 2",
        "f.__defaults__ = (3, {'r': 2})",
        "f.__kwdefaults__['k'] = 5",
    ),
    "nested attributes": (
        """
        class Model(Box):
            def forward(self, x):
                for layer in self.layers:
                    x = x * layer.r
                return x if self.layers[0].training else -x
        m = Model(layers=[Box(r=2, training=True, n=0), Box(r=3)], step=0, history=[])
        f = m.forward
        """,
        "m.step += 1; m.history.append(1); m.layers[0].n = 1; m.layers[1].training = 0",
        "m.layers[0].training = False",
        "m.layers[1].r = 5",
        "m.layers.append(Box(r=7))",
        "m.layers[1] = Box(r=11)",
    ),
    "slots, properties and class attributes": (
        """
        class Base:
            __slots__ = ("_r", "n")
            shift = 1
            r = property(lambda self: self._r)
            def __call__(self, x): return x * self.r + self.shift
        class Model(Base):
            def __call__(self, x): return super().__call__(x) * type(self).twice(2)
            twice = staticmethod(lambda n: 2 * n)
        f = Model(); f._r = 2
        """,
        "f.n = 1; Base.other = 1",
        "f._r = 3",
        "Base.shift = 2",
        "f.shift = 3",
        "Base.r = property(lambda self: 9)",
        "Base.__call__ = lambda self, x: x",
        "Model.twice = staticmethod(abs)",
        "Model.__call__ = lambda self, x: -x",
    ),
    "dataclass": (
        """
        C = dataclasses.make_dataclass("C", ["r", "n"]); c = C(2, 0)
        f = lambda x: x * c.r
        """,
        "c.n = 1; c = C(2, 1)",
        "c.r = 3",
        "c = C(4, 0)",
    ),
    "namespace": ("c = NS(r=2)\nf = lambda x: x * c.r", "c = NS(r=2, n=1)", "c.r = 3"),
    "named tuple": (
        "C = collections.namedtuple('C', 'r n'); c = C(2, [])\nf = lambda x: x * c.r",
        "c = C(2, [1])",
        "c = C(3, [])",
    ),
    "enum": (
        "M = enum.Enum('M', 'A B'); m = M.A\nf = lambda x: x * (2 if m is M.A else 3)",
        "m = M(1)",
        "m = M.B",
    ),
    "computed names": (
        """
        m = Box(w0=2, w1=3, n=0); d = {"w0": 1, "w1": 1, "n": 0}
        f = lambda x: x * sum(getattr(m, f"w{i}") * d["w" + str(i)] for i in range(2))
        """,
        "m.n = d['n'] = 1",
        "m.w1 = 4",
        "d['w0'] = 2",
    ),
    "a name that is not worked out": (
        "m = Box(r=2)\nf = lambda x: x * getattr(m, chr(114)) * getattr(m, chr(115), 1)",
        "m.r = 2",
        "m.r = 3",
        "m.s = 3",
    ),
    "absent attribute": (
        "m = Box()\nf = lambda x: x * getattr(m, 'r', 2) + hasattr(m, 's')",
        "m.n = 1",
        "m.r = 3",
        "m.s = 0",
        "del m.r",
    ),
    "__getattr__ and __getattribute__": (
        """
        class A(Box):
            def __getattr__(self, name): return self.__dict__["d"][name]
        class B(Box):
            def __getattribute__(self, name): return object.__getattribute__(self, name)
        class D(dict): __getattr__ = dict.__getitem__
        a, b, d = A(d={"r": 2}), B(r=3), D(r=5)
        f = lambda x: x * a.r * b.r * d.r
        """,
        "a.d['n'] = b.n = d['n'] = 1",
        "a.d['r'] = 3",
        "b.r = 4",
        "d['r'] = 6",
    ),
    "results of calls": (
        """
        a, b, c, d = Box(r=2, n=0), Box(r=3), Box(r=5), Box(r=7)
        get, weak = lambda: a, weakref.ref(b)
        cached = functools.cache(lambda: Box(r=1)); cached()
        f = lambda x: x * get().r * weak().r * operator.attrgetter("r")(c) * cached().r * (
            vars(d)["r"])
        """,
        "a.n = 1",
        *(f"{each}.r += 1" for each in ("a", "b", "c", "d", "cached()")),
    ),
    "returned containers": (
        """
        class Model(Box):
            options = property(lambda self: self._options)
        K = enum.Enum("K", "R N")
        m, d = Model(_options={"r": 2}), {K.R: 3}
        get, cached = lambda: d, functools.cache(lambda: {"r": 1})
        f = lambda x: x * m.options["r"] * get()[K.R] * cached()["r"]
        """,
        "m.options['n'] = d[K.N] = 1",
        "cached()['r'] = 2",
        "m.options['r'] = 3",
        "d[K.R] = 4",
        "cached.cache_clear()",
    ),
    "objects that the trace makes": (
        """
        class Part:
            r = s = 2
            def __init__(self, k=1): self.k = k
            def g(self, x): return x * self.r * self.k
        def f(x):
            part = Part()
            return part.g(x) * Part().s
        """,
        "Part.n = 1",
        "Part.r = 3",
        "Part.s = 3",
        "Part.__init__.__defaults__ = (2,)",
    ),
    "read in another thread": (
        """
        from concurrent.futures import ThreadPoolExecutor
        r = 2
        def f(x):
            with ThreadPoolExecutor() as pool: return x * pool.submit(lambda: r).result()
        """,
        "n = 1",
        "r = 3",
    ),
    "copies": (
        """
        C = dataclasses.make_dataclass("C", ["r", "s"]); a, b, c = C(2, 0), Box(r=[3]), C(5, 0)
        f = lambda x: x * dataclasses.replace(a, s=1).r * copy.deepcopy(b).r[0] * (
            dataclasses.asdict(c)["r"])
        """,
        "",
        "a.r = 3",
        "b.r[0] = 4",
        "c.r = 6",
    ),
    "match": (
        """
        m = Box(r=2)
        def f(x):
            match m:
                case Box(r=r): return x * r
        """,
        "",
        "m.r = 3",
    ),
    "dict items": (
        """
        d = {"r": 2, "n": 0, "on": 0, "log": []}
        def scale(x, options): return x * options["r"] * options.get("s", 1) + ("on" in options)
        f = lambda x: scale(x, options=d)
        """,
        "d['n'] = d['on'] = d['new'] = 1; d['log'].append(1); d = dict(d)",
        "d['r'] = 3",
        "d['s'] = 2",
        "del d['on']",
    ),
    "iterated containers": (
        """
        d, rows, s, q = {"a": 1, "b": af.ones(())}, [[1], [2]], {1}, collections.deque([1])
        o = collections.OrderedDict(a=1, b=2)
        f = lambda x: x * sum(d.values()) * np.sum(rows) * sum(s) * q[-1] * [*o.values()][0]
        """,
        "rows = [[1], [2]]; d = dict(d); s = {1}",
        "d['c'] = 1",
        "d['b'] = af.zeros(())",
        "rows[0][0] = 5",
        "rows.append([1])",
        "s.add(2)",
        "q.append(3)",
        "o.move_to_end('a')",
    ),
    "loop over dicts": (
        """
        layers = [{"r": 2, "n": 0}]
        def f(x):
            for layer in layers: x = x * layer["{}".format("r")]
            return x
        """,
        "layers[0]['n'] = 1",
        "layers[0]['r'] = 3",
        "layers.append({'r': 2})",
    ),
    "proxy": (
        "m = Box(r=2); p = weakref.proxy(m)\nf = lambda x: x * p.r",
        "m.n = 1",
        "m.r = 3",
    ),
    "cached property": (
        """
        class Model(Box):
            twice = functools.cached_property(lambda self: 2 * self.r)
        m = Model(r=2)
        f = lambda x: x * m.twice
        """,
        "m.n = 1",
        "m.twice = 5",
    ),
    "a part that the first trace builds": (
        """
        class Part:
            def __init__(self): self.r = 2
        m = Box(part=None, options=None)
        def f(x):
            if m.part is None: m.part, m.options = Part(), NS(r=1)
            return x * m.part.r * m.options.r
        """,
        "m.n = m.part.n = 1",
        "m.part.r = 3",
        "m.options.r = 2",
    ),
    "length and truth": (
        "a, b = [0], [0]\nf = lambda x: x * len(a) if b else -x",
        "a[0] = 1; b.append(1)",
        "a.append(1)",
        "b.clear()",
    ),
    "mappings in Python": (
        """
        c, d = collections.ChainMap({}, {"r": 2}), collections.defaultdict(lambda: 1)
        f = lambda x: x * c["r"] * d["r"]
        """,
        "c['n'] = d['n'] = 1",
        "c['r'] = 3",
        "d['r'] = 2",
    ),
    "keywords": (
        "k = {'r': 2}; g = lambda x, r: x * r\nf = lambda x: g(x, **k)",
        "k = {'r': 2}",
        "k['r'] = 3",
    ),
    "array": (
        "a = np.array([1.0, 2.0])\nf = lambda x: x * a",
        "a = a.copy()",
        "a[1] = 5",
        "a = a + 1",
        "a = np.arange(4.0)[::2]",
        "a.base[2] = 9",
        "a = a.reshape(2, 1)",
    ),
    "parts of arrays": (
        """
        a, b, c = np.ones(3), np.ones(10**5), np.ones((2, 2))
        f = lambda x: x * a[0] * b.sum() * c[1, :] * len(a) * a.shape[0]
        """,
        "a[1] = c[0, 0] = 7",
        "a[0] = 2",
        "b[54321] = 2",
        "c[1, 1] = 2",
        "a = np.full(4, 2.0)",
    ),
    "tensor and variable": (
        "m = Box(w=af.ones(2), v=af.Variable(2.0))\nf = lambda x: x * m.w * m.v",
        "m.w += 1; m.v.assign(3)",
        "m.w = m.w + 1",
        "m.v = af.Variable(5.0)",
    ),
    "subclass of Variable": (
        "class P(af.Variable): on = True\nv = P(2.0)\nf = lambda x: x * v if v.on else x",
        "v.assign(3)",
        "v.on = False",
    ),
    "called function": (
        "r = 2\ndef g(x): return x * r\nf = lambda x: g(x)",
        "",
        "r = 3",
        "def g(x): return x + r",
        "g.__code__ = (lambda x: x - r).__code__",
        "g = af.sin",
    ),
    "partial and bound method": (
        """
        class Model(Box):
            def g(self, x, d, k): return x * self.r * d["r"] * k
        m, d = Model(r=2), {"r": 3}
        p = functools.partial(m.g, d=d, k=1)
        f = lambda x: p(x)
        """,
        "m.n = d['n'] = 1; p = functools.partial(m.g, d=d, k=1)",
        "m.r = 3",
        "d['r'] = 4",
        "p.keywords['k'] = 2",
        "p = functools.partial(Model(r=9).g, d=d, k=2)",
    ),
    "replaced method": (
        """
        class Model:
            def g(self, x): return x * 2
        m = Model()
        f = lambda x: m.g(x)
        """,
        "",
        "Model.g = lambda self, x: x * 3",
        "m.g = af.sin",
    ),
    "generators, blocks and exceptions": (
        """
        m = Box(a=2, b=3, d={})
        @contextlib.contextmanager
        def block(): yield m.a
        def numbers(): yield 1; yield m.b
        def f(x):
            try: r = m.d["r"]
            except KeyError: r = 1
            with block() as a: return x * a * sum(numbers()) * r
        """,
        "m.n = m.d['n'] = 1",
        "m.a = 3",
        "m.b = 4",
        "m.d['r'] = 2",
    ),
    "thread's and task's own": (
        """
        local, var = threading.local(), contextvars.ContextVar("r", default=2); local.r = 3
        f = lambda x: x * local.r * var.get()
        """,
        "local.n = 1",
        "local.r = 4",
        "var.set(5)",
    ),
    "nested and already traced": (
        """
        m = Box(r=2)
        g = af.function((lambda m: lambda x: x * m.r)(m)); g(af.ones(2))
        f = lambda x: g(x) + 1
        """,
        "m.n = 1",
        "m.r = 3",
        "g = af.function(af.sin)",
    ),
    "custom gradient": (
        """
        d = {"r": 2}
        g = af.custom_gradient((lambda d: lambda x: (x, lambda g: g * d["r"]))(d))
        f = af.grad(lambda x: af.sum(g(x)))
        """,
        "d['n'] = 1",
        "d['r'] = 3",
    ),
    "many names": (
        "m = Box(**{f'a{i}': 1 for i in range(300)})\n"
        f"f = lambda x: x * ({' + '.join(f'm.a{i}' for i in range(300))})",
        "m.n = 1",
        "m.a299 = 2",
    ),
    "containers that hold themselves": (
        "a = [2]; a.append(a)\nf = lambda x: x * next(iter(a))",
        "",
        "a[0] = 3",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_traced_again_just_when_what_it_read_has_changed(ctx, case):
    source, harmless, *changes = CASES[case]
    names, x = program(source), af.asarray([1.0, 2.0])
    traced, traces = counted(names["f"])
    traced(x)
    exec(harmless, names)
    assert (traced(x).tolist(), len(traces)) == (names["f"](x).tolist(), 1)
    for count, change in enumerate(changes, 2):
        before = traced(x).tolist()
        exec(change, names)
        assert traced(x).tolist() == traced(x).tolist() == names["f"](x).tolist() != before, change
        assert len(traces) == count, change


@pytest.mark.parametrize(
    "effect",
    [
        "calls.append(1)",
        "calls.append(len(calls))",
        "calls.append(x.shape); calls[-1]",
        "calls += [1]",
        "calls = [*calls, 1]",
        "n += 1",
        "n = n + 1",
        "n += 1; print(n); logging.getLogger('a').warning('%d', n)",
        "m.n += 1",
        "m.n = m.n + 1",
        "setattr(m, 'n', m.n + 1)",
        "(lambda: m)().n += 1",
        "m.shape = x.shape; m.shape[0]",
        "m.last = x + 1",
        "d['n'] += 1",
        "d[x.shape] = d.get(x.shape, 0) + 1",
        "d.update(n=d['n'] + 1)",
        "a[0] += 1",
        "a += 1",
        "next(numbers)",
        "calls.append(next(numbers))",
        "n += 1; print(f'trace {n}', '%d' % n, '{}'.format(n))",
        "calls.append(time.time()); print(time.monotonic())",
        "calls.append(x); calls.pop().shape",
        "with open(os.devnull, 'a') as log: print('traced', file=log)",
        "x = x + 0 * np.random.default_rng(0).normal() * random.Random(0).random()",
        "x = x + 0 * af.random.default_rng().normal() * remote.normal(size=x.shape)",
        "steps = iter([1, 0]); x = x * next(steps) + sum(steps)",
        "rng.bit_generator",
        "for each in vars(trainer).values(): isinstance(each, list)",
    ],
)
def test_a_side_effect_of_tracing_leads_to_no_more_traces(ctx, effect):
    names = program(f"""
        calls, n, m, d, a, r = [], 0, Box(n=0), collections.Counter(), np.zeros(1), 2
        numbers, rng = (n for n in range(99)), np.random.default_rng(0)
        remote, trainer = af.random.default_rng(0), Box(batches=numbers, rng=rng)
        def f(x):
            global calls, n, a
            {effect}
            return x * r
    """)
    traced, traces = counted(names["f"])
    for _ in range(3):
        assert [traced(af.ones(size)).tolist() for size in (1, 2)] == [[2], [2, 2]]
    assert len(traces) == 2
    names["r"] = 3
    assert traced(af.ones(1)).item() == 3


SOURCES = """
    rng, old, own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    remote = af.random.default_rng(0)
    numbers, made, rows = itertools.count(), (n for n in range(99)), list(range(99))
    m = Box(streams=[made], t=0, rate=1.0, rng=np.random.default_rng(1))
    d, n, jobs = {"t": 0}, 0, queue.Queue()
    for each in rows: jobs.put(each)
    np.random.seed(0); random.seed(0)
    def make(t):
        def tick():
            nonlocal t
            t += 1
            return 0.9**t
        return tick
    tick, a = make(0), np.ones(1)
    class Batches:
        at = 0
        def __next__(self):
            self.at += 1
            return rows[self.at]
    batches = Batches()
    def f(x):
        global n
        SOURCE
        return x + y
"""


@pytest.mark.parametrize(
    "source",
    [
        "y = rng.normal(size=1)",
        "y = (lambda: m)().rng.normal()",
        "y = old.rand()",
        "y = np.random.rand()",
        "y = own.random()",
        "y = random.gauss(0, 1)",
        "import scipy.stats; y = scipy.stats.norm.rvs()",
        "y = np.arange(50); rng.shuffle(y); y = y[:1]",
        "y = remote.spawn(1)[0].normal()",
        "y = rng.spawn(1)[0].normal()",
        "y = next(numbers)",
        "y = next(made)",
        "y = next(m.streams[abs(0)])",
        "y = next(batches)",
        "y = sum(itertools.islice(numbers, 2))",
        "for y in numbers: break",
        "y = rows.pop()",
        "y = jobs.get()",
        "m.t += 1; y = 1 - 0.9**m.t",
        "y = m.t + 1; m.t = y",
        "y = m.t = m.t + 1",
        "m.rate *= 0.5; y = m.rate",
        "d['t'] += 1; y = d['t']",
        "n += 1; y = n",
        "y = tick()",
        "a[:] *= 2; y = a",
        "a[0] += 1; y = a[0]",
    ],
)
def test_each_call_takes_the_next_value_of_what_python_draws_from(ctx, source):
    def results(wrap):
        f = wrap(program(SOURCES.replace("SOURCE", source))["f"])
        return [f(af.zeros(1)).item() for _ in range(3)]

    assert results(af.function) == results(lambda f: f)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("y = time.perf_counter()", "the clock"),
        ("y = np.random.default_rng().normal()", "a generator without a seed"),
        ("y = m.rng.normal()", r"m\.rng"),
    ],
)
def test_the_warning_names_what_is_new_on_each_call(ctx, source, name):
    traced = af.function(program(SOURCES.replace("SOURCE", source))["f"])
    with pytest.warns(af.RetracingWarning, match=f"reads {name},"):
        assert len({traced(af.zeros(1)).item() for _ in range(5)}) == 5


@pytest.mark.parametrize(
    ("update", "name"),
    [
        ("m.w = m.w - x", r"m\.w"),
        ("m.total += x.sum()", r"m\.total"),
        ("w = w - x", "w"),
        ("m.rows[0] = m.rows[0] - x", r"m\.rows"),
        ("m.rows = [row - x for row in m.rows]", r"m\.rows"),
        ("for key, each in d.items(): d[key] = each - x", "d"),
    ],
)
def test_state_that_a_trace_rebinds_is_refused(ctx, update, name):
    names = program(f"""
        m = Box(w=af.ones(1), total=af.ones(2).sum(), rows=[af.ones(1)])
        w, d = af.ones(1), dict(w=af.ones(1))
        def f(x):
            global w
            {update}
    """)
    with pytest.raises(af.TracingError, match=f"in {name}, so each call"):
        af.function(names["f"])(af.ones(1))


def test_a_write_through_a_result_reaches_an_argument_on_another_device_or_raises(ctx):
    x, large = af.zeros(2, device=ctx.devices[1]), af.zeros(99, device=ctx.devices[0])
    itself, view, fresh = af.function(lambda x, _: (x, x[:1], x + 1))(x, large)
    itself += 1
    fresh += 1
    with pytest.raises(ValueError, match="read-only"):
        view += 1
    assert (x.tolist(), fresh.tolist()) == ([1, 1], [2, 2])


def test_a_file_is_read_as_it_is_at_each_call(ctx, tmp_path):
    path = tmp_path / "rate.txt"
    readers = [lambda: float(path.read_text()), lambda: np.loadtxt(path)]
    for read in readers:
        traced = af.function(lambda x, read=read: x * read())
        for rate in (2, 3):
            path.write_text(str(rate))
            assert traced(af.ones(1)).item() == rate


def test_a_count_of_traces_can_be_reset(ctx):
    count = 0

    @af.function
    def double(x):
        nonlocal count
        count += 1
        return x * 2

    double(af.ones(1))
    count = 0
    assert (double(af.ones(1)).item(), count) == (2, 0)


def test_what_a_trace_set_up_is_followed_like_the_rest(ctx):
    names = program("""
        m = Box(table=None, is_first=True)
        def f(x):
            if m.table is None: m.table = np.ones(1)
            shift, m.is_first = 10 * m.is_first, False
            return x * m.table + shift
    """)
    traced, x = af.function(names["f"]), af.ones(1)
    assert [traced(x).item() for _ in range(3)] == [11, 1, 1]
    names["m"].table[0] = 2
    assert traced(x).item() == 2


def test_a_tensor_that_the_first_trace_stores_serves_later_calls(ctx):
    names = program("""
        m = Box(is_built=False)
        def f(x):
            if not m.is_built: m.mask, m.is_built = af.full(1, 2.0), True
            return x * m.mask
    """)
    traced = af.function(names["f"])
    assert [traced(af.ones(1)).item() for _ in range(3)] == [2, 2, 2]


class Model:
    def __init__(self):
        self.w, self.rng, self.training = af.ones(64), af.random.default_rng(0), True
        self.traces = 0

    @af.function
    def forward(self, x):
        self.traces += 1
        return af.nn.dropout(x * self.w, 0.5, self.rng, training=self.training)


def test_training_and_evaluation_keep_a_trace_each(ctx):
    models, x = [Model(), Model()], af.ones(64)
    for training in (True, False) * 3:
        for model in models:
            model.training = training
            assert set(model.forward(x).tolist()) == ({0, 2} if training else {1})
    assert [model.traces for model in models] == [2, 2]


def test_a_replaced_generator_is_drawn_from(ctx):
    model, x = Model(), af.ones(64)
    first = model.forward(x).tolist()
    assert model.forward(x).tolist() != first
    model.rng = af.random.default_rng(0)
    assert model.forward(x).tolist() == first


def test_replaced_tensors_and_dead_objects_are_let_go(ctx):
    model, x = Model(), af.ones(64)
    model.forward(x)
    old = weakref.ref(model.w)
    model.w, model.training = af.zeros(64), False
    model.forward(x)
    assert old() is None
    left = [weakref.ref(each) for each in (model, model.w, model.rng, x)]
    del model, x
    assert [each() for each in left] == [None] * 4


def test_an_argument_without_a_hash_is_known_by_what_is_read_of_it(ctx):
    names, traces = program("C = dataclasses.make_dataclass('C', ['r', 'w'])"), []
    scale = af.function(lambda c: traces.append(1) or c.w * c.r)
    first, second = names["C"](2, af.ones(1)), names["C"](2, af.zeros(1))
    assert [scale(each).item() for each in (first, second) * 2] == [2, 0, 2, 0]
    assert (scale(names["C"](2, first.w)).item(), len(traces)) == (2, 2)
    first.r = 3
    assert scale(first).item() == 3


def test_a_captured_object_that_is_returned_is_the_present_one(ctx):
    names = program("c, rows = NS(r=1), [1]\nf = af.function(lambda: (c, rows))")
    names["f"]()
    exec("c = NS(r=2)", names)
    assert names["f"]()[0] is names["c"]
    names["rows"].append(2)
    assert names["f"]()[1] == [1, 2]


def test_another_module_is_followed_through_a_change_and_a_reload(ctx, tmp_path, monkeypatch):
    source = tmp_path / "guarded_config.py"
    source.write_text("rate = 2\ndef scale(x): return x * rate")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("GUARDED_SHIFT", "0")
    names = program("""
        def late(x):
            from guarded_config import rate
            return x * rate + int(os.environ["GUARDED_SHIFT"])
        functions = late, lambda x: x * config.rate, lambda x: config.scale(x)
    """)
    functions, x = list(map(af.function, names["functions"])), af.ones(1)
    assert functions[0](x).item() == 2
    config = names["config"] = sys.modules["guarded_config"]
    try:
        assert [each(x).item() for each in functions] == [2, 2, 2]
        config.rate = 3
        assert [each(x).item() for each in functions] == [3, 3, 3]
        source.write_text("rate = 3\ndef scale(x): return x - rate - 10")
        importlib.reload(config)
        monkeypatch.setenv("GUARDED_SHIFT", "1")
        assert [each(x).item() for each in functions] == [4, 3, -12]
    finally:
        del sys.modules["guarded_config"]


def test_what_a_py_function_inside_refers_to_is_followed(ctx):
    names = program("""
        rate, options, given, n = 2, NS(shift=0), NS(shift=0), 0
        def scale(a): return a * rate
        def remote(a, given): return scale(a) + options.shift + given.shift
        f = lambda x: af.py_function(remote, shape=1, dtype="float64")(x, given)
    """)
    (traced, traces), seen = counted(names["f"]), []
    for change in ("", "n = 1", "rate = 3", "options.shift = 10", "given.shift = 100"):
        exec(change, names)
        seen.append(traced(af.ones(1)).item())
    assert (seen, len(traces)) == ([2, 2, 3, 13, 113], 4)


def test_a_step_follows_its_optimizer(ctx):
    w = af.Variable(0.0)
    optimizer = af.nn.SGD([w], learning_rate=1)
    step = af.function(lambda: optimizer.step([af.ones(())]))
    step()
    optimizer.learning_rate = 10
    step()
    optimizer = af.nn.SGD([w], learning_rate=100)
    step()
    assert w.item() == -111


def test_a_gradient_rule_that_is_registered_later_is_used(ctx):
    slope, x = af.function(af.grad(af.sin)), af.zeros(())
    assert slope(x).item() == 1
    rules = af._autodiff.graph.registered_rules
    before = dict(rules)
    try:
        af.register_gradient("sin", lambda xp, at, gradient, index: 5 * gradient)
        assert slope(x).item() == 5
    finally:
        rules.clear()
        rules.update(before)


def test_the_warning_names_what_keeps_changing(ctx):
    names = program("""
        class Model(Box):
            @af.function
            def f(self, x): return x * self.layers[0].rate * self.part.w
        m = Model(layers=[Box(rate=0)], part=Box(w=1))
    """)
    for change, name in [
        ("m.layers[0].rate += 1", r"layers\[0\]\.rate"),
        ("m.part = Box(w=1)", "part"),
    ]:
        with pytest.warns(af.RetracingWarning, match=rf"reads self\.{name},"):
            for _ in range(5):
                exec(change, names)
                names["m"].f(af.ones(1))
        names["m"].f(af.ones(1))


def test_a_guard_raises_nothing_of_its_own(ctx):
    names = program("m = Box(parts=[Box(r=2)])\nf = af.function(lambda x: x * m.parts[0].r)")
    names["f"](af.ones(1))
    names["m"].parts.clear()
    with pytest.raises(IndexError) as caught:
        names["f"](af.ones(1))
    assert caught.traceback[-1].name == "<lambda>"


def test_a_debugger_and_a_profiler_see_the_trace_and_stay_in_place(ctx):
    rate, lines, profile = 2, [], cProfile.Profile()

    def scale(x):
        y = x * rate
        return y + 0

    def debugger(frame, event, argument):
        if frame.f_code is scale.__code__:
            lines.append((event, frame.f_lineno - frame.f_code.co_firstlineno))
            return debugger

    traced, earlier = af.function(scale), sys.gettrace()
    sys.settrace(debugger)
    try:
        with profile:
            results = [traced(af.ones(1)), traced(af.ones(1))]
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(earlier)
    assert lines == [("call", 0), ("line", 1), ("line", 2), ("return", 2)]
    assert any(each.code is scale.__code__ for each in profile.getstats())
    rate = 3
    assert [each.item() for each in (*results, traced(af.ones(1)))] == [2, 2, 3]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
def test_a_coverage_tool_that_hears_of_each_line_once_hides_no_read(ctx):
    monitoring, rate = sys.monitoring, 2
    tool = next(each for each in range(6) if not monitoring.get_tool(each))
    scale = af.function(lambda x: rate * x)
    monitoring.use_tool_id(tool, "coverage")
    try:
        monitoring.register_callback(tool, monitoring.events.LINE, lambda *_: monitoring.DISABLE)
        monitoring.set_local_events(tool, scale.__wrapped__.__code__, monitoring.events.LINE)
        scale(af.ones(1))
    finally:
        monitoring.free_tool_id(tool)
    rate = 3
    assert scale(af.ones(1)).item() == 3


def test_a_debugger_that_comes_in_during_a_trace_hides_no_read(ctx):
    rate, earlier = 2, sys.gettrace()

    @af.function
    def scale(x):
        sys.settrace(None)
        return x * rate

    try:
        scale(af.ones(1))
        rate = 3
        assert scale(af.ones(1)).item() == 3
    finally:
        sys.settrace(earlier)


def test_threads_trace_at_once_and_each_follows_its_own(ctx):
    barrier = threading.Barrier(3, timeout=60)

    def run(start):
        rate = start
        scale = af.function(lambda x: (barrier.wait(), x * rate)[1])
        first = scale(af.ones(1)).item()
        rate += 10
        return first, scale(af.ones(1)).item()

    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [(0, 10), (1, 11), (2, 12)]


def test_a_change_by_another_thread_during_a_trace_is_not_missed(ctx):
    model = program("m = Box(rate=2)")["m"]

    @af.function
    def scale(x):
        y = x * model.rate
        has_read.set()
        changer.join()
        return y

    has_read = threading.Event()
    changer = threading.Thread(target=lambda: has_read.wait(60) and setattr(model, "rate", 3))
    changer.start()
    assert [scale(af.ones(1)).item() for _ in range(2)] == [2, 3]
