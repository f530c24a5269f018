"""Numba, as this package uses it. Import it only from modules that are themselves imported on first use."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(**options: Any) -> Callable[[Function], Function]:
    """`njit`, without the GIL and with a cache on disk, wherever one can be written."""

    def decorate(function: Function) -> Function:
        try:
            dispatcher = njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # neither the install nor the home folder can be written, as in many containers
            dispatcher = njit(nogil=True, **options)(function)
        if hasattr(dispatcher, "compile"):  # not under NUMBA_DISABLE_JIT
            dispatcher.compile = partial(_without_collection, dispatcher.compile)
        return dispatcher

    return decorate


def _without_collection(function: Callable[..., Any], *arguments: Any) -> Any:
    """The compiler makes millions of objects that live until it is done. Searching them takes a sixth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return function(*arguments)
    finally:
        if was_enabled:
            gc.enable()


_BARE = {"error_model": "numpy", "fastmath": True, "_nrt": False, "no_cfunc_wrapper": True}
vectorised = compiled(**_BARE)
"""For loops that allocate nothing, and so do without reference counts, and whose sums may be regrouped."""
inlined = njit(forceinline=True, no_cpython_wrapper=True, **_BARE)
"""For their helpers."""
