import errno
from pathlib import Path

import polars as pl
import pytest

from edgewise.data.errors import InputError
from edgewise.data.reading import read_table
from edgewise.data.writing import write_atomically, write_csv, write_table


def test_formulas_become_text_and_numbers_stay(caplog):
    frame = pl.DataFrame({"=id": ["=1+1", "-1", "@a", "-b", None], "y": [-1.5] * 5})
    text = []
    assert write_csv([frame[:2], frame[2:]], text.append) == 5
    assert "".join(text) == "'=id,y\n'=1+1,-1.5\n-1,-1.5\n'@a,-1.5\n'-b,-1.5\n,-1.5\n"
    assert caplog.text.count("apostrophe") == 1 and "4 cells" in caplog.text


@pytest.mark.parametrize(("name", "id"), [("t.parquet", "=a"), ("t.tsv.gz", "'=a")])
def test_the_name_chooses_the_format(tmp_path, name, id):
    write_table(pl.DataFrame({"id": [id[-2:]], "y": [1]}), tmp_path / name)
    assert read_table(tmp_path / name)["id"].item() == id


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "f", b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(InputError, match="No space"):
        write_atomically(tmp_path / "f", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("name", ["t.csv", "t.tsv.gz", "[t].parquet"])
def test_a_table_in_parts_is_written_whole_or_not_at_all(tmp_path, name, monkeypatch):
    def parts(fail):
        yield from frame.iter_slices(2)
        if fail:
            raise InputError("a bad row")

    monkeypatch.setattr("edgewise.data.writing._CELLS_AT_ONCE", 1)
    frame = pl.DataFrame({"id": [str(n) for n in range(25)], "error": [None] * 24 + ["x"]})
    assert write_table(parts(False), tmp_path / name) == 25
    with pytest.raises(InputError, match="a bad row"):
        write_table(parts(True), tmp_path / name)
    (path,) = tmp_path.iterdir()
    assert pl.DataFrame(read_table(path).columns).equals(frame)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_parquet_in_parts_is_one_message(tmp_path):
    (path := tmp_path / "t.parquet").symlink_to("/dev/full")
    with pytest.raises(InputError, match=r"t.parquet: No space left"):
        write_table([pl.DataFrame({"a": range(10_000)})] * 2, path)
