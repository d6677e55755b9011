"""Taking a graph apart into connected components, and joining their eigenvectors again.

Component c has the nodes members[starts[c]:starts[c + 1]], and item i has the components from
firsts[i] up to firsts[i + 1]. This module loads Numba, so import it where it is used.
"""

from typing import Any

import numpy as np

from edgewise.jit import kernel


@kernel
def undirected(outgoing: Any, incoming: Any) -> Any:
    """The rows of D^−½ A D^−½, and the degrees D, where A has no direction, loops or zeros."""
    nodes, room = len(outgoing[0]) - 1, 2 * len(outgoing[1])
    offsets, neighbours = np.empty(nodes + 1, np.int64), np.empty(room, np.uint32)
    values, degree, latest = np.empty(room), np.empty(nodes), np.empty(nodes, np.int64)
    for node in range(nodes):
        latest[node] = -1
    offsets[0] = filled = 0
    for node in range(nodes):
        total = 0.0
        for starts, others, weights in (outgoing, incoming):
            for edge in range(starts[node], starts[node + 1]):
                other, weight = others[edge], weights[edge]
                if other == node or weight == 0:
                    continue
                if latest[other] < offsets[node]:
                    latest[other], neighbours[filled], values[filled] = filled, other, 0
                    filled += 1
                values[latest[other]] += weight
                total += weight
        offsets[node + 1], degree[node] = filled, total
    for node in range(nodes):
        for entry in range(offsets[node], offsets[node + 1]):
            values[entry] /= np.sqrt(degree[node]) * np.sqrt(degree[neighbours[entry]])
    return (offsets, neighbours[:filled], values[:filled]), degree


@kernel
def connected(offsets: Any, neighbours: Any) -> Any:
    """Return `members`, `starts` and each node's place in its component.

    Members are in reverse breadth-first order from a remote node, which keeps neighbours close
    together and factors sparse.
    """
    nodes = len(offsets) - 1
    members, place = np.empty(nodes, np.int64), np.empty(nodes, np.uint32)
    starts, queue = np.empty(nodes + 1, np.int64), np.empty(nodes, np.int64)
    visits = np.zeros(nodes, np.int8)
    starts[0] = count = 0
    for seed in range(nodes):
        if visits[seed]:
            continue
        queue[0], size = seed, 1
        for visit in range(1, 3):  # the second search starts where the first ended
            queue[0] = queue[size - 1]
            visits[queue[0]], head, size = visit, 0, 1
            while head < size:
                for entry in range(offsets[queue[head]], offsets[queue[head] + 1]):
                    if visits[neighbours[entry]] < visit:
                        visits[neighbours[entry]], queue[size] = visit, neighbours[entry]
                        size += 1
                head += 1
        for at in range(size):
            members[starts[count] + at], place[queue[size - 1 - at]] = queue[size - 1 - at], at
        starts[count + 1] = starts[count] + size
        count += 1
    return members, starts[: count + 1], place


@kernel
def contrast(degree: Any, members: Any, starts: Any, firsts: Any, wanted: Any, out: Any) -> None:
    """Write the eigenvectors of zero, and take their number from what is `wanted` of components.

    Column c sets the component of c-th largest volume against all smaller ones. An item with no
    edges wants one more vector, since the first isolated node's is then the one that is skipped.
    """
    volume = np.zeros(len(wanted))
    for item in range(len(firsts) - 1):
        own, zeros = range(firsts[item], firsts[item + 1]), -1
        for part in own:
            for at in range(starts[part], starts[part + 1]):
                volume[part] += degree[members[at]]
            zeros += volume[part] > 0
        for part in own:
            wanted[part] -= zeros
        for column in range(min(zeros, out.shape[1])):
            largest, rest = firsts[item], 0.0
            for part in own:
                largest = part if volume[part] > volume[largest] else largest
            for part in own:
                rest += 0.0 if part == largest else volume[part]
            top = volume[largest]
            for part in own:
                near, far, sign = (top, rest, 1) if part == largest else (rest, top, -1)
                for at in range(starts[part], starts[part + 1] if volume[part] > 0 else 0):
                    share = degree[members[at]] / near * (far / (top + rest))
                    out[members[at], column] = sign * np.sqrt(share)
            volume[largest] = 0


@kernel
def merge(
    values: Any, vectors: Any, members: Any, starts: Any, firsts: Any, wanted: Any, out: Any
) -> None:
    """Fill each item's last `wanted` columns with its components' lowest eigenvectors.

    Component c has its `values` from starts[c] on, rising and then infinite, and as many columns
    of `vectors`, in the same rows.
    """
    count, taken = out.shape[1], np.zeros(len(wanted), np.int64)
    for item in range(len(firsts) - 1):
        own = range(firsts[item], firsts[item + 1])
        for column in range(count - wanted[own.start] if own.stop > own.start else count, count):
            best, lowest = -1, np.inf
            for part in own:
                at = starts[part] + taken[part]
                if at < starts[part + 1] and values[at] < lowest:
                    best, lowest = part, values[at]
            if best < 0:
                break
            for at in range(starts[best], starts[best + 1] if column >= 0 else 0):
                out[members[at], column] = vectors[at, taken[best]]
            taken[best] += 1


@kernel
def fix_signs(bounds: Any, out: Any) -> None:
    """Make the largest entry of each item's column positive; of near ties, the first."""
    for item in range(len(bounds) - 1):
        nodes = range(bounds[item], bounds[item + 1])
        for column in range(out.shape[1]):
            peak, sign = 0.0, 1.0
            for node in nodes:
                peak = max(peak, abs(out[node, column]))
            for node in nodes:
                if abs(out[node, column]) >= peak * (1 - 1e-6):
                    sign = -1.0 if out[node, column] < 0 else 1.0
                    break
            for node in nodes:
                out[node, column] *= sign
