"""Variables and resources in containers, and updates that undo no others."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import afield as af
from afield._variable import containers
from daemons import status, until


@pytest.fixture
def container(ctx, request):
    yield request.node.name
    af.Variable.discard("v", request.node.name)


def names(ctx, container):
    held = status(ctx.address, {"AFIELD_TOKEN": ctx._session.route.access.token})["named"]
    return [each["name"] for each in held if each["container"] == container]


def test_a_name_is_one_variable_whichever_device_is_asked_for(ctx, container):
    here, there = ctx.devices[0], ctx.devices[-1]
    first = af.Variable([42], "v", container, device=there)
    with af.device(here):
        found = [af.Variable([0], "v", container), af.Variable(af.asarray([0]), "v", container)]
        found[0] += 1
    assert [(each.device, each.tolist()) for each in found] == [(there, [43])] * 2

    first.delete()
    again = af.Variable(1.5, "v", container, device=here)
    first.delete()
    assert (again.device, af.Variable(0.0, "v", container, device=there).item()) == (here, 1.5)
    with pytest.raises(LookupError, match="was deleted"):
        found[0].numpy()


def test_find_gives_the_variable_on_whichever_worker_has_it(ctx, container):
    made = af.Variable(np.ones(2, "float32"), "v", container, device=ctx.devices[-1])
    found = af.Variable.find("v", container)
    assert (type(found), found.name, found.container) == (af.Variable, "v", container)
    assert (found.device, found.shape, found.dtype) == (made.device, (2,), af.float32)
    found[0] += 2
    af.function(lambda: found.assign_add(1))()
    assert made.tolist() == pickle.loads(pickle.dumps(found)).tolist() == [4, 2]
    with af.GradientTape() as tape:
        loss = af.sum(found * found)
    assert tape.gradient(loss, found).tolist() == [8, 4]
    found.delete()
    with pytest.raises(KeyError):
        af.Variable.find("v", container)
    assert not names(ctx, container)


def test_a_miss_lists_what_any_client_has_just_made(ctx, container):
    def miss(container):
        with pytest.raises(KeyError) as raised, af.device(ctx.devices[0]):
            af.Variable.find("w", container)
        return str(raised.value)

    resource = af.resource("w", list, container)
    with af.connect(ctx.address) as other:
        made = [af.Variable(0, name, container, device=other.devices[-1]) for name in ("v", "a\n'")]
        assert miss(container) == (
            f"there is no variable 'w' in container {container!r}. It has \"a\\n'\", 'v'."
        )
        assert f"{container!r} (\"a\\n'\", 'v')" in miss("a typo")
        made[1].delete()
        assert miss(container).endswith("It has 'v'.")
    resource.delete()


def test_a_miss_is_no_failure_of_an_op(ctx, container):
    with af.CancellationManager(fail_fast=True):
        with pytest.raises(KeyError):
            af.Variable.find("v", container)
        assert af.Variable(1, "v", container).item() == 1
    ctx.sync()


def test_find_takes_a_variable_that_is_made_just_after_its_miss(ctx, container, monkeypatch):
    def miss_and_make(*_):
        monkeypatch.undo()
        af.Variable(5, "v", container)

    monkeypatch.setattr(containers, "look_up", miss_and_make)
    assert af.Variable.find("v", container).item() == 5


def test_find_refuses_bad_names_and_a_trace(ctx):
    for arguments in [("v", None), (None, "c"), ("", "c"), (1, "c")]:
        with pytest.raises(ValueError, match="is text of"):
            af.Variable.find(*arguments)
    with pytest.raises(ValueError, match="lone surrogate"):
        af.Variable.find("v\udc80", "c")
    with pytest.raises(af.TracingError, match="find outside"):
        af.function(lambda: af.Variable.find("v", "c"))()


@pytest.mark.parametrize("wrap", [lambda fn: fn, af.function], ids=["eager", "traced"])
def test_every_handle_of_a_variable_has_its_whole_gradient(ctx, container, wrap):
    made = af.Variable(3.0, "v", container)
    found, loaded = af.Variable.find("v", container), pickle.loads(pickle.dumps(made))
    with af.GradientTape() as tape:
        loss = wrap(lambda: made * found)()
    assert [x.item() for x in tape.gradient(loss, [made, found, loaded])] == [6, 6, 6]
    with pytest.raises(ValueError, match="each of them just once"):
        af.nn.SGD([made, found])


def test_a_creation_that_fails_leaves_the_name_free(ctx, container):
    with pytest.raises(IndexError):
        af.Variable(af.ones(2)[af.asarray([9])], "v", container)
    assert af.Variable(3, "v", container, device=ctx.devices[-1]).device is ctx.devices[-1]


def test_a_pickle_refers_to_the_variable_and_a_copy_does_not(ctx, container):
    v = af.Variable(1, "v", container, device=ctx.devices[-1])
    pickled, copied = pickle.dumps(v), copy.deepcopy(v)
    v += 1
    pickle.loads(pickled).assign_add(10)
    assert (v.item(), copied.item()) == (12, 1)
    v.delete()
    assert pickle.loads(pickled).item() == 1


def test_a_pickle_with_only_a_value_and_a_name_loads(ctx):
    v = pickle.loads(b"cafield._variable\nVariable\n(I5\nVw\ntR.")
    assert (v.item(), v.name, v.container) == (5, "w", None)


def test_a_resource_is_found_anywhere_unless_a_device_is_named(ctx, container):
    here, there = ctx.devices[0], ctx.devices[-1]
    with pytest.raises(ZeroDivisionError):
        af.resource("r", lambda: 1 / 0, container)
    first = af.resource("r", os.getpid, container, device=there)
    assert af.resource("r", os.getpid, container) == first
    second = af.resource("r", os.getpid, container, device=here)
    assert second.device is here
    first.delete()
    assert af.resource("r", os.getpid, container) == second
    with pytest.raises(af.RemoteError):
        af.py_function(lambda _: os._exit(1))(second)
    until(lambda: not names(ctx, container))


STATEMENTS = [
    "v[1] = 7",
    "v[1, 2] = 7.9",
    "v[:, ::-2] = [1, 2]",
    "v[mask] = 0",
    "v[[0, 2], [1, 1]] = x[:2]",
    "v[0] = v[1]",
    "v[1] += x",
    "v[-1, 2] += 0.5",
    "v[1, 2] /= 4",
    "v[1:, None] *= 3",
    "v[mask] -= 2",
    "v[rows] //= 2",
    "v[rows, 1:] **= 2",
    "v[rows[0]] %= 3",
    "v[True] ^= 5",
    "v[...] <<= 1",
    "v[0:0] |= 1",
    "v[:2, :2] @= v[1:, 1:3]",
    "v *= x",
    "v @= x[:, None] * x",
    "v += 1; v -= 3; v *= 2; v[0] = v[2]; v[0] += v[0]; v += v",
    "v[0] = 1; v[...] = x; v[1] >>= 1; v &= 3",
]


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("wrap", [lambda fn: fn, af.function], ids=["eager", "traced"])
def test_an_update_does_what_numpy_does(ctx, container, wrap, is_shared):
    start = np.arange(12).reshape(3, 4)
    given = [np.arange(4), start % 3 == 0, np.array([2, 0, 2])]
    v = af.Variable(start, "v", container if is_shared else None)
    for statement in STATEMENTS:
        scope = {}
        exec(f"def update(v, x, mask, rows):\n    {statement}\n    return v + 0", scope)
        due = scope["update"](start.copy(), *given)
        for arguments in (given, map(af.asarray, given)):
            seen = wrap(scope["update"])(v.assign(start), *arguments)
            assert v.tolist() == seen.tolist() == due.tolist(), statement


def test_an_update_that_does_not_fit_is_refused_and_changes_nothing(ctx):
    v = af.Variable([1, 2, 3])
    for statement, error in {
        "v[3] += 1": IndexError,
        "v[:2] = [1, 2, 3]": ValueError,
        "v[:2] += [1, 2, 3]": ValueError,
        "v[:2] += 0.5": TypeError,
        "v /= 2": TypeError,
        "part = v[:2]; part += 1": ValueError,
    }.items():
        with pytest.raises(error):
            exec(statement, {"v": v})
    element = v[0]
    element += 5
    v[af.asarray([0, 9])] = 0
    with pytest.raises(IndexError):
        ctx.sync()
    assert (v.tolist(), element.item()) == ([1, 2, 3], 6)


def test_clients_that_update_at_once_undo_nothing_of_each_other(ctx, container):
    turns = 100

    def work(context, mine):
        with context, af.device(context.devices[mine]):
            v = af.Variable(np.zeros((6, 2), int), "v", container)
            mask = af.asarray(np.arange(12).reshape(6, 2) == 6 + mine)

            def update(v):
                v[0, mine] += 1
                v[1, mine : mine + 1] += 1
                v[[2], [mine]] += 1
                v[mask] += 1
                v[4, mine] = v[4, mine] + 1
                v[5] += 1
                v *= 1
                v |= 0

            traced = af.function(update)
            for _ in range(turns // 2):
                update(v)
                traced(v)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [af.connect(ctx.address, workers=2) for _ in range(2)], (0, 1)))
    v = af.Variable(np.zeros((6, 2), int), "v", container)
    assert v.tolist() == [[turns] * 2] * 5 + [[2 * turns] * 2]


def test_a_large_variable_takes_an_augmented_assignment(ctx):
    v = same = af.Variable(af.ones(2**20, "float32"))
    v *= np.float64(3)
    assert (v is same, v.dtype, v.mean().item()) == (True, af.float32, 3)


def test_numpys_ufuncs_update_a_variable(ctx):
    v = af.Variable([1, 2, 3])
    np.add.at(v, [0, 0], 1)
    assert np.multiply(v, 2, out=v) is v
    assert v.tolist() == [6, 4, 6]


@pytest.mark.parametrize("statement", ["v *= 2", "v[0] = 1", "v[0] += x"])
def test_a_tape_does_not_go_back_through_an_update(ctx, statement):
    v, x = af.Variable([1.0, 2.0]), af.asarray(3.0)
    with af.GradientTape() as tape:
        tape.watch([v, x])
        exec(statement, {"v": v, "x": x})
        total = af.sum(v)
    with pytest.raises(af.GradientError, match="assignment"):
        tape.gradient(total, [v, x])


@pytest.mark.parametrize("flag", ["--memory-limit", "--context-memory-limit"])
def test_variables_count_against_the_memory_limits(daemons, flag):
    context = daemons.connect(daemons.up(flag, "32MiB").address)
    ones = af.broadcast_to(af.ones(()), (2**19,))
    for container in (None, "c"):
        made = []
        with pytest.raises(af.ResourceExhaustedError, match=flag):
            for name in "abcdefghi":
                made.append(af.Variable(ones, name, container))
                context.sync()
        v, versions = made[0], []
        while made[1:]:
            made.pop().delete() if container else made.pop()

        # Each view keeps one of the variable's values alive.
        with pytest.raises(af.ResourceExhaustedError, match=flag):
            for _ in range(9):
                versions.append(v[:])
                v[0] += 1
                context.sync()
        count = len(versions)
        del versions
        assert v[:2].tolist() == [count, 1]
