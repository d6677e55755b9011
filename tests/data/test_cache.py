import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from edgewise.data import cache
from edgewise.data.errors import InputError


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("EDGEWISE_CACHE_GB", raising=False)
    return tmp_path / "cache"


def build():
    yield "a", np.arange(600).reshape(-1, 3)
    yield "none", np.empty((5, 0), np.float32)
    yield "a", np.arange(600, 900).reshape(-1, 3)


def assert_right(prepared):
    np.testing.assert_array_equal(prepared.arrays["a"], np.arange(900).reshape(-1, 3))
    assert prepared.arrays["none"].shape == (5, 0)
    assert prepared.digest == cache.prepare(None, build).digest


def test_built_once_and_mapped(place):
    assert_right(cache.prepare(None, build))
    assert not place.exists()
    first, again = cache.prepare("key", build), cache.prepare("key", None)
    assert_right(first)
    assert_right(again)
    assert not again.arrays["a"].flags.writeable


@pytest.mark.parametrize("name", ["a", "manifest.json"])
@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-9], lambda b: b"", lambda b: b[:50] + bytes([b[50] ^ 1]) + b[51:], None],
)
def test_a_damaged_entry_is_rebuilt(place, name, damage):
    cache.prepare("key", build)
    (path,) = place.glob(f"*/{name}")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert_right(cache.prepare("key", build))
    assert_right(cache.prepare("key", None))


def test_of_several_at_once_one_builds():
    builds, start = [], threading.Barrier(3)

    def slow():
        builds.append(1)
        for piece in build():
            time.sleep(0.03)
            yield piece

    def run(_):
        start.wait()
        return cache.prepare("key", slow)

    with ThreadPoolExecutor(3) as pool:
        for prepared in pool.map(run, range(3)):
            assert_right(prepared)
    assert len(builds) == 1


def test_a_failed_build_leaves_nothing(place):
    def failing():
        yield from build()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.prepare("key", failing)
    assert not list(place.glob("*/"))


@pytest.mark.parametrize("trouble", ["full", "no folder"])
def test_without_room_the_arrays_stay_in_memory(place, monkeypatch, caplog, trouble):
    if trouble == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        place.touch()
    assert_right(cache.prepare("key", build))
    assert "stays in memory" in caplog.text and not list(place.parent.glob("*/*/"))


def test_old_entries_make_room_and_other_files_stay(place, monkeypatch):
    def prepare(key):
        cache._in_use.clear()  # as in another process
        before = set(place.glob("*.arrays"))
        cache.prepare(key, build)
        return (set(place.glob("*.arrays")) - before or {None}).pop()

    def age(path, days):
        os.utime(path, (time.time() - days * 86_400,) * 2)

    monkeypatch.setenv("EDGEWISE_CACHE_GB", "0.000016")  # two entries
    first, second = prepare(1), prepare(2)
    (theirs := place / "notes.arrays").mkdir()
    (place / f"{'0' * 32}.partial").mkdir()
    for path, days in ((first, 2), (second, 1), (theirs, 99)):
        age(path, days)
    prepare(1)
    third = prepare(3)
    assert set(place.glob("*/")) == {first, third, theirs}
    monkeypatch.setenv("EDGEWISE_CACHE_GB", "1")
    age(first, 31)
    fourth = prepare(4)
    assert set(place.glob("*/")) == {third, fourth, theirs}


def test_the_limit(place, monkeypatch):
    monkeypatch.setenv("EDGEWISE_CACHE_GB", "0")
    assert_right(cache.prepare("key", build))
    assert not place.exists()
    monkeypatch.setenv("EDGEWISE_CACHE_GB", "5G")
    with pytest.raises(InputError, match="EDGEWISE_CACHE_GB"):
        cache.prepare("key", build)
