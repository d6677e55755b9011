"""Slow work on each item of a list, such as a SMILES, shared among processes.

joblib starts its workers as new interpreters that do not run the caller's script, so a script
needs no `__main__` guard, and nothing is forked while PyTorch's or Numba's threads are running.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import joblib

_SLICE = 250  # items in a task: a quarter of a second of molecules
_FEWEST_TO_SHARE = 2000  # workers take as long to start as several hundred molecules do to read
_IDLE_SECONDS = 30


def by_slices[Item, Result](
    work: Callable[[Sequence[Item]], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """`work` of each consecutive slice of `items`, in order. No items make one empty slice."""
    slices = [items[start : start + _SLICE] for start in range(0, len(items) or 1, _SLICE)]
    workers = min(_cores(), len(slices) // 2)
    if len(items) < _FEWEST_TO_SHARE or workers < 2:
        return map(work, slices)
    pool = joblib.Parallel(
        workers,
        backend="loky",
        return_as="generator",
        batch_size=1,
        idle_worker_timeout=_IDLE_SECONDS,
        initializer=_follow,
        initargs=(os.getpid(),),
    )
    return pool(joblib.delayed(work)(part) for part in slices)


def local_processes() -> int:
    """How many torchrun has started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _cores() -> int:
    """This process's share of the cores, or one where it may not start workers."""
    if multiprocessing.current_process().daemon:
        return 1
    return joblib.cpu_count() // local_processes()


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end when it does, even if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":  # elsewhere, a process keeps the id of its dead parent
        threading.Thread(target=watch, daemon=True).start()
