"""Work that fails or takes long."""

import threading
from concurrent.futures import Future

import afield as af

# The start of a script. `one()` runs until the file that the script's first argument names exists.
HELD_OP = """
    import pathlib, signal, sys, time
    import afield as af

    go = pathlib.Path(sys.argv[1])

    @af.py_function(shape=(), dtype="float64")
    def one():
        print("computing")
        while not go.exists():
            time.sleep(0.001)
        return 1.0
"""


def failing(device=None):
    """A tensor of one float whose op passes the client's checks and fails on the worker."""
    return af.zeros(3, device=device)[af.asarray([99], device=device)]


def minutes_of_work(device=None, products=1500):
    """Many short kernels in a chain. A test that had to wait for them would time out."""
    x = identity = af.eye(600, device=device)
    batch = af.broadcast_to(identity, (16, 600, 600))
    for _ in range(products):
        x = batch @ x
    return x


def in_thread(action, *arguments):
    """A future. Unlike a pool's, its thread cannot keep a failed test from ending."""
    future = Future()

    def run():
        try:
            future.set_result(action(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
