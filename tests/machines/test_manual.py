import pytest

from manual import run_page


@pytest.mark.parametrize(
    ("page", "printed"), [("checkpoints.md", "100 (3, 2)"), ("many-machines.md", "[5., 5., 5.]")]
)
def test_the_page_runs(pytestconfig, tmp_path, page, printed):
    assert printed in run_page(pytestconfig.rootpath / "docs" / page, tmp_path, {})
