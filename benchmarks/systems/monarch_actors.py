"""Monarch actors that hold arrays; ops are ordered messages that nobody waits for."""

import os

os.environ["PYTHONPATH"] = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

from monarch.actor import Actor, endpoint, this_host

from .held import Handle, Table


class Worker(Actor):
    def __init__(self):
        self.table = Table()

    @endpoint
    def store(self, key, array, dropped):
        self.table.store(key, array, dropped)

    @endpoint
    def run(self, key, name, inputs, dropped):
        self.table.run(key, name, inputs, dropped)

    @endpoint
    def read(self, key):
        return self.table.arrays[key]

    @endpoint
    def send(self, key, peer, peer_key, dropped):
        peer.store.call_one(peer_key, self.table.arrays[key], dropped).get()


class System:
    small_ops = 5_000

    def __init__(self):
        self.processes = this_host().spawn_procs({"workers": 2})
        mesh = self.processes.spawn("holders", Worker)
        self.workers = [mesh.slice(workers=index) for index in range(2)]

    def put(self, array, worker):
        out = Handle(worker)
        self.workers[worker].store.broadcast(out.key, array, out.take_dropped())
        return out

    def op(self, name, *handles):
        out = Handle(handles[0].worker)
        inputs = [handle.key for handle in handles]
        self.workers[out.worker].run.broadcast(out.key, name, inputs, out.take_dropped())
        return out

    def get(self, handle):
        return self.workers[handle.worker].read.call_one(handle.key).get()

    def copy(self, handle, worker):
        out = Handle(worker)
        source, target = self.workers[handle.worker], self.workers[worker]
        source.send.call_one(handle.key, target, out.key, out.take_dropped()).get()
        return out

    def close(self):
        self.processes.stop().get()
