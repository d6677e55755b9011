"""The commands that train a model."""

import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter

from edgewise.cli.flags import Columns, Device, Encoding
from edgewise.report.terminal import progress, say, score_lines

if TYPE_CHECKING:
    from edgewise.tasks import Model

train = App(name="train", help="Train a model and save it in a folder.")


@Parameter(name="*")
@dataclass(kw_only=True)
class Training:
    out: Annotated[Path, Parameter(alias="-o")]
    """The folder to save the model in."""
    overwrite: bool = False
    """Replace a model that is already there. Other files in the folder stay."""
    resume: bool = False
    """Finish the interrupted run in that folder. It ends as an unbroken one would."""
    config: Path | None = None
    """A TOML or JSON file of these flags, such as epochs = 50. The command line wins."""
    model: str | None = None
    """Nodes and graphs: transformer, gps, memory, gat, gatv2, gcn, sage, gin or mpnn; nodes also
    smoother, and graphs also branches. Series: memory or transformer."""
    fine_tune: Path | None = None
    """A model folder whose weights to start from."""
    ensemble: int = 1
    """Train this many networks, and predict their mean and spread."""
    task: Literal["classification", "regression"] | None = None
    """Default: inferred from each target's values."""
    split: Literal["random", "column", "scaffold", "time"] | None = None
    """Default: by the column called split if there is one, else at random; a series by time."""
    split_column: str | None = None
    """The column that marks rows as train, val or test; blank for none."""
    time: str | None = None
    """The column of times. The latest rows validate and test."""
    epochs: int | None = None
    """The most passes over the training rows, or in sampled training over a part of them."""
    seed: int = 0
    """Seeds the split, the initial weights and dropout."""
    device: Device = None
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type of the products in training. The weights stay float32."""
    encoding: Encoding = "utf-8"

    def run(self, function: Callable[..., "Model"], source: Path, **own: Any) -> "Model":
        """Call one of the `train_*` functions, showing its progress."""
        shared = {name: value for name, value in asdict(self).items() if name != "config"}
        with progress() as on_epoch:
            return function(source, on_epoch=on_epoch, **own, **shared)


@train.command
def nodes(
    nodes: Path,
    /,
    *,
    edges: Path | None = None,
    target: Annotated[list[str], Parameter(consume_multiple=True, json_list=False)],
    id: str | None = None,
    edge_columns: tuple[str, str] | None = None,
    directed: bool = False,
    ignore: Columns = None,
    categorical: Columns = None,
    batches: Literal["auto", "full", "sampled"] = "auto",
    fan_out: Annotated[
        list[int | Literal["all"]] | None, Parameter(consume_multiple=True, json_list=False)
    ] = None,
    training: Training,
) -> None:
    """Predict a column of a table of nodes, from the other columns and the edges.

    Parameters
    ----------
    nodes
        A table with one row for each node, or a GraphML, GML or GEXF file.
    edges
        A list of edges or an adjacency matrix. Not needed with a graph file.
    target
        The columns to predict. A blank cell is an unlabelled node.
    id
        The column that names the nodes. Default: the one called id, node_id, node or name.
    edge_columns
        The two columns that hold each edge's ends. Default: source and target, else the first two.
    directed
        Let information flow from source to target only.
    ignore
        Columns of either table that the model must not see.
    categorical
        Columns to read as categories even if they look like numbers.
    batches
        Train on the full graph in each step, or on sampled neighbourhoods. Default: by its size.
    fan_out
        Sample this many edges into a node, or all, in each hop. Default: 32 in two or three hops.
    """
    from edgewise.tasks import train_nodes

    links = {"edges": edges, "edge_columns": edge_columns, "directed": directed}
    columns = {"target": target, "id": id, "ignore": ignore, "categorical": categorical}
    model = training.run(train_nodes, nodes, **links, **columns, batches=batches, fan_out=fan_out)
    _print_trained(model, training.out, nodes, edges, training.encoding)


@train.command
def graphs(
    graphs: Path,
    /,
    *,
    target: Columns = None,
    smiles: str | None = None,
    id: str | None = None,
    ignore: Columns = None,
    training: Training,
) -> None:
    """Predict properties of molecules or of other whole graphs.

    Parameters
    ----------
    graphs
        A table of SMILES, an SDF file, or a folder in the TU format.
    target
        The columns to predict. A blank cell is a missing label. Default: all but ids and names.
    smiles
        The column of SMILES. Default: the one called smiles.
    id
        A column to copy into the predictions. Default: the one called id or name, if any.
    ignore
        Columns that are not targets, when --target is not given.
    """
    from edgewise.tasks import train_graphs

    model = training.run(train_graphs, graphs, target=target, smiles=smiles, id=id, ignore=ignore)
    _print_trained(model, training.out, graphs, encoding=training.encoding)


@train.command
def series(
    signal: Path,
    /,
    *,
    edges: Path | None = None,
    window: int | None = None,
    horizon: int | None = None,
    edge_columns: tuple[str, str] | None = None,
    directed: bool = False,
    ignore: Columns = None,
    training: Training,
) -> None:
    """Forecast readings that have one column for each node and one row for each step.

    Parameters
    ----------
    signal
        A table of readings. A blank cell is a gap.
    edges
        A list of edges between the columns, or an adjacency matrix. Default: no graph.
    window
        The past steps that a forecast reads. Default: 12.
    horizon
        The steps that it forecasts. Default: 3.
    edge_columns
        The two columns that hold each edge's ends. Default: source and target, else the first two.
    directed
        Let information flow from source to target only.
    ignore
        Columns of either table that the model must not see.
    """
    from edgewise.tasks import train_series

    links = {"edges": edges, "edge_columns": edge_columns, "directed": directed}
    sizes = {"window": window, "horizon": horizon}
    model = training.run(train_series, signal, ignore=ignore, **links, **sizes)
    _print_trained(model, training.out, signal, encoding=training.encoding)


def demo(
    *,
    out: Annotated[Path, Parameter(alias="-o")] = Path("edgewise-demo"),
    epochs: int | None = None,
    overwrite: bool = False,
) -> None:
    """Train a network on 1,017 measured molecules, in about a minute.

    Parameters
    ----------
    out
        The folder for the model, its predictions and a plot. An earlier demo there is replaced.
    epochs
        Passes over the training molecules.
    overwrite
        Replace any other model in that folder too, though never your own files.
    """
    say("Learning the measured activity of 1,017 molecules from ChEMBL that come with RDKit.")
    from edgewise.data.writing import write_atomically
    from edgewise.report.plots import predicted_against_true
    from edgewise.tasks.demo import MOLECULES, PLOT, PREDICTIONS, run_demo

    with progress() as on_epoch:
        result = run_demo(out, epochs=epochs, overwrite=overwrite, on_epoch=on_epoch)
    test = result.model.training["scores"]["test"]
    image = predicted_against_true(
        result.test,
        f"{test['rows']} test molecules\nRMSE {test['rmse']:.2f}, "
        f"against {test['baseline']['rmse']:.2f} for the mean",
    )
    write_atomically(out / PLOT, image)
    _print_trained(result.model, out, out / MOLECULES)
    say(f"The demo's predictions are in {out / PREDICTIONS}, and plotted in {out / PLOT}.")


def _print_trained(
    model: "Model", folder: Path, table: Path, edges: Path | None = None, encoding: str = "utf-8"
) -> None:
    from edgewise.report.pages import REPORT

    for part, scores in model.training["scores"].items():
        print("\n".join(score_lines(scores, f"{part:<5}")), flush=True)
    if (folder / REPORT).exists():
        say(f"The learning curves are in {folder / REPORT}.")
    flags = ["--edges", str(edges)] if edges else []
    flags += ["--encoding", encoding] if encoding != "utf-8" else []
    command = ["edgewise", "predict", folder, table, *flags, "-o", "predictions.csv"]
    say(f"Saved the model in {folder}. To use it:\n  {shlex.join(map(str, command))}")
