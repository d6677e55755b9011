"""Reading and writing the first numbers of a row, where the memory after them is not ours."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from edgewise.ops.numba.lanes import INT32, Lanes
from edgewise.ops.numba.rows import CACHE_LINE, INT64, primitive


def _lines(context: Any, builder: Any, sig: Any, args: Any) -> Iterator[tuple[Any, Any, Any]]:
    """For each cache line's worth of two rows: both addresses, and which lanes are counted."""
    row = sig.args[0]
    size = CACHE_LINE // row.stored.itemsize
    count = Lanes.repeat(builder, context.cast(builder, args[2], sig.args[2], types.uint32), size)
    pointer = ir.VectorType(row.element, size).as_pointer()
    for start in range(0, row.heads * row.width, size):
        to, source = (builder.bitcast(builder.gep(x, [INT64(start)]), pointer) for x in args[:2])
        yield to, source, (count > list(range(start, start + size))).value


def _masked(builder: Any, name: str, vector: Any, result: Any, *operands: Any) -> Any:
    name = f"llvm.masked.{name}.v{vector.count}{vector.element.intrinsic_name}.p0"
    signature = ir.FunctionType(result, [x.type for x in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _emit_read(_: Any, context: Any, builder: Any, sig: Any, args: Any) -> Any:
    align = sig.args[0].stored.itemsize
    for to, source, mask in _lines(context, builder, sig, args):
        vector = to.type.pointee
        line = _masked(builder, "load", vector, vector, source, INT32(align), mask, vector(None))
        builder.store(line, to, align=align)
    return args[0]


def _emit_write(_: Any, context: Any, builder: Any, sig: Any, args: Any) -> Any:
    align = sig.args[0].stored.itemsize
    for to, source, mask in _lines(context, builder, sig, args):
        line = builder.load(source, align=align)
        _masked(builder, "store", line.type, ir.VoidType(), line, to, INT32(align), mask)
    return args[0]


@primitive(lambda row, *_: row, _emit_read)
def read_first(space: Any, row: Any, count: int) -> Any:
    """Fill `space`, of whole cache lines, with the first `count` numbers of `row` and zeros."""


@primitive(lambda row, *_: row, _emit_write)
def write_first(row: Any, new: Any, count: int) -> Any:
    """Overwrite the first `count` numbers of `row`."""
