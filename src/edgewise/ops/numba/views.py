"""Looking at part of a table, or at it in another shape. Nothing is copied or checked."""

from typing import Any

from numba import types
from numba.core import cgutils

from edgewise.ops.numba.rows import INT64, primitive


def _integers(context: Any, builder: Any, sig: Any, args: Any, start: int) -> list[Any]:
    pairs = zip(args[start:], sig.args[start:], strict=True)
    return [context.cast(builder, value, kind, types.int64) for value, kind in pairs]


def _moved(builder: Any, table: Any, row: Any, column: Any) -> Any:
    pointer, stride = (builder.extract_value(table, field) for field in range(2))
    offset = builder.add(builder.mul(row, stride), column)
    return builder.insert_value(table, builder.gep(pointer, [offset]), 0)


def _emit_view(_: Any, context: Any, builder: Any, sig: Any, args: Any) -> Any:
    return _moved(builder, args[1], *_integers(context, builder, sig, args, 2))


def _emit_from_row(_: Any, context: Any, builder: Any, sig: Any, args: Any) -> Any:
    (row,) = _integers(context, builder, sig, args, 1)
    tables = [_moved(builder, x, row, INT64(0)) for x in cgutils.unpack_tuple(builder, args[0])]
    return context.make_tuple(builder, sig.return_type, tables)


def _emit_table_at(_: Any, context: Any, builder: Any, sig: Any, args: Any) -> Any:
    address, stride = _integers(context, builder, sig, args, 1)
    pointer = builder.inttoptr(address, args[0].type.elements[0])
    return builder.insert_value(builder.insert_value(args[0], pointer, 0), stride, 1)


def _emit_element(_: Any, context: Any, builder: Any, sig: Any, args: Any) -> Any:
    table = _moved(builder, args[0], *_integers(context, builder, sig, args, 1))
    return builder.load(builder.extract_value(table, 0))


@primitive(lambda like, *_: like, _emit_view)
def view(like: Any, table: Any, row: int, column: int) -> Any:
    """`table` from a row and column on, with rows shaped like those of `like`."""


@primitive(lambda tables, _: tables, _emit_from_row)
def from_row(tables: Any, row: int) -> Any:
    """A named tuple of tables, each from `row` on."""


@primitive(lambda like, *_: like, _emit_table_at)
def table_at(like: Any, address: int, stride: int) -> Any:
    """The table at an address, with rows shaped like those of `like`."""


@primitive(lambda table, *_: table.row.real, _emit_element)
def element(table: Any, row: int, column: int) -> Any:
    """One number, as a scalar."""


@primitive(lambda _: types.int64, lambda _, c, b, sig, args: INT64(sig.args[0].width))
def width_of(row: Any) -> Any:
    """The width of one head of a row, as a constant."""
