"""Running kernels that release the GIL on as many threads as PyTorch has."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch


def share(run: Callable[[np.ndarray], Any], jobs: np.ndarray, per_call: int) -> None:
    """Call `run` on slices of `jobs`. Short calls even out the work, and let interrupts in."""
    threads = torch.get_num_threads()
    calls = min(-(-len(jobs) // per_call), 32 * threads)
    parts = [jobs] if calls == 1 else np.array_split(jobs, calls) if calls else []
    if min(calls, threads) <= 1:
        list(map(run, parts))
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run, parts))
