"""Keeping Python's cycle collector out of the way."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_paused = False


@contextmanager
def no_cycle_collection() -> Iterator[None]:
    """Planning and parsing make millions of objects, and a search for cycles doubles their time."""
    global _paused
    # A thread that found it off must not turn it off too: the other may have turned it on between.
    if not gc.isenabled():
        yield
        return
    _paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    global _paused
    if _paused:
        _paused = False
        gc.enable()


# A forked child lacks the thread that paused it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)
