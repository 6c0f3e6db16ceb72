"""Runs large kernels in steps, so that a cancel can stop them. Start at `strategy.py`."""
