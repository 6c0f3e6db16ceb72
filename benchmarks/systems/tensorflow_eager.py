"""TensorFlow's remote eager runtime. TF_ASYNC=1 selects its asynchronous executor."""

import os
import subprocess
import sys

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

from . import free_port

SERVE = """
import sys, tensorflow as tf
cluster, task = {"worker": sys.argv[2:]}, int(sys.argv[1])
tf.distribute.Server(cluster, job_name="worker", task_index=task).join()
"""


class System:
    small_ops = 2_000

    def __init__(self):
        addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
        self.workers = [
            subprocess.Popen([sys.executable, "-c", SERVE, str(task), *addresses])
            for task in range(2)
        ]
        import tensorflow as tf

        self.tf = tf
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": addresses}))
        tf.config.experimental.set_synchronous_execution(os.environ.get("TF_ASYNC") != "1")
        self.ops = {
            "add": tf.add, "subtract": tf.subtract, "multiply": tf.multiply, "matmul": tf.matmul,
            "tanh": tf.tanh, "negative": tf.negative, "sum": tf.reduce_sum,
            "transpose": tf.transpose, "last": self._last,
        }  # fmt: skip
        tf.device(self._device(0)).__enter__()

    def _device(self, worker):
        return f"/job:worker/task:{worker}/device:CPU:0"

    def _last(self, handle):
        with self.tf.device(handle.device):
            return handle[-1]

    def put(self, array, worker):
        with self.tf.device("/job:localhost/device:CPU:0"):
            local = self.tf.constant(array)
        return self.copy(local, worker)

    def op(self, name, *handles):
        return self.ops[name](*handles)

    def get(self, handle):
        assert "job:worker" in handle.device
        return handle.numpy()

    def copy(self, handle, worker):
        with self.tf.device(self._device(worker)):
            return self.tf.identity(handle)

    def close(self):
        for worker in self.workers:
            worker.kill()
        os._exit(0)  # TensorFlow's own exit waits for the workers that just ended.
