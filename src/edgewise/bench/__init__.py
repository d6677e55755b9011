"""Where dense attention, gather-and-scatter and our kernels each win, on this machine."""

from edgewise.bench.measuring import survey
from edgewise.bench.picture import draw
from edgewise.bench.results import Case, Survey

__all__ = ["Case", "Survey", "draw", "survey"]
