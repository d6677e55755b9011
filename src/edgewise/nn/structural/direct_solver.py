"""The lowest eigenvectors of small components, by Householder reflections and shifted QR.

This is the symmetric QR algorithm, except that only the wanted vectors are formed, and that the
first reflection splits off the known eigenvector of zero. LAPACK would mix that vector with others
where very light edges make their eigenvalues zero to rounding. This module loads Numba, so import
it where it is used.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from edgewise.jit import kernel

NEGLIGIBLE = 2 * np.finfo(float).eps
"""An entry that is rounding error in a Laplacian, whose norm is at most 2."""
TINY = 1e-100
"""Below this, squares are too near underflow to give a direction."""


@kernel
def solve(
    matrix: Any, degree: Any, parts: Any, wanted: Any, values: Any, vectors: Any, chosen: Any
) -> None:
    """Write the `chosen` components' `values` and `vectors`, as `components.merge` reads them."""
    (offsets, neighbours, entries), (members, starts, place) = matrix, parts
    for part in chosen:
        start, size = starts[part], starts[part + 1] - starts[part]
        if size == 1:
            values[start] = vectors[start, 0] = 1
            continue
        rows, volume = np.zeros((size + 1, size)), 0.0
        for at in range(size):
            node = members[start + at]
            rows[at + 1, at], volume = 1, volume + degree[node]
            for entry in range(offsets[node], offsets[node + 1]):
                rows[at + 1, place[neighbours[entry]]] = -entries[entry]
        for at in range(size):
            rows[0, at] = math.sqrt(degree[members[start + at]] / volume)
        diagonal, beside = _tridiagonalise(rows)
        turns = _diagonalise(diagonal, beside)
        block = np.zeros((size, min(wanted[part], size - 1)))
        for column in range(block.shape[1]):
            lowest = 1
            for at in range(2, size):
                lowest = at if diagonal[at] < diagonal[lowest] else lowest
            values[start + column], block[lowest, column] = diagonal[lowest], 1
            diagonal[lowest] = np.inf
        _undo(turns, rows, block)
        for at in range(size):
            for column in range(block.shape[1]):
                vectors[start + at, column] = block[at, column]


@partial(kernel, fastmath="reassoc contract")  # so that sums vectorise
def _tridiagonalise(rows: Any) -> Any:
    """`rows` holds the null vector above the matrix. Row k becomes the m of a reflection I − m mᵀ.

    Only the upper triangle is used. Returns the diagonal, and the entries that join each place to
    the one before.
    """
    size = rows.shape[1]
    diagonal, beside, image = np.zeros(size), np.zeros(size), np.zeros(size)
    for step in range(size):
        rest, square = range(np.uint64(step), np.uint64(size)), 0.0  # unsigned loops vectorise
        for at in rest:
            square += rows[step, at] * rows[step, at]
        norm = math.sqrt(square)
        beside[step] = -math.copysign(norm, rows[step, step])
        scale = 1 / math.sqrt(square + norm * abs(rows[step, step])) if norm > TINY else 0.0
        rows[step, step] -= beside[step]
        for at in rest:
            rows[step, at], image[at] = scale * rows[step, at], 0
        for row in range(step, size):
            factor = rows[step, row]
            total = factor * rows[row + 1, row]
            for at in range(np.uint64(row + 1), rest.stop):
                image[at] += factor * rows[row + 1, at]
                total += rows[step, at] * rows[row + 1, at]
            image[row] += total
        along = 0.0
        for at in rest:
            along += image[at] * rows[step, at]
        for at in rest:
            image[at] -= along / 2 * rows[step, at]
        for row in range(step, size):
            factor, other = rows[step, row], image[row]
            for at in range(np.uint64(row), rest.stop):
                rows[row + 1, at] -= factor * image[at] + other * rows[step, at]
        diagonal[step] = rows[step + 1, step]
    return diagonal, beside


@partial(kernel, fastmath="contract")
def _diagonalise(diagonal: Any, beside: Any) -> Any:
    """Leave the eigenvalues in diagonal[1:], and return the rotations: (place, cosine, sine)."""
    turns, last = [], len(diagonal) - 1
    while last > 1:
        first = last
        while first > 1 and abs(beside[first]) > NEGLIGIBLE:
            first -= 1
        if first == last:
            last -= 1
            continue
        half, corner = (diagonal[last - 1] - diagonal[last]) / 2, beside[last] * beside[last]
        root = math.copysign(math.sqrt(half * half + corner), half)
        shift = diagonal[last] - corner / (half + root)  # Wilkinson's, which always converges
        lead, bulge = diagonal[first] - shift, beside[first + 1]
        for at in range(first, last):
            length = math.sqrt(lead * lead + bulge * bulge)
            cosine, sine = (lead / length, bulge / length) if length > TINY else (1.0, 0.0)
            turns.append((at, cosine, sine))
            mixed = sine * (diagonal[at + 1] - diagonal[at]) + 2 * cosine * beside[at + 1]
            diagonal[at] += sine * mixed
            diagonal[at + 1] -= sine * mixed
            beside[at] = length if at > first else 0.0
            lead = beside[at + 1] = cosine * mixed - beside[at + 1]
            if at + 1 < last:
                bulge, beside[at + 2] = sine * beside[at + 2], cosine * beside[at + 2]
    return turns


@kernel
def _undo(turns: Any, mirrors: Any, block: Any) -> None:
    """Take the block's columns back through the rotations, and then the reflections."""
    size, count = block.shape
    while turns:
        at, cosine, sine = turns.pop()
        for column in range(count):
            upper, lower = block[at, column], block[at + 1, column]
            block[at, column] = cosine * upper - sine * lower
            block[at + 1, column] = sine * upper + cosine * lower
    for step in range(size - 1, -1, -1):
        for column in range(count):
            along = 0.0
            for at in range(step, size):
                along += mirrors[step, at] * block[at, column]
            for at in range(step, size):
                block[at, column] -= along * mirrors[step, at]
