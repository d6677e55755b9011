import json

import pytest

from edgewise.data.errors import InputError
from edgewise.training import folder
from edgewise.training.folder import read_folder, write_folder


def save(path, content=b"first", overwrite=False):
    write_folder(path, {"kind": "test"}, {"weights.safetensors": content}, overwrite=overwrite)


def weights(path):
    return read_folder(path)[1]["weights.safetensors"]


def test_overwriting_is_asked_for_and_spares_other_files(tmp_path):
    (tmp_path / "weights.safetensors").write_text("mine")
    save(tmp_path)
    with pytest.raises(InputError, match="--overwrite"):
        save(tmp_path, b"second")
    assert weights(tmp_path) == b"first"
    save(tmp_path, b"second", overwrite=True)
    assert weights(tmp_path) == b"second"
    assert (tmp_path / "weights.safetensors").read_text() == "mine"
    assert len(list(tmp_path.iterdir())) == 3


def test_another_programs_manifest_is_never_replaced(tmp_path):
    (tmp_path / "model.json").write_text('{"mine": 1}')
    with pytest.raises(InputError, match="not written by edgewise"):
        save(tmp_path, overwrite=True)


def test_an_interrupted_save_leaves_the_old_model(tmp_path, monkeypatch):
    save(tmp_path)
    write = folder.write_atomically

    def interrupted(path, content):
        if path.name == "model.json":
            raise KeyboardInterrupt
        write(path, content)

    monkeypatch.setattr(folder, "write_atomically", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, b"second", overwrite=True)
    assert weights(tmp_path) == b"first"


@pytest.mark.parametrize("pattern", ["model.json", "weights-*"])
def test_a_truncated_folder_is_reported_and_can_be_replaced(tmp_path, pattern):
    save(tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match=f"{path.name} is truncated"):
        read_folder(tmp_path)
    save(tmp_path, overwrite=True)
    assert weights(tmp_path) == b"first"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2.*Upgrade"),
        ({"files": {"weights.safetensors": {"name": "notes.txt"}}}, "no part of a model"),
    ],
)
def test_altered_manifests(tmp_path, change, message):
    save(tmp_path)
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        read_folder(tmp_path)
