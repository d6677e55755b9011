"""Large arrays that a sampler reads in place, and hands to other processes without copying."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

ArrayLike = np.ndarray | Tensor


class Stored:
    """An array, a map of a file or a tensor. A map is pickled as its place in the file."""

    def __init__(self, values: ArrayLike, name: str) -> None:
        if not isinstance(values, np.ndarray | Tensor):
            raise TypeError(f"{name} must be an array or a tensor, got {type(values).__name__}")
        if isinstance(values, Tensor) and values.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got {values.layout}")
        if isinstance(values, np.ndarray) and values.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold numbers, got {values.dtype}")
        if isinstance(values, np.ndarray) and not values.dtype.isnative:
            raise TypeError(f"{name} must be in this machine's byte order, got {values.dtype}")
        self.values = values

    @staticmethod
    def for_each(values: ArrayLike, name: str, count: int, what: str) -> "Stored":
        """Checked to have a row for each of the `count` nodes or edges."""
        stored = Stored(values, name)
        if tuple(values.shape[:1]) != (count,):
            raise ValueError(
                f"{name} must be [{what}, ...] = [{count}, ...], got {list(values.shape)}"
            )
        return stored

    @property
    def array(self) -> np.ndarray:
        """Do not keep it: sending a tensor to a worker moves the tensor's memory."""
        return np.asarray(self.values)

    def rows(self, index: np.ndarray) -> Tensor:
        if isinstance(self.values, Tensor):
            return self.values.index_select(0, torch.from_numpy(index).to(self.values.device))
        return torch.from_numpy(_gather(self.array, index))

    def __getstate__(self) -> dict[str, Any]:
        values = root = self.values
        while isinstance(getattr(root, "base", None), np.ndarray):
            root = root.base  # type: ignore[union-attr,assignment]
        if (
            isinstance(values, np.ndarray)
            and isinstance(root, np.memmap)
            and isinstance(root.base, mmap.mmap)
            and root.mode != "c"  # its changes are not in the file
            and root.filename is not None
            and Path(root.filename).is_file()
        ):
            offset = root.offset + values.ctypes.data - root.ctypes.data
            layout = {"shape": values.shape, "dtype": values.dtype, "strides": values.strides}
            return {"file": root.filename, "offset": offset, **layout}
        return {"values": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "file" in state:
            self.values = np.ndarray(buffer=np.memmap(state.pop("file"), mode="r"), **state)
        else:
            self.values = state["values"]


def _gather(array: np.ndarray, index: np.ndarray) -> np.ndarray:
    """`array[index]`. `take` is faster, but would first copy an array that is not contiguous."""
    plain = array.flags.c_contiguous and array.flags.aligned
    return array.take(index, axis=0) if plain else array[index]
