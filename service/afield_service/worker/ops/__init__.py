"""An op as a worker sees it: its definition, and what its kernel is given to run with."""
