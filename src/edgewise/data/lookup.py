"""Finding text among millions of ids, many times over.

A join in polars would build its hash table anew for each part of a file.
"""

import numpy as np
import polars as pl

_SLOTS_PER_ID = 4


class Lookup:
    """The positions of `ids`, which all differ.

    Each level hashes the ids that are left into slots, and those that lose their slot to another
    go on to the next level. A hit is confirmed by comparing the text.
    """

    def __init__(self, ids: pl.Series) -> None:
        self._ids = ids.rechunk()
        self._levels: list[np.ndarray] = []
        left = np.arange(len(ids), dtype=np.int32)
        while len(left):
            level = np.zeros(1 << (_SLOTS_PER_ID * len(left)).bit_length(), np.int32)
            slots = _slots(self._ids.gather(left), len(self._levels), len(level))
            level[slots] = left
            left = left[level[slots] != left]
            self._levels.append(level)

    def __call__(self, cells: pl.Series) -> np.ndarray:
        """int32, with −1 for a cell that is not an id."""
        found, left = np.full(len(cells), -1, np.int32), np.arange(len(cells))
        for seed, level in enumerate(self._levels):
            if not len(left):
                break
            guesses = level[_slots(cells, seed, len(level))]
            wrong = self._ids.gather(guesses).ne_missing(cells)
            missed = wrong.to_numpy()
            found[left] = np.where(missed, -1, guesses)
            left, cells = left[missed], cells.filter(wrong)
        return found


def _slots(cells: pl.Series, seed: int, size: int) -> np.ndarray:
    mixed = cells.hash(seed).to_numpy() * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(65 - size.bit_length())).view(np.int64)
