"""Compares afield's refusals with NumPy's."""


def builtin_class(error):
    """NumPy has private subclasses, which no caller can be catching."""
    return next(kind for kind in type(error).__mro__ if "._" not in kind.__module__)
