import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def path_to_test_backends(tmp_path_factory):
    """With this PYTHONPATH, a worker finds the backends in `plugins` by their entry points."""
    metadata = tmp_path_factory.mktemp("site") / "afield_test_backends-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: afield-test-backends\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[afield.backends]\n"
        "boxes = boxes:devices\n"
        "twins = torch_twins:devices\n"
        "nothing = builtins:list\n"
        "broken = a_module_that_is_not_installed:devices [fast]\n"
    )
    return os.pathsep.join([str(metadata.parent), str(Path(__file__).parent / "plugins")])
