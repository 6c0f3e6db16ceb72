"""NumPy's names and signatures, with arrays that live on a worker."""
