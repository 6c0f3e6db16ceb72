import os

import pytest

from differential.programs import SpreadProgram, run_program

PROGRAMS = int(os.environ.get("AFIELD_TEST_ROUNDS", "40")) // 2


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_on_pieces_leaves_the_same_arrays_as_numpy(trio, seed):
    run_program(trio, seed, kind=SpreadProgram)
