"""Numba compilation, cached on disk wherever a folder can be written."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any


@cache
def kernel(function: Callable[..., Any], *called: Callable[..., Any], fastmath: str = "") -> Any:
    """`function` on arrays, compiled when it first runs. It releases the GIL.

    This loads Numba: decorate with it only in a module that is imported late, and elsewhere write
    `kernel(function)(...)`. `called` are the plain functions that it calls, and `fastmath` has
    LLVM's flags with spaces between them.
    """
    import numba.extending

    for other in called:
        numba.extending.register_jitable(other)
    flags = set(fastmath.split())
    decorator = partial(numba.njit, nogil=True, error_model="numpy", fastmath=flags or False)
    return compile_cached(decorator, function)


def compile_cached(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Apply a Numba decorator with its cache on, or off if Numba finds nowhere to keep it."""
    try:
        return decorator(cache=True)(function)
    except RuntimeError as error:
        if "cannot cache function" not in str(error):
            raise
        return decorator(cache=False)(function)
