import os

import pytest

from differential.programs import run_program

PROGRAMS = int(os.environ.get("AFIELD_TEST_ROUNDS", "40")) // 2


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_leaves_the_same_arrays_as_numpy(ctx, seed):
    run_program(ctx, seed)
