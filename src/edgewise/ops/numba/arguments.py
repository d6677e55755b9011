"""How a kernel's arguments cross from Python to compiled code: as an array of 64-bit words.

Each parameter is annotated with one of the markers below, with `int`, `float` or `bool`, or with a
NamedTuple whose fields are annotated likewise.
"""

import struct
from array import array
from dataclasses import dataclass
from typing import Any, get_type_hints

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from edgewise.ops.numba.rows import INT64, Row, Table


@dataclass(frozen=True)
class TableOf:
    """A tensor or None, as a `Table`. Strings name fields of the layout."""

    width: str | int
    dtype: str = "dtype"
    heads: str = "heads"
    only_if: str | None = None
    """Where this field is false the table is absent, and the code that reads it is left out."""


@dataclass(frozen=True)
class ArrayOf:
    """A contiguous tensor or None, as a pointer; by default to the layout's floats."""

    element: Any = None


@dataclass(frozen=True)
class Fixed:
    """A truth value of the layout, compiled in. The caller passes None in its place."""

    field: str


def kinds_of(annotated: Any) -> list[Any]:
    """The marker, scalar type or NamedTuple class of each parameter or field."""
    hints = get_type_hints(annotated, include_extras=True)
    hints.pop("return", None)
    return [getattr(hint, "__metadata__", [hint])[0] for hint in hints.values()]


class Arguments:
    """The words are a header, then all pointers, then the tables' strides, then the scalars.

    Arguments have places in a flat list, to the end of which each NamedTuple's fields are added.
    """

    def __init__(self, parameters: list[Any], header: int) -> None:
        self.count, self.header, self.kinds = len(parameters), header, list(parameters)
        self.fields: dict[int, range] = {}
        for place, kind in enumerate(self.kinds):  # grows as it goes, to reach nested tuples
            if hasattr(kind, "_fields"):
                self.fields[place] = range(len(self.kinds), len(self.kinds) + len(kind._fields))
                self.kinds += kinds_of(kind)
        places = list(enumerate(self.kinds))
        self.pointers = [place for place, kind in places if isinstance(kind, TableOf | ArrayOf)]
        self.tables = [place for place, kind in places if isinstance(kind, TableOf)]
        self.scalars = [place for place, kind in places if kind in (int, float, bool)]
        codes = "".join("d" if self.kinds[place] is float else "q" for place in self.scalars)
        self.format = struct.Struct(f"{header + len(self.pointers) + len(self.tables)}q{codes}")

    def pack(self, header: tuple[int, ...], flat: tuple[Any, ...]) -> "array[int]":
        for place in self.fields:
            flat += flat[place]
        assert len(flat) == len(self.kinds)
        pointers = [0 if flat[place] is None else flat[place].data_ptr() for place in self.pointers]
        strides = [0 if flat[place] is None else flat[place].stride()[0] for place in self.tables]
        scalars = [flat[place] for place in self.scalars]
        return array("q", self.format.pack(*header, *pointers, *strides, *scalars))

    def unpacker(self, layout: Any) -> Any:
        """Return a compiled function of the words and a group: its first head and its arguments."""
        parameters = range(self.count)
        result = types.Tuple([self._type(place, layout) for place in parameters])
        pair = types.Tuple([types.int64, result])

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
            group = context.cast(builder, args[1], signature.args[1], types.int64)
            site = context, builder, args[0], group, layout
            values = context.make_tuple(builder, result, [self._read(p, *site) for p in parameters])
            return context.make_tuple(
                builder, pair, [builder.mul(group, INT64(layout.heads)), values]
            )

        return intrinsic(lambda typing_context, words, group: (pair(words, group), emit))

    def _type(self, place: int, layout: Any) -> Any:
        kind = self.kinds[place]
        real = types.float64 if layout.dtype == torch.float64 else types.float32
        if isinstance(kind, TableOf):
            width = getattr(layout, kind.width) if isinstance(kind.width, str) else kind.width
            return Table(Row(getattr(layout, kind.dtype), getattr(layout, kind.heads), width))
        if isinstance(kind, ArrayOf):
            return types.CPointer(kind.element or real)
        if place in self.fields:
            fields = [self._type(field, layout) for field in self.fields[place]]
            return types.BaseTuple.from_types(fields, kind)
        return {float: real, int: types.int64}.get(kind, types.boolean)

    def _read(self, place: int, *site: Any) -> ir.Value:
        context, builder, words, group, layout = site
        kind, numba_type = self.kinds[place], self._type(place, layout)
        llvm_type = context.get_value_type(numba_type)
        if isinstance(kind, Fixed):
            return llvm_type(int(getattr(layout, kind.field)))
        if isinstance(kind, TableOf) and kind.only_if and not getattr(layout, kind.only_if):
            return llvm_type(None)
        if place in self.fields:
            fields = [self._read(field, *site) for field in self.fields[place]]
            return context.make_tuple(builder, numba_type, fields)
        owners = enumerate(self.pointers + self.tables + self.scalars, self.header)
        word, *stride = (
            builder.load(builder.gep(words, [INT64(at)])) for at, owner in owners if owner == place
        )
        if isinstance(kind, TableOf):
            row = numba_type.row
            skip = builder.mul(group, INT64(row.heads * row.width * row.stored.itemsize))
            absent = builder.icmp_unsigned("==", word, INT64(0))
            address = builder.select(absent, word, builder.add(word, skip))
            table = builder.insert_value(llvm_type(None), stride[0], 1)
            return builder.insert_value(table, builder.inttoptr(address, llvm_type.elements[0]), 0)
        if isinstance(kind, ArrayOf):
            return builder.inttoptr(word, llvm_type)
        if kind is float:
            return context.cast(
                builder, builder.bitcast(word, ir.DoubleType()), types.float64, numba_type
            )
        return context.cast(builder, word, types.int64, numba_type)
