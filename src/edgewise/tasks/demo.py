"""The demo: `train_graphs` on measured molecules that come with RDKit."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl
from rdkit import RDConfig

from edgewise.data.errors import InputError
from edgewise.data.writing import write_table
from edgewise.report.plots import Comparison
from edgewise.tasks.graphs.train import train_graphs
from edgewise.tasks.model import Model
from edgewise.training.folder import check_destination, read_manifest
from edgewise.training.loop import Epoch

TARGET = "activity"
MOLECULES, PREDICTIONS, PLOT = "molecules.csv", "predictions.csv", "predictions.png"


@dataclass(frozen=True)
class Demo:
    model: Model
    test: Comparison


def read_molecules() -> pl.DataFrame:
    """Name, SMILES and activity of the 1,017 compounds of ChEMBL assay CHEMBL2321810."""
    folder = Path(RDConfig.RDContribDir, "FreeWilson", "data")
    try:
        structures = (folder / "CHEMBL2321810.smi").read_bytes()
        activities = (folder / "CHEMBL2321810_act.csv").read_bytes()
    except FileNotFoundError as error:
        raise InputError(
            f"This build of RDKit lacks the demo's molecules ({error.filename}). "
            "The one from `pip install rdkit` has them."
        ) from error
    smiles = pl.read_csv(
        structures, separator=" ", has_header=False, new_columns=["smiles", "name"]
    )
    measured = pl.read_csv(activities).select(name="Name", **{TARGET: "Act"})
    return smiles.join(measured, on="name", maintain_order="left").select("name", "smiles", TARGET)


def run_demo(
    folder: str | os.PathLike[str],
    *,
    epochs: int | None = None,
    overwrite: bool = False,
    on_epoch: Callable[[Epoch], None] | None = None,
) -> Demo:
    """Leave a model, its molecules and its predictions in `folder`, replacing an earlier demo's."""
    folder = Path(folder)
    holds_demo = _holds_demo(folder)
    overwrite = overwrite or holds_demo
    check_destination(folder, overwrite=overwrite)
    for name in (MOLECULES, PREDICTIONS, PLOT):
        if (folder / name).exists() and not holds_demo:
            raise InputError(f"{folder / name} is not from a demo. Choose another folder.")

    molecules = read_molecules()
    model = train_graphs(molecules, target=TARGET, id="name", epochs=epochs, on_epoch=on_epoch)
    model = replace(model, training={**model.training, "demo": True})
    model.save(folder, overwrite=overwrite)

    part_of = {key: part for part, keys in model.rows.items() for key in keys}
    parts = pl.Series(
        "split", [part_of[key] for key in model.inputs.current_keys(molecules["smiles"].to_list())]
    )
    predictions = model.predict(molecules).with_columns(parts, measured=molecules[TARGET])
    write_table(molecules.with_columns(parts), folder / MOLECULES)
    write_table(predictions, folder / PREDICTIONS)
    test = predictions.filter(split="test").select(TARGET, "measured").to_numpy().T
    return Demo(model, Comparison(model.targets[0], *test))


def _holds_demo(folder: Path) -> bool:
    try:
        return "demo" in read_manifest(folder).get("training", {})
    except InputError:
        return False  # no model, or one that check_destination has a message for
