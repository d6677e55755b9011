"""Compiling a kernel for one layout, and running it on PyTorch's own threads.

A kernel is a function `(span, rows, ...)` that handles the rows of `span`; `rows` is `Rows`, or a
count where all rows cost the same. It becomes a C function, given to `torch_parallel_for` from
PyTorch's stable C interface. With no second pool of threads to fight PyTorch's for the cores, it
follows `torch.get_num_threads()`, takes concurrent callers and works in DataLoader workers.

Threads claim spans from a shared counter. Spans depend on the graph and the layout alone, and each
output row has one owner, so results are the same at any thread count.
"""

import gc
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from edgewise.graph import Adjacency
from edgewise.jit import compile_cached
from edgewise.ops.numba.arguments import Arguments, ArrayOf, kinds_of
from edgewise.ops.numba.rows import INT64, present
from edgewise.torch_compat import parallel_for

ROW_COST = 3
"""Starting and finishing a row takes about as long as this many edges."""
SPAN_WORK = 50_000
"""Edges × numbers per edge in a span: roughly 10 µs, several times the cost of waking a thread."""
EDGE_WORK = 32
"""The fixed cost of an edge, in the same unit."""
MAX_SPANS = 256
LOOKAHEAD = 12
"""How many edges ahead kernels prefetch."""

_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
inlined: Any = register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)


class Span(NamedTuple):
    """Rows start to stop, for the heads from `head` on."""

    number: int
    start: int
    stop: int
    head: int


class Rows(NamedTuple):
    """An `Adjacency` as kernels see it."""

    offsets: Annotated[Any, ArrayOf(types.int64)]
    neighbours: Annotated[Any, ArrayOf(types.int32)]
    edges: Annotated[Any, ArrayOf(types.int32)]
    first: Annotated[Any, ArrayOf(types.int32)]
    bases: Annotated[Any, ArrayOf(types.int64)]


@inlined
def edge_at(rows: Rows, row: int, position: int) -> tuple[int, int]:
    """The neighbour at one of a row's positions, and the number of the edge to it."""
    if present(rows.neighbours):
        return rows.neighbours[position], rows.edges[position]
    neighbour = rows.first[row] + position - rows.offsets[row]
    return neighbour, rows.bases[neighbour] + row if present(rows.bases) else position


@inlined
def edge_ahead(rows: Rows, position: int, end: int) -> tuple[int, int]:
    """The neighbour and edge worth prefetching for. Complete graphs read in order and need none."""
    if present(rows.neighbours):
        ahead = min(position + LOOKAHEAD, end - 1)
        return rows.neighbours[ahead], rows.edges[ahead]
    return 0, 0


def count_spans(rows: Adjacency, num_edges: int, numbers_per_edge: int) -> int:
    work = (num_edges + ROW_COST * rows.offsets.shape[0]) * (numbers_per_edge + EDGE_WORK)
    return min(work // SPAN_WORK + 1, MAX_SPANS)


class Kernel:
    """Decorates a kernel. A layout is a NamedTuple with at least `dtype` and `heads`.

    `heads` are handled at a time, and the call runs `groups` such groups along each table's rows.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = inlined(body)
        self.arguments = Arguments(kinds_of(body)[1:], header=4)
        self.compiled: dict[Any, Any] = {}

    def __call__(self, layout: Any, spans: int, groups: int, *arguments: Any) -> None:
        function = self.compiled.get(layout)
        if function is None:
            function = self.compiled.setdefault(layout, self._compile(layout))
        rows = arguments[0]
        count = rows if isinstance(rows, int) else rows.offsets.shape[0] - 1
        words = self.arguments.pack((0, spans, count, groups), arguments)
        workers = 1 if _forked else spans
        if parallel_for(0, workers, 1, function.address, words.buffer_info()[0]):
            raise RuntimeError("PyTorch could not run a kernel on its threads")

    def _compile(self, layout: Any) -> Any:
        names = {"_body": self.body, "_unpack": self.arguments.unpacker(layout)}
        names["_span_start"] = _start_by_count if self.arguments.kinds[0] is int else _start_by_cost
        entry = FunctionType(_entry.__code__, globals() | names)
        # Numba names cache files after the function and notices edits to this file only.
        identity = repr((self.body.__module__, layout, _source_digest()))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:24]
        entry.__qualname__ = f"{self.body.__name__}_{digest}"
        signature = types.void(types.int64, types.int64, types.CPointer(types.int64))
        with _without_collecting():
            return compile_cached(partial(numba.cfunc, signature, **_OPTIONS), entry)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Python's garbage collector would take a quarter of the time to compile."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


_body: Any = None  # each compiled copy of `_entry` has its own
_unpack: Any = None
_span_start: Any = None


def _entry(first_worker: int, last_worker: int, words: Any) -> None:
    spans, num_rows, groups = words[1], words[2], words[3]
    rows = _unpack(words, 0)[1][0]
    number = _claim(words)
    while number < spans:
        start = _span_start(rows, num_rows, number, spans)
        stop = _span_start(rows, num_rows, number + 1, spans)
        for group in range(groups):
            head, arguments = _unpack(words, group)
            _body(Span(number, start, stop, head), *arguments)
        number = _claim(words)


@inlined
def _start_by_count(rows: int, num_rows: int, number: int, spans: int) -> int:
    return num_rows * number // spans


@inlined
def _start_by_cost(rows: Rows, num_rows: int, number: int, spans: int) -> int:
    if number == spans:
        return num_rows
    offsets = rows.offsets
    goal = (offsets[num_rows] + ROW_COST * num_rows) // spans * number
    low, high = 0, num_rows
    while low < high:
        middle = (low + high) >> 1
        if offsets[middle] + ROW_COST * middle < goal:
            low = middle + 1
        else:
            high = middle
    return low


def _fetch_and_increment(typing_context: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        return builder.atomic_rmw("add", args[0], INT64(1), "monotonic")

    return types.int64(counter), emit


_claim: Any = intrinsic(_fetch_and_increment)


@cache
def _source_digest() -> str:
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("*.py")), folder.parent / "dropout.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


_forked = False


def _stay_on_one_thread() -> None:
    """A forked child has none of its parent's OpenMP threads, and would wait for them for ever."""
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stay_on_one_thread)
