"""Forking while another thread is in a call.

A child has only the thread that forked, so a lock that any other held would stay taken for ever.
Kernels hold none. A first call does: it imports modules, compiles, and fills cached properties.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from threading import RLock, get_ident, local
from traceback import walk_stack

_COMPILER_LOCK = "numba.core.compiler_lock"
_POLL_SECONDS = 0.005
_forking = local()


def _pause() -> None:
    """Wait until no other thread is importing or compiling, and keep them from compiling."""
    held = _forking.held = ExitStack()
    while True:
        while _another_thread_imports():
            time.sleep(_POLL_SECONDS)
        if lock := getattr(sys.modules.get(_COMPILER_LOCK), "global_compiler_lock", None):
            held.enter_context(lock)
        if not _another_thread_imports():
            return
        held.close()  # The import may need the compiler.


def _another_thread_imports() -> bool:
    """For a call of ours. An import that the program began by itself may never end."""
    for thread, top in sys._current_frames().items():
        importing = False
        for frame, _ in walk_stack(top) if thread != get_ident() else ():
            module = str(frame.f_globals.get("__name__"))
            if importing and module.startswith("torchbp."):
                return True
            importing |= module == "importlib._bootstrap"
    return False


def _resume() -> None:
    _forking.held.close()


def _in_child() -> None:
    _resume()
    # Until Python 3.12, all the objects of a class share the lock of a cached property.
    if sys.version_info < (3, 12):
        for attribute in _class_attributes():
            if isinstance(attribute, cached_property):
                vars(attribute)["lock"] = RLock()


def _class_attributes() -> Iterator[object]:
    for name, module in list(sys.modules.items()):
        if name.startswith("torchbp.") and module is not None:
            for value in vars(module).values():
                if isinstance(value, type) and value.__module__ == name:
                    yield from vars(value).values()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_in_child)
