"""Arrays that are prepared once, kept on disk, and mapped into every process that needs them.

An entry is a folder of raw arrays and a manifest, named by a hash of all that it depends on. It is
written under another name while a lock is held, and then renamed. Its checksums are verified
whenever it is opened, since kernels trust the indices in it.
"""

import errno
import hashlib
import json
import logging
import mmap
import os
import re
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl
from filelock import FileLock, Timeout

from edgewise.data.errors import InputError

log = logging.getLogger(__name__)

type Pieces = Iterator[tuple[str, np.ndarray]]
"""Named arrays. Those of one name are joined along their first axis."""

_GIGABYTES = 20.0
_DAYS_UNUSED = 30
_SPARE_BYTES = 1 << 29  # left free on the disk, so that the model can still be saved
_SLICE = 1 << 26
_MANIFEST = "manifest.json"
_OURS = re.compile(r"[0-9a-f]{32}\.(arrays|partial)")

_in_use: deque[Path] = deque(maxlen=9)  # as many as training with a split by time needs


@dataclass(frozen=True)
class Prepared:
    arrays: dict[str, np.ndarray]
    digest: str
    """A hash of the arrays, the same whether they are kept on disk or not."""


def prepare(key: Any, build: Callable[[], Pieces]) -> Prepared:
    """What `build` yields, from the cache if it is there. `build` may be called twice.

    `key` is all that the result depends on, in a form that JSON can hold. With None, or if the
    cache cannot be written, the arrays stay in memory.
    """
    if key is None or not (limit := _limit()):
        return _in_memory(build())
    entry = folder() / f"{digest([_code(), key])[:32]}.arrays"
    _in_use.append(entry)
    if found := _open(entry, verify=True):
        return found
    try:
        with _locked(entry.parent):
            if found := _open(entry, verify=True):
                return found
            _trim(entry.parent, limit)
            _write(entry, build())
            _trim(entry.parent, limit)
            if found := _open(entry, verify=False):
                return found
            reason = "what was written cannot be read back"
    except OSError as error:
        reason = error.strerror or str(error)
    log.warning(
        f"Cannot keep prepared data in {entry.parent} ({reason}), so it stays in memory. "
        "EDGEWISE_CACHE names another folder."
    )
    return _in_memory(build())


def folder() -> Path:
    if chosen := os.environ.get("EDGEWISE_CACHE"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(base, "edgewise", "prepared")


def release(array: np.ndarray) -> None:
    """Stop counting the pages of a mapped array as this process's memory, until they are read."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


def digest(value: Any) -> str:
    """A hash of what JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def array_digest(array: np.ndarray) -> str:
    hashed, data = hashlib.sha256(), _as_bytes(array)
    for start in range(0, len(data), _SLICE):
        hashed.update(data[start : start + _SLICE].data)
        release(array)
    return hashed.hexdigest()


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _limit() -> float:
    given = os.environ.get("EDGEWISE_CACHE_GB") or _GIGABYTES
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise InputError(f"EDGEWISE_CACHE_GB must be a number of gigabytes, not {given!r}.")


@cache
def _code() -> list[str]:
    """What prepares the arrays: this package, which may be edited in place, and its libraries."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return [hashlib.sha256(sources).hexdigest(), version("edgewise"), pl.__version__]


def _describe(array: np.ndarray, length: int, sha256: str) -> dict[str, Any]:
    return {"type": array.dtype.str, "shape": [length, *array.shape[1:]], "sha256": sha256}


def _in_memory(pieces: Pieces) -> Prepared:
    found: dict[str, list[np.ndarray]] = {}
    for name, piece in pieces:
        found.setdefault(name, []).append(piece)
    arrays = {name: np.concatenate(found.pop(name)) for name in list(found)}
    manifest = {name: _describe(a, len(a), array_digest(a)) for name, a in arrays.items()}
    return Prepared(arrays, digest(manifest))


@contextmanager
def _locked(place: Path) -> Iterator[None]:
    place.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds copies of the user's data
    lock = FileLock(place / "edgewise.lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.info(f"Waiting for another process, which is preparing data in {place}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _write(entry: Path, pieces: Pieces) -> None:
    partial = entry.with_name(f"{secrets.token_hex(16)}.partial")
    partial.mkdir(mode=0o700)
    manifest: dict[str, Any] = {}
    hashes: dict[str, Any] = {}
    try:
        for name, piece in pieces:
            data = _as_bytes(piece)
            if shutil.disk_usage(partial).free < len(data) + _SPARE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with (partial / name).open("ab") as file:
                file.write(data.data)
            hashes.setdefault(name, hashlib.sha256()).update(data.data)
            length = len(piece) + (manifest[name]["shape"][0] if name in manifest else 0)
            manifest[name] = _describe(piece, length, hashes[name].hexdigest())
        described = {"arrays": manifest, "sha256": digest(manifest)}
        (partial / _MANIFEST).write_text(json.dumps(described), "utf-8")
        shutil.rmtree(entry, ignore_errors=True)  # a damaged one
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _open(entry: Path, *, verify: bool) -> Prepared | None:
    """None if the entry is missing or damaged."""
    try:
        described = json.loads((entry / _MANIFEST).read_bytes())
        if digest(described["arrays"]) != described["sha256"]:
            return None
        arrays = {}
        for name, about in described["arrays"].items():
            with (entry / name).open("rb") as file:
                arrays[name] = _mapped(file, about["shape"], np.dtype(about["type"]))
            if verify and array_digest(arrays[name]) != about["sha256"]:
                return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with suppress(OSError):  # a cache that cannot be written can still be read
        os.utime(entry)
    return Prepared(arrays, described["sha256"])


def _mapped(file: IO[bytes], shape: list[int], dtype: np.dtype) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _trim(place: Path, limit: float) -> None:
    """Remove what killed processes left, and then entries from the least recently used on.

    A process that has mapped a removed entry keeps it until it ends.
    """
    ours = [path for path in place.iterdir() if _OURS.fullmatch(path.name) and path.is_dir()]
    sizes = {path: sum(file.stat().st_size for file in path.iterdir()) for path in ours}
    for path in sorted(ours, key=lambda path: (path.suffix != ".partial", path.stat().st_mtime)):
        old = time.time() - path.stat().st_mtime > _DAYS_UNUSED * 86_400
        if path not in _in_use and (
            path.suffix == ".partial" or old or sum(sizes.values()) > limit
        ):
            shutil.rmtree(path, ignore_errors=True)
            del sizes[path]
