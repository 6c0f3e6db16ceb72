"""What the client infers of each op is what its kernel does. No cluster is involved."""

import itertools
import os
import warnings
import zlib

import numpy as np
import pytest

from afield._dispatch.any_length import copies_lengths
from afield_core.op import DataDependent, Effect
from afield_core.ops import table
from afield_core.spec import Spec
from core.array_ops import ARRAY_OPS
from core.beyond_cases import CASES as BEYOND_CASES
from core.nn_cases import CASES as TRAINING_CASES
from core.standard_cases import CASES as STANDARD_CASES
from differential.refusals import builtin_class

CASES = STANDARD_CASES | BEYOND_CASES | TRAINING_CASES
ROUNDS = int(os.environ.get("AFIELD_TEST_ROUNDS", "40"))


def test_every_op_has_a_case():
    assert CASES.keys() == ARRAY_OPS.keys()


def outcome(function, *arguments, **attributes):
    try:
        return function(*arguments, **attributes)
    except Exception as error:
        return error


def depends_on_values(op, error):
    return op.checked or "negative integer powers" in str(error)


def check_other_lengths(op, specs, attributes, inferred):
    """Such an op has one plan for many lengths."""

    def stretched(x):
        if not isinstance(x, Spec):
            return x
        return x._replace(shape=tuple(n if n < 2 else 3 * n + 1 for n in x.shape))

    longer = list(map(stretched, specs))
    with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
        assert op.infer(*longer, **attributes) == stretched(inferred)
    longer_ns = op.estimate_ns(longer, attributes, stretched(inferred))
    assert longer_ns >= op.estimate_ns(specs, attributes, inferred)


def check(op, operands, attributes):
    """Returns whether the kernel accepted the case."""
    specs = [Spec(x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in operands]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        inferred = outcome(op.infer, *specs, **attributes)
    assert not warned, warned[0]
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        computed = outcome(op.kernel, np, *operands, **attributes)

    if isinstance(computed, Exception):
        if not depends_on_values(op, computed):
            assert isinstance(inferred, Exception), f"only the kernel raised {computed!r}"
            assert isinstance(inferred, builtin_class(computed)), f"{inferred!r}, not {computed!r}"
        return False
    assert not isinstance(inferred, Exception), f"only inference raised {inferred!r}"
    assert op.estimate_ns(specs, attributes, inferred) >= 0
    if copies_lengths(op, attributes):
        check_other_lengths(op, specs, attributes, inferred)
    if op.effect in (Effect.UPDATE, Effect.ASSIGN):
        assert inferred == []
        return True

    waits = isinstance(inferred, DataDependent)
    several = inferred.results > 1 if waits else isinstance(inferred, list)
    results = [np.asarray(each) for each in (computed if several else [computed])]
    if waits:
        assert len(results) == inferred.results
    else:
        expected = inferred if several else [inferred]
        assert [(r.shape, r.dtype) for r in results] == [(s.shape, s.dtype) for s in expected]
        assert all(r.flags.writeable or s.readonly for r, s in zip(results, expected, strict=True))
    if op.bind and (bound := op.bind(**attributes)):
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            np.testing.assert_array_equal(bound(*operands), computed, strict=True)
    if op.effect is Effect.FRESH:
        inputs = [x for x in operands if isinstance(x, np.ndarray)]
        pairs = [*itertools.product(results, inputs), *itertools.combinations(results, 2)]
        assert not any(np.shares_memory(*pair) for pair in pairs)
    return True


@pytest.mark.parametrize("name", sorted(CASES))
def test_inference_agrees_with_the_kernel(name):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    accepted = 0
    for _ in range(ROUNDS):
        operands, attributes = CASES[name](rng)
        try:
            accepted += check(table()[name], operands, attributes)
        except AssertionError as failure:
            shown = [(x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in operands]
            failure.add_note(f"operands {shown}, attributes {attributes}")
            raise
    assert accepted, "every case was invalid"
