"""Models saved by earlier releases must predict as they did. Never regenerate these folders."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import edgewise as ew
from edgewise.data.errors import InputError
from edgewise.tasks.networks import FAMILIES
from edgewise.tasks.networks.blocks import CONVOLUTIONS, TRANSFORMERS

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDERS = sorted(path.parent for path in FIXTURES.glob("format-*/*/model.json"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_saved_predictions(folder):
    model = ew.load(folder)
    if model.inputs.kind == "nodes":
        found = model.predict(FIXTURES / "nodes.csv", edges=FIXTURES / "weighted.csv")
    else:
        inputs = {"molecules": "molecules.csv", "graphs": "rings", "series": "signal.csv"}
        found = model.predict(FIXTURES / inputs[model.inputs.kind])
    expected = pl.read_csv(folder / "expected.csv", schema=found.schema)
    assert (folder / "expected.csv").read_text().startswith(",".join(found.columns))
    assert_frame_equal(found, expected, abs_tol=1e-4)


@pytest.mark.parametrize("directory", FOLDERS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_saving_a_loaded_model_writes_the_same_manifest(directory, tmp_path):
    ew.load(directory).save(tmp_path)
    expected, actual = (
        json.loads((path / "model.json").read_text()) for path in (directory, tmp_path)
    )
    assert actual | {"written_by": None} == expected | {"written_by": None}


def test_every_family_has_a_saved_model():
    assert {ew.load(folder).architecture.family for folder in FOLDERS} == set(FAMILIES)
    layers = {ew.load(folder).architecture.options.get("layer") for folder in FOLDERS}
    assert layers >= {*CONVOLUTIONS, *TRANSFORMERS}


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("architecture", {"family": "future"}, "family 'future'.*Upgrade"),
        ("inputs", {"featuriser": 99}, "featuriser 99.*Upgrade"),
        ("architecture", {"options": {"future": 1}}, "option 'future'.*Upgrade"),
        ("architecture", {"options": {"layer": "future"}}, "layer 'future'.*Upgrade"),
        ("architecture", {"options": {}}, "damaged"),
    ],
)
def test_what_cannot_be_built_is_explained(tmp_path, section, change, message):
    path = shutil.copytree(FIXTURES / "format-1/molecules", tmp_path / "m") / "model.json"
    saved = json.loads(path.read_text())
    saved[section] |= change
    path.write_text(json.dumps(saved))
    with pytest.raises(InputError, match=message):
        ew.load(path.parent)
