"""The machine's free memory, and refusing to prepare a large file that it cannot hold."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from edgewise.data.errors import InputError

# The most that preparing holds at once for each edge of the file, counted from its arrays.
DIRECTED_EDGE, UNDIRECTED_EDGE, EDGE_WITH_INPUTS = 20, 36, 72
CELL = 56  # of the column that is being encoded

# For each version of control groups: the folder, the limit, the use, and the prefix of its figures.
_VERSION_2 = "", "memory.max", "memory.current", ""
_VERSION_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"


def check_room(needed: int, what: str) -> None:
    """One process prepares while the others wait, so it has the whole machine."""
    if needed > (free := free_on_machine()):
        raise InputError(
            f"Preparing {what} needs at least {size_text(needed)} of memory, but "
            f"{size_text(free)} is free. Use a larger machine, or leave out rows or columns."
        )


def free_on_machine() -> int:
    return min([psutil.virtual_memory().available, *left_in_control_groups()])


def left_in_control_groups(root: Path = Path("/")) -> Iterator[int]:
    """What each limit on this process's container or job leaves. Cached files count as free."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, use, prefix = _VERSION_1 if controllers else _VERSION_2
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            with suppress(OSError, ValueError):  # not visible from here, or "max"
                left = int((folder / limit).read_text()) - int((folder / use).read_text())
                figures = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                files = (figures.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield max(0, left + sum(map(int, files)))


def size_text(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{-(-size // 2**20):,.0f} MiB"
