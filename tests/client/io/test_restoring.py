"""What `into=` assigns, and generators in checkpoints."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import afield as af

pytestmark = pytest.mark.usefixtures("ctx")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def metadata_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def draws(rng):
    """The int32 takes half of a 64-bit word, and the generator keeps the other half."""
    drawn = rng.integers(1000, dtype=np.int32), rng.normal(size=2), rng.spawn(1)[0].random()
    return [np.asarray(each).tolist() for each in drawn]


@pytest.mark.parametrize(
    "nestings",
    [
        (lambda x: {"a.b": x}, lambda x: {"a": {"b": x}}),
        (lambda x: {0: x}, lambda x: {"0": x}),
        (lambda x: {"a": [x]}, lambda x: {"a.0": x}),
        (lambda x: {"__metadata__": x}, lambda x: {"__metadata__~": x}),
    ],
    ids=["dot", "integer", "index", "reserved"],
)
def test_places_with_one_name_each_get_their_own_tensor(path, nestings):
    first, second = nestings
    af.save(path, first(af.asarray(1)) | second(af.asarray(2)))
    one, two, alone = (af.Variable(0) for _ in range(3))
    af.load(path, into=second(two) | first(one))
    af.load(path, into=second(alone))
    assert (int(one), int(two), int(alone)) == (1, 2, 2)


def test_a_place_that_the_file_lacks_is_named_and_nothing_is_assigned(path):
    af.save(path, {"a.b": af.asarray(1), "c": af.asarray(2)})
    c = af.Variable(0)
    with pytest.raises(KeyError, match=r"at \[.?'a.?'\]\[.?'b.?'\].*nearest.*\[.?'a\.b"):
        af.load(path, into={"c": c, "a": {"b": af.Variable(0)}})
    assert int(c) == 0


def test_another_programs_file_loads_into_nested_variables_unless_a_name_is_ambiguous(path):
    arrays = {"net.0.w": np.array(1), "a.b": np.array(2), "c": np.array(3), "c~": np.array(4)}
    safetensors.numpy.save_file(arrays, path)
    w, v = af.Variable(0), af.Variable(0)
    with pytest.raises(ValueError, match=r"'a\.b' could mean either \['a\.b'\] or \['a'\]\['b'\]"):
        af.load(path, into={"a.b": w, "a": {"b": v}})
    with pytest.raises(ValueError, match="either 'c' or 'c~'"):
        af.load(path, into={"c": w})
    assert (int(w), int(v)) == (0, 0)
    af.load(path, into={"net": [{"w": w}], "a.b": v})
    assert (int(w), int(v)) == (1, 2)


@pytest.mark.parametrize("saved", [af, np], ids=["afield", "numpy"])
@pytest.mark.parametrize("restored", [af, np], ids=["afield", "numpy"])
def test_a_restored_generator_draws_and_spawns_as_the_saved_one_goes_on_to(path, saved, restored):
    rng, other = saved.random.default_rng(), restored.random.default_rng(1)
    draws(rng)
    af.save(path, {"rng": rng})
    loaded = af.load(path, into={"rng": other})["rng"]
    assert type(loaded) is type(rng)
    assert draws(rng) == draws(other) == draws(loaded)


@pytest.mark.parametrize("algorithm", ["PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_numpys_other_algorithms_are_kept_too(path, algorithm):
    rng, other = (np.random.default_rng(getattr(np.random, algorithm)(n)) for n in (0, 1))
    draws(rng)
    af.save(path, rng)
    loaded = af.load(path, into=other)
    assert draws(rng) == draws(other) == draws(loaded)
    with pytest.raises(ValueError, match=f"a {algorithm} generator.*a PCG64 generator"):
        af.load(path, into=af.random.default_rng())


def test_a_function_that_was_traced_before_draws_from_the_restored_state(ctx, path):
    rng = af.random.default_rng(3, device=ctx.devices[1])
    draw = af.function(lambda: rng.random(2))
    draw()
    af.save(path, [rng])
    first = [draw().tolist(), draw().tolist()]
    assert af.load(path, into=[rng])[0].device is rng.device is ctx.devices[1]
    assert [draw().tolist(), draw().tolist()] == first
    assert first == np.random.default_rng(3).random((3, 2))[1:].tolist()


def test_a_generator_that_stands_in_two_places_comes_back_as_one(path):
    rng = af.random.default_rng(0)
    af.save(path, [rng, rng, af.random.default_rng(0)])
    first, second, third = af.load(path)
    assert first is second and first is not third


def test_a_misfit_leaves_generators_and_variables_alone(path):
    af.save(path, [af.random.default_rng(0), af.ones(2)])
    rng, v = af.random.default_rng(1), af.Variable([0.0, 0.0])
    for misfit in ([rng, af.Variable(0.0)], [v, v], [rng, rng]):
        with pytest.raises(ValueError, match="Nothing was assigned"):
            af.load(path, into=misfit)
    assert draws(rng) == draws(np.random.default_rng(1))
    assert v.tolist() == [0, 0]


def test_only_a_file_with_a_generator_needs_the_second_version(path):
    af.save(path, [af.ones(1)])
    assert metadata_of(path)["afield.version"] == "1"
    af.save(path, [af.random.default_rng()])
    assert metadata_of(path)["afield.version"] == "2"


def test_a_file_of_the_second_version_loads():
    tree, rng = af.load(Path(__file__).with_name("version2.safetensors")), np.random.default_rng(7)
    draws(rng)
    assert draws(tree["afield"]) == draws(tree["numpy"]) == draws(rng)
    assert tree["w"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "damage", [{"bit_generator": "seed"}, {"state": {"key": [1] * 624, "pos": 10**6}}, {"state": 1}]
)
def test_a_damaged_generator_is_refused(path, damage):
    af.save(path, np.random.default_rng(np.random.MT19937(0)))
    metadata = metadata_of(path)
    records = json.loads(metadata["afield.generators"])
    records["generator"]["state"] |= damage
    safetensors.numpy.save_file({}, path, metadata | {"afield.generators": json.dumps(records)})
    with pytest.raises(ValueError, match="is damaged"):
        af.load(path)
