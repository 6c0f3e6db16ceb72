"""Runs a context's instructions in order. Start at `executor.py`.

Which thread runs a kernel:

- A short batch for an idle context: the afield-stream thread that brought it (`Executor.take`).
- Any other small op: the context's afield-executor, in the hot loop (`QuickOps.run`).
- All else goes through `OpRunner`, also on afield-executor. `kernels/strategy.py` keeps the kernel
  there, or gives it to an afield-kernel thread (`KernelThread`), which may call a helper process.

Where a cancel lands: it sets `Scope.reason` (`state/scopes.py`) and wakes the executor. Then

- queued ops are skipped, since the hot loop stops and `OpRunner` asks `RunState.stop_reason`;
- a large kernel stops at its next `KernelEnv.check`, which also stops its helper process;
- the executor stops waiting for that kernel (`KernelThread.wait`) or for a transfer.
"""
