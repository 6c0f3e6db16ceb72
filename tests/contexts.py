"""Lets tests share one open context, which is the default one only while a test asks for it."""

import contextlib

from afield._runtime import open_contexts


@contextlib.contextmanager
def out_of_sight(context):
    open_contexts.opened.remove(context)
    yield
    open_contexts.opened.append(context)


@contextlib.contextmanager
def as_default(context):
    open_contexts.opened.append(context)
    open_contexts.choose(context)
    try:
        yield
    finally:
        open_contexts.opened.remove(context)
