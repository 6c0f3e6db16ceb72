"""The `Tensor` class: its operators, its methods, and NumPy's protocols."""
