"""Rows of `[heads, width]` numbers in Numba code, and decorators that vectorise formulas on them.

A formula is a function of `Lanes`. Once decorated it can be called from a kernel with rows, which
it reads piece by piece, `Heads`, which it repeats along each head, and scalars. Shapes are part of
the types, so loops over short rows are unrolled and their accumulators stay in registers.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from edgewise.ops.numba import lanes
from edgewise.ops.numba.lanes import INT32, Lanes, get_lanes_type

Formula = Callable[..., Any]
INT64 = ir.IntType(64)
CACHE_LINE = 64
"""Bytes in the largest piece of a row: one AVX-512 register, two of AVX2 or four of NEON."""
UNROLLED_PIECES = 8
"""Wider heads are walked in a loop, which keeps compile time independent of the width."""
PREFETCHED_LINES = 8
"""Beyond this the processor's own prefetcher has picked up the row."""

_STORED = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}
_WIDENERS = {torch.float16: lanes.from_float16, torch.bfloat16: lanes.from_bfloat16}


class Row(types.Type):
    """A pointer to `heads` × `width` contiguous numbers. Half types can be read, as float32."""

    def __init__(self, dtype: torch.dtype, heads: int, width: int) -> None:
        self.stored, self.heads, self.width = dtype, heads, width
        self.element = _STORED.get(dtype, ir.IntType(16))
        self.real = types.float64 if dtype == torch.float64 else types.float32
        super().__init__(f"Row({dtype}, {heads}, {width})")


class Table(types.Type):
    """Rows at a fixed stride, as `table[index]`. A tensor that was None has a null pointer."""

    def __init__(self, row: Row) -> None:
        self.row = row
        super().__init__(f"Table({row})")


class Heads(types.Type):
    """One number per head, held in a register, with `+`, `-` and `*`."""

    def __init__(self, real: types.Float, heads: int) -> None:
        self.real, self.heads = real, heads
        super().__init__(f"Heads({real}, {heads})")


def _represent(numba_type: type, llvm_type: Callable[[Any, Any], ir.Type]) -> None:
    @register_model(numba_type)
    class Model(models.PrimitiveModel):
        def __init__(self, manager: Any, instance: Any) -> None:
            super().__init__(manager, instance, llvm_type(manager, instance))


_represent(Row, lambda _, row: row.element.as_pointer())
_represent(Table, lambda _, table: ir.LiteralStructType([table.row.element.as_pointer(), INT64]))
_represent(Heads, lambda m, x: get_lanes_type(m.lookup(x.real).get_value_type(), x.heads))


def primitive(result: Formula, emit: Formula) -> Callable[[Formula], Formula]:
    """Make a function callable in kernels, given its result type and the code to emit for it."""

    def register(function: Formula) -> Formula:
        type_callable(function)(lambda _: wraps(function)(lambda *kinds: result(*kinds)))
        lower_builtin(function, types.VarArg(types.Any))(partial(emit, function))
        return function

    return register


class _Piece(NamedTuple):
    """A vector's worth of a row from offset `start` on, with the head that each lane is in."""

    start: ir.Value
    heads: list[int]


class _Call:
    """The operands of one call to a formula, at the point where its code is emitted."""

    def __init__(self, formula: Formula, context: Any, builder: Any, sig: Any, args: Any) -> None:
        self.formula, self.context, self.builder = formula, context, builder
        self.operands = list(zip(sig.args, args, strict=True))
        self.shape = _shaped(*sig.args)
        self.real = context.get_value_type(self.shape.real)
        self.across_heads = _Piece(INT64(0), list(range(self.shape.heads)))
        self.line = CACHE_LINE * 8 // self.shape.real.bitwidth
        self.register = (
            self.line if "+avx512f" in context.codegen().magic_tuple()[2] else self.line // 2
        )

    def evaluate(self, piece: _Piece) -> Any:
        return self.formula(*(self._read(kind, value, piece) for kind, value in self.operands))

    def address(self, row: Row, pointer: ir.Value, piece: _Piece) -> ir.Value:
        vector = get_lanes_type(row.element, len(piece.heads))
        return self.builder.bitcast(self.builder.gep(pointer, [piece.start]), vector.as_pointer())

    def _read(self, kind: Any, value: ir.Value, piece: _Piece) -> Lanes:
        if isinstance(kind, Row):
            loaded = self.builder.load(self.address(kind, value, piece), align=kind.stored.itemsize)
            return _WIDENERS.get(kind.stored, lambda x: x)(Lanes(self.builder, loaded))
        if isinstance(kind, Heads):
            return Lanes(self.builder, value).pick(piece.heads)
        to = types.uint32 if isinstance(kind, types.Integer) else self.shape.real
        return Lanes.repeat(
            self.builder, self.context.cast(self.builder, value, kind, to), len(piece.heads)
        )

    def pieces(self, start: int, stop: int) -> Iterator[_Piece]:
        """Cover part of a row with whole cache lines and then ever smaller powers of two."""
        width, count = self.shape.width, self.line
        while start < stop:
            lines = (width - start % width) // self.line
            if lines > UNROLLED_PIECES:
                with self._loop(start, start + lines * count, count) as at:
                    yield _Piece(at, [start // width] * count)
                start += lines * count
                continue
            while count > stop - start:
                count //= 2
            yield _Piece(INT64(start), [(start + lane) // width for lane in range(count)])
            start += count

    @contextmanager
    def _loop(self, start: int, stop: int, step: int) -> Iterator[ir.Value]:
        with cgutils.for_range_slice(self.builder, INT64(start), INT64(stop), INT64(step)) as loop:
            yield loop[0]


def _shaped(*kinds: Any) -> Any:
    """The operand that sets a call's shape: its first row, or else its first `Heads`."""
    rows: list[Any] = [kind for kind in kinds if isinstance(kind, Row)]
    assert len({(row.heads, row.width) for row in rows}) <= 1, f"rows differ in shape: {rows}"
    return next(iter(rows or [kind for kind in kinds if isinstance(kind, Heads)]), None)


def _heads_type(*kinds: Any) -> Heads | None:
    shape = _shaped(*kinds)
    return None if shape is None else Heads(shape.real, shape.heads)


def _emit_per_head(*site: Any) -> ir.Value:
    call = _Call(*site)
    return call.evaluate(call.across_heads).value


def _emit_any_head(*site: Any) -> ir.Value:
    call = _Call(*site)
    truths = call.builder.bitcast(_emit_per_head(*site), ir.IntType(call.shape.heads))
    return call.builder.icmp_unsigned("!=", truths, truths.type(0))


def _emit_row_update(*site: Any) -> ir.Value:
    call = _Call(*site)
    row, pointer = call.operands[0]
    whole = [call.across_heads] if row.width == 1 else call.pieces(0, row.heads * row.width)
    for piece in whole:
        address = call.address(row, pointer, piece)
        call.builder.store(call.evaluate(piece).value, address, align=row.stored.itemsize)
    return pointer


def _emit_head_sums(*site: Any) -> ir.Value:
    call = _Call(*site)
    heads = call.shape.heads
    if call.shape.width == 0:
        return get_lanes_type(call.real, heads)(None)
    if call.shape.width == 1:
        return operator.mul(*call.evaluate(call.across_heads)).value
    return lanes.sums([_sum_of_head(call, head) for head in range(heads)]).value


def _sum_of_head(call: _Call, head: int) -> Lanes:
    """A vector whose lanes add up to one head's sum."""
    builder, heads, width = call.builder, call.shape.heads, call.shape.width
    size = 1 << (width - 1).bit_length()
    if width < size <= min(call.register, heads * width):
        # One register that reaches into a neighbouring head beats two or three smaller pieces.
        start = min(head * width, heads * width - size)
        product = operator.mul(*call.evaluate(_Piece(INT64(start), [head] * size)))
        inside = [(start + lane) // width == head for lane in range(size)]
        return product.pick((n if inside[n] else size + n for n in range(size)), product.like(0.0))
    # The sum lives in a variable because the pieces may come from a loop. Starting at −0 lets LLVM
    # drop the first addition.
    start_value = ir.VectorType(call.real, call.register)([call.real(-0.0)] * call.register)
    variable = cgutils.alloca_once_value(builder, start_value)
    for piece in call.pieces(head * width, (head + 1) * width):
        size = min(len(piece.heads), call.register)
        so_far = lanes.fold(Lanes(builder, builder.load(variable)), size)
        factors = call.evaluate(piece)
        for at in range(0, len(piece.heads), size):
            so_far = lanes.fma(*(x.pick(range(at, at + size)) for x in factors), so_far)
        total = so_far.value
        if total.type != variable.allocated_type:
            variable = cgutils.alloca_once(builder, total.type)
        builder.store(total, variable)
    return Lanes(builder, builder.load(variable))


per_head = primitive(_heads_type, _emit_per_head)
"""A formula of `Heads`, scalars and rows of width 1, giving `Heads`."""
any_head = primitive(lambda *_: types.boolean, _emit_any_head)
"""A condition on the same, true if it holds for any head."""
row_update = primitive(lambda row, *_: row, _emit_row_update)
"""A formula whose result overwrites its first operand, a row, which the call returns."""
head_sums = primitive(_heads_type, _emit_head_sums)
"""A formula that returns two factors; the call gives their product summed along each head."""


def _define_arithmetic(operation: Formula) -> None:
    type_callable(operation)(lambda _: lambda a, b: a if isinstance(a, Heads) else None)
    for other in (Heads, types.Float):
        lower_builtin(operation, Heads, other)(partial(_emit_per_head, operation))


for _operation in (operator.add, operator.sub, operator.mul):
    _define_arithmetic(_operation)

type_callable(operator.getitem)(
    lambda _: lambda table, index: table.row if isinstance(table, Table) else None
)


@lower_builtin(operator.getitem, Table, types.Integer)
def _emit_getitem(context: Any, builder: Any, sig: Any, args: Any) -> ir.Value:
    pointer, stride = (builder.extract_value(args[0], field) for field in range(2))
    index = context.cast(builder, args[1], sig.args[1], types.int64)
    return builder.gep(pointer, [builder.mul(index, stride)])


def _emit_present(_: Formula, context: Any, builder: Any, sig: Any, args: Any) -> ir.Value:
    pointer = builder.extract_value(args[0], 0) if isinstance(sig.args[0], Table) else args[0]
    return cgutils.is_not_null(builder, pointer)


def on_stack(builder: Any, row: Row, count: int) -> ir.Value:
    """The address of room for `count` rows, which lasts until the function returns."""
    with builder.goto_entry_block():
        space = builder.alloca(ir.ArrayType(row.element, count * row.heads * row.width))
    space.align = CACHE_LINE
    return builder.bitcast(space, row.element.as_pointer())


def _emit_scratch(_: Formula, context: Any, builder: Any, sig: Any, args: Any) -> ir.Value:
    return on_stack(builder, sig.return_type, 1)


def _emit_prefetch(_: Formula, context: Any, builder: Any, sig: Any, args: Any) -> ir.Value:
    row, address = sig.args[0], builder.bitcast(args[0], cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [address.type, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    size = min(row.heads * row.width * row.stored.itemsize, PREFETCHED_LINES * CACHE_LINE)
    for offset in range(0, size, CACHE_LINE):
        for_reading, to_all_levels, as_data = INT32(0), INT32(3), INT32(1)
        line = builder.gep(address, [INT64(offset)])
        builder.call(function, [line, for_reading, to_all_levels, as_data])
    return context.get_dummy_value()


def _widened(table: Table) -> Row:
    row = table.row
    return Row(torch.promote_types(row.stored, torch.float32), row.heads, row.width)


@primitive(lambda _: types.boolean, _emit_present)
def present(table: Any) -> Any:
    """Whether the caller passed this table or array."""


@primitive(_widened, _emit_scratch)
def scratch(table: Any) -> Any:
    """An uninitialised row on the calling function's stack, shaped like those of `table`."""


@primitive(lambda _: types.none, _emit_prefetch)
def prefetch(row: Any) -> None:
    """Start loading a row. Any address is safe."""


@primitive(lambda x: x.real, lambda _, c, builder, s, args: Lanes(builder, args[0]).pick([0]).value)
def first_head(heads: Any) -> Any:
    """The first number of `Heads`, as a scalar."""
