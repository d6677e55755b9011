"""Each kind of data: from files to batches, and from a network's outputs to the user's terms."""

from edgewise.tasks.graphs.train import train_graphs
from edgewise.tasks.loading import load
from edgewise.tasks.model import Model
from edgewise.tasks.nodes.train import train_nodes
from edgewise.tasks.series.train import train_series

__all__ = ["Model", "load", "train_graphs", "train_nodes", "train_series"]
