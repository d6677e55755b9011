"""Predicting properties of whole graphs: molecules, or the graphs of a TU folder."""

import logging
from collections.abc import Sequence
from typing import Any, Unpack

from edgewise.data import tu
from edgewise.data.errors import InputError, counted, listing
from edgewise.data.features import is_free_text
from edgewise.data.molecules import scaffold
from edgewise.data.numbers import holds_numbers
from edgewise.data.reading import Source
from edgewise.data.table import ID_NAMES, Table
from edgewise.tasks import splitting
from edgewise.tasks.fitting import Preset, fine_tuning, fit_table
from edgewise.tasks.graphs.inputs import (
    BATCH,
    SMILES_NAMES,
    FolderInputs,
    MoleculeInputs,
    read_molecules,
)
from edgewise.tasks.loading import load_parent
from edgewise.tasks.model import Model
from edgewise.tasks.networks import Architecture
from edgewise.tasks.networks.blocks import CONVOLUTIONS, TRANSFORMERS
from edgewise.tasks.settings import Options, Settings, as_names
from edgewise.training.processes import together
from edgewise.training.schedule import Schedule

log = logging.getLogger(__name__)

# Validation RMSE on Lipophilicity: 0.50 with four branches, and about 0.57 with a stack of GIN.
_BRANCHES_BATCH = 64
_DEFAULT = "branches"
MODELS = (_DEFAULT, *CONVOLUTIONS, *TRANSFORMERS)
_EPOCHS = 24
_LEAST_ROWS_SEEN, _MOST_EPOCHS = 5000, 50  # a small table needs more passes


def preset(name: str, inputs: MoleculeInputs | FolderInputs, rows: int) -> Preset:
    """The network that `--model` calls `name`, and its schedule for this many training rows."""
    options: dict[str, Any] = {"inputs": inputs.widths[0], "edge_inputs": inputs.widths[1]}
    if name == "branches":
        options |= {"branches": 4, "width": 64, "layers": 3, "head_width": 16, "hidden": 64}
        epochs = min(max(_EPOCHS, _LEAST_ROWS_SEEN // rows), _MOST_EPOCHS)
        schedule = Schedule(epochs, learning_rate=0.006, weight_decay=0.2, anneal=True, muon=True)
        return Preset(name, Architecture("graph_branches", options), schedule)
    options |= {
        "layer": name,
        "width": 64,
        "heads": 4,
        "layers": 3 if name in TRANSFORMERS else 4,
        "global_layers": int(name not in ("gps", "memory")),
        "hidden": 128,
        "dropout": 0.0,
    }
    schedule = Schedule(epochs=50, learning_rate=0.002, anneal=True)
    return Preset(name, Architecture("graph_stack", options), schedule)


def _default_targets(table: Table, taken: list[str | None]) -> list[str]:
    """Every other column, short of ids, names and empty ones."""
    others = table.other_columns([*taken, *map(table.find, ID_NAMES)])
    targets = [
        name
        for name in others
        if table[name].count() and (holds_numbers(table[name]) or not is_free_text(table[name]))
    ]
    if not targets:
        raise InputError(f"{table.name} has no column to predict among {listing(table.columns)}.")
    log.info(f"No --target was given, so the targets are {listing(targets)}.")
    return targets


def _usual_id(table: Table, taken: list[str]) -> str | None:
    """A filled column with a usual name for ids, unless it has another role."""
    free = table.other_columns(taken)
    found = (name for name in map(table.find, ID_NAMES) if name and name in free)
    return next((name for name in found if table[name].count()), None)


@together()
def train_graphs(
    graphs: Source,
    *,
    target: str | Sequence[str] | None = None,
    smiles: str | None = None,
    id: str | None = None,
    ignore: str | Sequence[str] = (),
    encoding: str = "utf-8",
    **options: Unpack[Options],
) -> Model:
    """Learn one or more properties of each molecule or graph.

    `graphs` is a table of SMILES (a path or a data frame), an SDF file or a TU folder. A blank
    target is a missing label, and molecules that cannot be read are listed and left out. The
    arguments are the flags of `edgewise train graphs`, with `out` for `-o`.
    """
    settings, targets, ignore = Settings(**options), as_names(target), as_names(ignore)
    settings.check_model(MODELS)
    folder = tu.read_folder(graphs, encoding) if tu.is_folder(graphs) else None
    parent = load_parent(settings, FolderInputs.kind if folder else MoleculeInputs.kind)
    if folder is None:
        table = read_molecules(graphs, smiles, targets, encoding)
        smiles = smiles or table.identify(None, SMILES_NAMES, "--smiles")
        id = id or _usual_id(table, [smiles, *targets, *ignore])
    elif smiles is None:
        table, id = folder.graphs, id or tu.ID
    else:
        raise InputError(f"{graphs} is a TU folder, which has no SMILES: leave out --smiles.")
    splitting.check_roles(table, [smiles, id, *targets, *ignore])
    reserved = [smiles, id, *ignore, *splitting.split_columns(table, settings)]
    targets = targets or _default_targets(table, reserved)

    name = parent.name if parent else settings.model or _DEFAULT
    batch = _BRANCHES_BATCH if name == "branches" else BATCH
    inputs: MoleculeInputs | FolderInputs
    if folder is None:
        assert smiles is not None
        inputs = MoleculeInputs(smiles, id)
        dataset = inputs.dataset(table, batch)
        if not dataset.usable.any():
            raise InputError(f"{table.name}, column {smiles!r} holds no SMILES. Use --smiles.")
        log.info(f"Read {counted(dataset.usable.sum(), 'molecule')} from column {smiles!r}.")
        split = splitting.split_rows(table, dataset.keys, targets, settings, parent, scaffold)
    else:
        log.info(f"Read {counted(len(table), 'graph')} of {len(folder.nodes):,} nodes in all.")
        split = splitting.split_rows(table, folder.keys, targets, settings, parent)
        inputs = parent.inputs if parent else FolderInputs.fit(folder, split.train)
        assert isinstance(inputs, FolderInputs)
        dataset = inputs.dataset(folder, batch)
    usual = preset(name, inputs, len(split.train))
    chosen = fine_tuning(parent, usual) if parent else usual
    return fit_table(inputs, dataset, targets, split, [chosen], settings, parent)
