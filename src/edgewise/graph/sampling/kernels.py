"""The loops of neighbour sampling. They trust the indices that the sampler gives them.

They start no threads, so a forked process can run them, and they release the GIL.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from edgewise.jit import kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio
_EMPTY = -1
_AHEAD = 32  # how many scattered reads are under way at once


def _type_prefetch(_: Any, array: Any, row: Any) -> Any:
    """Start loading `array[row]`. Any row is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        held, word = context.make_array(array)(context, builder, arguments[0]), ir.IntType(32)
        index = context.cast(builder, arguments[1], row, numba.intp)
        offset = builder.mul(index, builder.extract_value(held.strides, 0))
        address = builder.gep(builder.bitcast(held.data, cgutils.voidptr_t), [offset])
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, word(0), word(3), word(1)])  # to read, as data, into L1

    return numba.void(array, row), emit


_prefetch: Any = intrinsic(_type_prefetch)


@kernel
def read_spans(offsets: Any, nodes: Any, starts: Any, degrees: Any) -> None:
    for index in range(len(nodes)):
        _prefetch(offsets, nodes[min(index + _AHEAD, len(nodes) - 1)])
        start = np.int64(offsets[nodes[index]])
        starts[index], degrees[index] = start, np.int64(offsets[nodes[index] + 1]) - start


@kernel
def read_at(values: Any, positions: Any, found: Any) -> None:
    for index in range(len(positions)):
        # Several positions share a cache line, so look further ahead.
        _prefetch(values, positions[min(index + 4 * _AHEAD, len(positions) - 1)])
        found[index] = values[positions[index]]


@kernel
def _mix(bits: Any) -> Any:
    """The output function of SplitMix64 (Steele et al. 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def _table_bits(entries: int) -> int:
    bits = 1
    while 1 << bits < entries:
        bits += 1
    return bits


@kernel
def _first_slot(number: int, bits: int) -> Any:
    return (np.uint64(number) * _GOLDEN) >> np.uint64(64 - bits)


@kernel
def draw_edges(
    nodes: Any, starts: Any, degrees: Any, offsets: Any, key: Any, positions: Any, targets: Any
) -> None:
    """For each target, fill its span of `positions` with different edges from its `starts` on.

    Floyd's algorithm (Bentley and Floyd 1987) makes every subset equally likely, in time that
    depends on the subset's size alone. A node's draw depends on nothing but `key` and the node.
    """
    taken, bits = np.empty(0, np.int64), 0
    for target in range(len(nodes)):
        first, degree = offsets[target], degrees[target]
        count = offsets[target + 1] - first
        targets[first : first + count] = target
        if count == degree:
            for rank in range(count):
                positions[first + rank] = starts[target] + rank
            continue
        if len(taken) < 4 * count:
            bits = _table_bits(4 * count)
            taken = np.empty(1 << bits, np.int64)
        taken[:] = _EMPTY
        mask = np.uint64(len(taken) - 1)
        state = _mix(key + np.uint64(nodes[target]) * _GOLDEN)
        for rank in range(count):
            last = degree - count + rank
            state += _GOLDEN
            share = np.int64(_mix(state) >> np.uint64(11)) * 2.0**-53
            pick = min(np.int64(share * (last + 1)), last)
            slot = _first_slot(pick, bits)
            while taken[slot] != _EMPTY:
                if taken[slot] == pick:  # `last` cannot have been drawn yet
                    pick, slot = last, _first_slot(last, bits)
                else:
                    slot = (slot + np.uint64(1)) & mask
            taken[slot] = pick
            positions[first + rank] = starts[target] + pick


@kernel
def number_nodes(targets: Any, neighbours: Any, num_nodes: int, nodes: Any, sources: Any) -> int:
    """List in `nodes` the targets and then each new neighbour, and return how many there are.

    `sources` gets each neighbour's place in that list. The hash table grows with the batch, until
    it has a slot for every node of the graph.
    """
    most = len(targets) + len(neighbours)
    bits = _table_bits(min(2 * most, num_nodes))
    direct, mask = 1 << bits >= num_nodes, np.uint64((1 << bits) - 1)
    table = np.full((1 << bits, 2), _EMPTY, np.int32)
    count = 0
    for index in range(-len(targets), len(neighbours)):
        if 0 <= index < len(neighbours) - _AHEAD:
            soon = neighbours[index + _AHEAD]
            _prefetch(table, np.uint64(soon) if direct else _first_slot(soon, bits))
        node = targets[index] if index < 0 else neighbours[index]
        slot = np.uint64(node) & mask if direct else _first_slot(node, bits)
        while not direct and (table[slot, 0] != _EMPTY) & (table[slot, 0] != node):
            slot = (slot + np.uint64(1)) & mask
        place = table[slot, 1]
        new = place == _EMPTY  # too unpredictable to branch on
        place += new * (count + 1)
        table[slot, 0], table[slot, 1], nodes[count] = node, place, node
        count += new
        if index >= 0:
            sources[index] = place
    return count
