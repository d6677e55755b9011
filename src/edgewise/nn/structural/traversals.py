"""The inner loops of walks and paths. This module loads Numba, so import it where it is used."""

from typing import Any

import numpy as np

from edgewise.jit import kernel


@kernel
def hops(offsets: Any, sources: Any, bounds: Any, distances: Any) -> None:
    """Search breadth first from each target, against the edges. `distances` comes full of −1."""
    queue = np.empty(bounds[-1], np.int64)
    filled = 0
    for item in range(len(bounds) - 1):
        start, size = bounds[item], bounds[item + 1] - bounds[item]
        for target in range(size):
            row = distances[filled : filled + size]
            filled += size
            row[target], queue[0] = 0, target
            head, tail = 0, 1
            while head < tail < size:
                node = queue[head]
                head += 1
                for edge in range(offsets[start + node], offsets[start + node + 1]):
                    source = sources[edge] - start
                    if row[source] < 0:
                        row[source], queue[tail] = row[node] + 1, source
                        tail += 1


@kernel
def walk_small(
    offsets: Any, targets: Any, weights: Any, bounds: Any, returns: Any, items: Any
) -> None:
    """Write the returns of these items, by multiplying out their powers."""
    for item in items:
        start, size = bounds[item], bounds[item + 1] - bounds[item]
        first = offsets[start]
        chances = weights[first : offsets[start + size]].copy()
        lanes = (size + 15) // 16 * 16  # a loop with no remainder is quicker than a shorter one
        old, new = np.zeros((size, lanes)), np.empty((size, lanes))
        for node in range(size):
            old[node, node] = 1
            low, high = offsets[start + node] - first, offsets[start + node + 1] - first
            total = chances[low:high].sum()
            for edge in range(low, high if total > 0 else low):
                chances[edge] /= total
        for step in range(returns.shape[1]):
            new.fill(0)
            for node in range(size):
                for edge in range(offsets[start + node], offsets[start + node + 1]):
                    target, chance = np.uint32(targets[edge] - start), chances[edge - first]
                    for lane in range(lanes):
                        new[node, lane] += chance * old[target, lane]
                returns[start + node, step] = new[node, node]
            old, new = new, old


@kernel
def neighbourly_order(offsets: Any, neighbours: Any, group: int) -> Any:
    """List the nodes so that each run of `group` lies close together, and their walks overlap."""
    nodes = len(offsets) - 1
    order, listed = np.empty(nodes, np.int64), np.zeros(nodes, np.bool_)
    count = 0
    for seed in range(nodes):
        if listed[seed]:
            continue
        head, stop = count, (count // group + 1) * group
        order[count], listed[seed] = seed, True
        count += 1
        while head < count < stop:
            for node in neighbours[offsets[order[head]] : offsets[order[head] + 1]]:
                if count < stop and not listed[node]:
                    order[count], listed[node] = node, True
                    count += 1
            head += 1
    return order


@kernel
def walk(
    forward: Any, backward: Any, symmetric: bool, order: Any, groups: Any, lanes: int, returns: Any
) -> Any:
    """Write the returns of the nodes order[start:stop] for each group; count edges used per step.

    A group's walks spread together, one per lane, over only the nodes that they have reached: half
    the steps forward and half backward, since (Pᵃ⁺ᵇ)ᵢᵢ = Σⱼ (Pᵃ)ᵢⱼ (Pᵇ)ⱼᵢ. Each side numbers the
    nodes as it reaches them, and keeps its last two steps. With no lanes, edges are only counted.
    """
    nodes, steps = returns.shape
    slots, reached = np.full((2, nodes), -1, np.int32), np.empty((2, nodes), np.int32)
    mass = np.empty((2, 2, nodes, lanes))  # pages that no walk reaches are never touched
    counts, visits, total = np.zeros((2, 2), np.int64), np.zeros(steps), np.empty(lanes)
    other = 0 if symmetric else 1
    for group in range(len(groups)):
        starts = order[groups[group, 0] : groups[group, 1]]
        for side in range(other + 1):
            counts[side, 0] = len(starts)
            for slot, node in enumerate(starts):
                slots[side, node], reached[side, slot] = slot, node
                for lane in range(lanes):
                    mass[side, 0, slot, lane] = lane == slot
        for step in range(steps):
            side, old, new = step % 2, step // 2 % 2, 1 - step // 2 % 2
            if side <= other:
                counts[side, new], used = _spread(
                    backward if side else forward, slots[side], reached[side], counts[side, old],
                    mass[side, old], mass[side, new],
                )  # fmt: skip
                visits[step] += used
            turn = new if side else old
            ahead, behind = mass[0, new], mass[other, turn]
            total[:] = 0
            for slot in range(counts[other, turn]):
                match = slots[0, reached[other, slot]]
                if match >= 0:
                    for lane in range(lanes):
                        total[lane] += ahead[match, lane] * behind[slot, lane]
            for lane in range(min(lanes, len(starts))):
                returns[starts[lane], step] = total[lane]
        for side in range(other + 1):
            for slot in range(max(counts[side, 0], counts[side, 1])):
                slots[side, reached[side, slot]] = -1
            counts[side, 1] = 0
    return visits


@kernel
def _spread(moves: Any, slots: Any, reached: Any, count: int, old: Any, new: Any) -> Any:
    offsets, neighbours, chances = moves
    lanes, grown, used = old.shape[1], count, 0
    new[:count].fill(0)
    for slot in range(count):
        start, stop = offsets[reached[slot]], offsets[reached[slot] + 1]
        used += stop - start
        for edge in range(start, stop):
            node, chance = neighbours[edge], chances[edge]
            if slots[node] < 0:
                slots[node], reached[grown] = grown, node
                for lane in range(lanes):
                    new[grown, lane] = 0
                grown += 1
            into = np.uint32(slots[node])
            for lane in range(lanes):
                new[into, lane] += chance * old[slot, lane]
    return grown, used
