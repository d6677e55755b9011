"""Opening a model folder of any kind."""

import os
from inspect import signature
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from edgewise.data.errors import InputError
from edgewise.data.molecules import FEATURISER
from edgewise.tasks import serialization
from edgewise.tasks.model import ROWS, WEIGHTS, Model
from edgewise.tasks.networks import FAMILIES
from edgewise.tasks.networks.blocks import CONVOLUTIONS, TRANSFORMERS
from edgewise.tasks.row_keys import RowKeys
from edgewise.tasks.series.forecasts import SeriesModel
from edgewise.tasks.settings import Settings
from edgewise.tasks.table_model import TableModel
from edgewise.training.devices import choose_device
from edgewise.training.folder import MANIFEST, damaged, read_folder, too_new


def load(folder: str | os.PathLike[str], *, device: str | torch.device | None = None) -> Model:
    """The model saved in `folder`, on `device`: by default a CUDA GPU if there is one."""
    folder, device = Path(folder), choose_device(device)
    return assemble(folder, *read_folder(folder), device)


def assemble(
    folder: Path, saved: dict[str, Any], files: dict[str, bytes], device: torch.device
) -> Model:
    """The model whose manifest and files were read from `folder`."""
    try:
        architecture = serialization.deserialize_architecture(saved["architecture"])
        for what, name, known in (
            ("the kind of data", saved["kind"], serialization.INPUT_KINDS),
            ("the network family", architecture.family, FAMILIES),
            ("the layer", architecture.options.get("layer"), [None, *CONVOLUTIONS, *TRANSFORMERS]),
            ("featuriser", saved["inputs"].get("featuriser", FEATURISER), [FEATURISER]),
        ):
            if name not in known:
                raise too_new(folder, f"{what} {name!r}")
        if new := set(architecture.options) - set(
            signature(FAMILIES[architecture.family]).parameters
        ):
            raise too_new(folder, f"the network option {min(new)!r}")
        with torch.random.fork_rng(devices=[]):  # building draws initial weights
            networks = nn.ModuleList(architecture.build() for _ in range(saved["members"]))
        networks.load_state_dict(safetensors.torch.load(files[WEIGHTS]))
        return (SeriesModel if saved["kind"] == "series" else TableModel)(
            inputs=serialization.deserialize_inputs(saved["kind"], saved["inputs"]),
            targets=[serialization.deserialize_target(target) for target in saved["targets"]],
            architecture=architecture,
            networks=networks.to(device).eval(),
            split_column=saved["split_column"],
            rows=RowKeys(files[ROWS]),
            training=saved["training"],
        )
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise damaged(folder, f"{MANIFEST} does not describe it ({error!r})") from error


def load_parent(settings: Settings, kind: str) -> Any:
    """The model that `--fine-tune` names, if any, checked to be one of this kind of data."""
    if settings.fine_tune is None:
        return None
    parent = load(settings.fine_tune, device="cpu")
    if parent.inputs.kind != kind:
        raise InputError(
            f"--fine-tune {settings.fine_tune} is a model of {parent.inputs.kind}, not of {kind}."
        )
    return parent
