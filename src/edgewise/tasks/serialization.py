"""The keys of `model.json`, written out so that renaming a field cannot change the saved format.

docs/model-folder.md describes each key. A malformed record raises `KeyError` or `TypeError`.
"""

from collections.abc import Iterable
from typing import Any

from edgewise.data.features import CategoryColumn, Column, NumberColumn
from edgewise.data.targets import Classes, Quantity, Target
from edgewise.data.times import Clock
from edgewise.tasks.dataset import Inputs
from edgewise.tasks.graphs.inputs import FolderInputs, MoleculeInputs
from edgewise.tasks.networks import Architecture
from edgewise.tasks.nodes.inputs import NodeInputs
from edgewise.tasks.series.inputs import Links, SeriesInputs
from edgewise.training.schedule import Schedule

type Record = dict[str, Any]

INPUT_KINDS = ("nodes", "molecules", "graphs", "series")


def serialize_architecture(architecture: Architecture) -> Record:
    return {"family": architecture.family, "options": architecture.options}


def deserialize_architecture(record: Record) -> Architecture:
    return Architecture(family=record["family"], options=record["options"])


def serialize_schedule(schedule: Schedule) -> Record:
    return {
        "epochs": schedule.epochs,
        "learning_rate": schedule.learning_rate,
        "weight_decay": schedule.weight_decay,
        "patience": schedule.patience,
        "anneal": schedule.anneal,
        "most_rows": schedule.most_rows,
        "muon": schedule.muon,
    }


def serialize_target(target: Target) -> Record:
    if isinstance(target, Quantity):
        values: Record = {"mean": target.mean, "scale": target.scale, "task": "regression"}
    else:
        values = {"classes": target.classes, "counts": target.counts, "task": "classification"}
    return {"name": target.name, **values}


def deserialize_target(record: Record) -> Target:
    match record["task"]:
        case "regression":
            return Quantity(name=record["name"], mean=record["mean"], scale=record["scale"])
        case "classification":
            return Classes(name=record["name"], classes=record["classes"], counts=record["counts"])
    raise KeyError(record["task"])


def serialize_inputs(inputs: Inputs) -> Record:
    match inputs:
        case NodeInputs():
            return {
                "id": inputs.id,
                "ends": inputs.ends,
                "directed": inputs.directed,
                "columns": _serialize_columns(inputs.columns),
                "edge_columns": _serialize_columns(inputs.edge_columns),
                "degrees": inputs.degrees,
            }
        case MoleculeInputs():
            return {"smiles": inputs.smiles, "id": inputs.id, "featuriser": inputs.featuriser}
        case FolderInputs():
            return {
                "columns": _serialize_columns(inputs.columns),
                "edge_columns": _serialize_columns(inputs.edge_columns),
            }
        case SeriesInputs(clock=clock, links=links):
            return {
                "nodes": inputs.nodes,
                "columns": inputs.columns,
                "ends": inputs.ends,
                "time": inputs.time,
                "clock": clock and {"unit": clock.unit, "step": clock.step},
                "window": inputs.window,
                "horizon": inputs.horizon,
                "directed": inputs.directed,
                "edge_columns": _serialize_columns(inputs.edge_columns),
                "links": links
                and {
                    "sources": links.sources,
                    "targets": links.targets,
                    "features": links.features,
                },
            }
    raise TypeError(f"{type(inputs).__name__} has no serializer")


def deserialize_inputs(kind: str, record: Record) -> Inputs:
    match kind:
        case "nodes":
            return NodeInputs(
                id=record["id"],
                ends=record["ends"],
                directed=record["directed"],
                columns=_deserialize_columns(record["columns"]),
                edge_columns=_deserialize_columns(record["edge_columns"]),
                degrees=record["degrees"],
            )
        case "molecules":
            return MoleculeInputs(
                smiles=record["smiles"], id=record["id"], featuriser=record["featuriser"]
            )
        case "graphs":
            return FolderInputs(
                columns=_deserialize_columns(record["columns"]),
                edge_columns=_deserialize_columns(record["edge_columns"]),
            )
        case "series":
            clock, links = record["clock"], record["links"]
            return SeriesInputs(
                nodes=record["nodes"],
                columns=record["columns"],
                ends=record["ends"],
                time=record["time"],
                clock=clock and Clock(unit=clock["unit"], step=clock["step"]),
                window=record["window"],
                horizon=record["horizon"],
                directed=record["directed"],
                edge_columns=_deserialize_columns(record["edge_columns"]),
                links=links
                and Links(
                    sources=links["sources"], targets=links["targets"], features=links["features"]
                ),
            )
    raise KeyError(kind)


def _serialize_columns(columns: Iterable[Column]) -> list[Record]:
    return [
        {"name": column.name, "categories": column.categories, "type": "category"}
        if isinstance(column, CategoryColumn)
        else {
            "name": column.name,
            "centre": column.centre,
            "scale": column.scale,
            "marks_blanks": column.marks_blanks,
            "type": "number",
        }
        for column in columns
    ]


def _deserialize_columns(records: Iterable[Record]) -> list[Column]:
    return [_deserialize_column(record) for record in records]


def _deserialize_column(record: Record) -> Column:
    match record["type"]:
        case "category":
            return CategoryColumn(name=record["name"], categories=record["categories"])
        case "number":
            return NumberColumn(
                name=record["name"],
                centre=record["centre"],
                scale=record["scale"],
                marks_blanks=record["marks_blanks"],
            )
    raise KeyError(record["type"])
