import re
import signal
import sys

import pytest

pytestmark = pytest.mark.script


def test_an_interrupted_run_resumes_to_the_same_weights(daemons, pytestconfig, tmp_path):
    def run(name, epochs):
        script = pytestconfig.rootpath / "examples/resume_training.py"
        return daemons.start([sys.executable, script, tmp_path / name, "--epochs", epochs])

    # It cannot finish first, however late the signal comes.
    stopped = run("stopped", 10**6)
    stopped.expect("Epoch 2 saved")
    stopped.send_signal(signal.SIGINT)
    assert stopped.wait() == 1 and "Interrupted" in stopped.log

    epochs = stopped.log.count("saved") + 6
    resumed, whole = run("stopped", epochs), run("whole", epochs)
    assert resumed.wait() == whole.wait() == 0
    assert 2 <= int(resumed.expect(r"Resuming after epoch (\d+)")[1]) < epochs
    assert "Epoch 1 saved" not in resumed.log
    assert resumed.expect(r"weights: (\w+)")[1] == whole.expect(r"weights: (\w+)")[1]
    assert float(re.search(r"accuracy: ([\d.]+)%", resumed.log)[1]) >= 95
