from manual import run_page


def test_the_page_on_training_runs(pytestconfig, tmp_path):
    run_page(pytestconfig.rootpath / "docs/training.md", tmp_path, {})
    assert (tmp_path / "model.safetensors").exists()
