"""Ray actors that hold arrays; ops are ordered calls that nobody waits for."""

import os

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["PYTHONPATH"] = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

import ray

from .held import Handle, Table


@ray.remote
class Worker(Table):
    def read(self, key):
        return self.arrays[key]


class System:
    small_ops = 2_000
    # Until the object store stops taking fresh pages, a transfer may run at a tenth of its rate.
    bulk_warmups = 10

    def __init__(self):
        ray.init(_node_ip_address="127.0.0.1", include_dashboard=False, logging_level="ERROR")
        self.workers = [Worker.remote() for _ in range(2)]

    def put(self, array, worker):
        out = Handle(worker)
        self.workers[worker].store.remote(out.key, array, out.take_dropped())
        return out

    def op(self, name, *handles):
        out = Handle(handles[0].worker)
        inputs = [handle.key for handle in handles]
        self.workers[out.worker].run.remote(out.key, name, inputs, out.take_dropped())
        return out

    def get(self, handle):
        return ray.get(self.workers[handle.worker].read.remote(handle.key))

    def copy(self, handle, worker):
        return self.put(self.workers[handle.worker].read.remote(handle.key), worker)

    def close(self):
        ray.shutdown()
