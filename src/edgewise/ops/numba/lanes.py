"""LLVM vectors with Python's operators, so that vector code is written as formulas.

LLVM lowers these vectors for any CPU. No fast-math flag is set and products fuse only in `fma`, so
a formula gives the same bits in every kernel that uses it, and NaN and infinity keep their meaning.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

INT32 = ir.IntType(32)


def get_lanes_type(element: ir.Type, count: int) -> ir.Type:
    """Return the LLVM type of `count` lanes, which is a scalar if `count` is 1.

    LLVM 22's VectorCombine pass aborts on a shuffle of two selects that has a one-lane result. The
    optimiser can derive that pattern from any one-lane vector, so kernels must contain none.
    """
    return element if count == 1 else ir.VectorType(element, count)


def _operator(on_floats: str | None, on_ints: str | None, *, swap: bool = False) -> Any:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        operands = [self.value, self.like(other).value]
        name = on_floats if self.is_float else on_ints
        assert name is not None
        return self.new(getattr(self.builder, name)(*(operands[::-1] if swap else operands)))

    return apply


def _comparison(symbol: str) -> Any:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_unsigned
        return self.new(compare(symbol, self.value, self.like(other).value))

    return apply


class Lanes:
    """A vector of floats, unsigned integers or truth values. Operating on it emits code."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        is_vector = isinstance(value.type, ir.VectorType)
        self.element = value.type.element if is_vector else value.type
        self.count = value.type.count if is_vector else 1
        self.is_float = not isinstance(self.element, ir.IntType)
        self.is_double = isinstance(self.element, ir.DoubleType)

    @staticmethod
    def repeat(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> "Lanes":
        return Lanes(builder, scalar).pick([0] * count)

    def new(self, value: ir.Value) -> "Lanes":
        return Lanes(self.builder, value)

    def like(self, other: Any) -> "Lanes":
        """Turn a Python number, or a list with one per lane, into a vector of this type."""
        if isinstance(other, Lanes):
            return other
        numbers = other if isinstance(other, list) else [other] * self.count
        constants = [self.element(number) for number in numbers]
        return self.new(constants[0] if self.count == 1 else self.value.type(constants))

    def pick(self, lanes: Iterable[int], other: "Lanes | None" = None) -> "Lanes":
        """Rearrange lanes; those of `other` are numbered after these."""
        indices, operands = list(lanes), [self.value, (other or self).value]
        if len(indices) == 1:
            operand, lane = operands[indices[0] // self.count], INT32(indices[0] % self.count)
            return self.new(
                operand if self.count == 1 else self.builder.extract_element(operand, lane)
            )
        if self.count == 1:
            pair = ir.VectorType(self.element, 2)(None)
            for index, operand in enumerate(operands):
                pair = self.builder.insert_element(pair, operand, INT32(index))
            operands = [pair, pair]
        mask = ir.VectorType(INT32, len(indices))([INT32(index) for index in indices])
        return self.new(self.builder.shuffle_vector(*operands, mask))

    def convert(self, instruction: str, element: ir.Type) -> "Lanes":
        to = get_lanes_type(element, self.count)
        return self.new(getattr(self.builder, instruction)(self.value, to))

    __add__ = __radd__ = _operator("fadd", "add")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swap=True)
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __truediv__, __rtruediv__ = _operator("fdiv", None), _operator("fdiv", None, swap=True)
    __and__, __or__, __xor__ = (_operator(None, name) for name in ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _operator(None, "shl"), _operator(None, "lshr")
    __lt__, __gt__, __ge__, equals = (_comparison(symbol) for symbol in ("<", ">", ">=", "=="))


def where(condition: Lanes, chosen: Any, otherwise: Any) -> Lanes:
    model = chosen if isinstance(chosen, Lanes) else otherwise
    choices = model.like(chosen).value, model.like(otherwise).value
    return model.new(model.builder.select(condition.value, *choices))


def isnan(x: Lanes) -> Lanes:
    return x.new(x.builder.fcmp_unordered("uno", x.value, x.value))


def _intrinsic(name: str) -> Callable[..., Lanes]:
    def call(first: Lanes, *others: Any) -> Lanes:
        values = [first.value, *(first.like(other).value for other in others)]
        signature = ir.FunctionType(first.value.type, [first.value.type] * len(values))
        prefix = f"v{first.count}" if first.count > 1 else ""
        full_name = f"llvm.{name}.{prefix}{first.element.intrinsic_name}"
        function = cgutils.get_or_insert_function(first.builder.module, signature, full_name)
        return first.new(first.builder.call(function, values))

    return call


fma = _intrinsic("fmuladd")
sqrt = _intrinsic("sqrt")
fabs = _intrinsic("fabs")
copysign = _intrinsic("copysign")


def exp(x: Lanes) -> Lanes:
    """eˣ within a few units in the last place, for results up to the largest finite number.

    With x = n·ln 2 + r, eˣ is 2ⁿ times a Taylor series in r. Subnormal results become zero.
    """
    bits, fraction, degree = (64, 52, 13) if x.is_double else (32, 23, 7)
    exponent_bias = 2 ** (bits - fraction - 2) - 1
    # Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
    rounder = 1.5 * 2.0**fraction + exponent_bias
    rounded = fma(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    # ln 2 in two parts, the first short enough for n times it to be exact.
    r = fma(n, 2.1219444005469058277e-4, fma(n, -355 / 512, x))
    # The odd and even terms form two chains that the processor runs side by side.
    square = r * r
    odd, even = x.like(1 / math.factorial(degree)), x.like(1 / math.factorial(degree - 1))
    for power in range(degree - 2, 0, -2):
        odd = fma(odd, square, 1 / math.factorial(power))
        even = fma(even, square, 1 / math.factorial(power - 1))
    two_to_n = (rounded.convert("bitcast", ir.IntType(bits)) << fraction).convert(
        "bitcast", x.element
    )
    return where(x < (1 - exponent_bias) * math.log(2), 0.0, fma(odd, r, even) * two_to_n)


def sigmoid(x: Lanes) -> Lanes:
    power = exp(-1.0 * fabs(x))
    return where(x > 0.0, 1.0, power) / (1.0 + power)


def tanh(x: Lanes) -> Lanes:
    """Within a few units in the last place of 1, also where the result is much smaller."""
    power = exp(-2.0 * fabs(x))
    return copysign((1.0 - power) / (1.0 + power), x)


def from_bfloat16(bits: Lanes) -> Lanes:
    return (bits.convert("zext", INT32) << 16).convert("bitcast", ir.FloatType())


def from_float16(bits: Lanes) -> Lanes:
    """Widen by integer operations: LLVM's own conversion may need a library that Numba lacks."""
    word = bits.convert("zext", INT32)
    magnitude = (word & 0x7FFF) << 13
    finite = (magnitude.convert("bitcast", ir.FloatType()) * 2.0**112).convert("bitcast", INT32)
    unsigned = where(magnitude >= 0x0F800000, magnitude | 0x7F800000, finite)
    return (unsigned | ((word & 0x8000) << 16)).convert("bitcast", ir.FloatType())


def fold(x: Lanes, count: int) -> Lanes:
    """Add the halves of a vector until it is `count` lanes long."""
    while x.count > count:
        half = x.count // 2
        x = x.pick(range(half)) + x.pick(range(half, x.count))
    return x


def sums(vectors: list[Lanes]) -> Lanes:
    """The sum of each of these vectors, whose length is one power of two, in a lane of its own.

    Moving numbers between a register's blocks of 16 bytes is slow, so each block is summed first.
    """
    count, size = len(vectors), vectors[0].count
    block = min(size, 2 if vectors[0].is_double else 4)
    groups = []
    for first in range(0, count, block):
        # After each round, a vector has half as many lanes for each of twice as many sums.
        parts, run = vectors[first : first + block], 1
        while run < block:
            low = [
                lane // block * block
                + lane % block // (2 * run) * run
                + lane % run
                + size * (lane // run % 2)
                for lane in range(size)
            ]
            parts = [
                a.pick(low, b) + a.pick([n + block // 2 for n in low], b) for a, b in _pairs(parts)
            ]
            run *= 2
        groups.append(fold(parts[0], block))
    while len(groups) > 1:
        groups = [a.pick(range(2 * a.count), b) for a, b in _pairs(groups)]
    return groups[0].pick(range(count))


def _pairs(vectors: list[Lanes]) -> Iterable[tuple[Lanes, Lanes]]:
    """An odd one out is paired with itself."""
    return zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
