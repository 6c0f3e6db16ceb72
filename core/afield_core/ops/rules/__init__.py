"""Building blocks that the ops' inference, kernels and gradient rules share."""
