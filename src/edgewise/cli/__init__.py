"""The command line: it parses flags, calls `edgewise.tasks` or `edgewise.bench`, and prints.

Each command imports what it needs when it runs, so that help does not wait for PyTorch.
"""

import io
import sys
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App, Parameter

from edgewise.cli import bench, processes, training, using
from edgewise.data.errors import InputError
from edgewise.report.terminal import messages, say

app = App(
    name="edgewise",
    help="Train attention networks on your own graphs, molecules and sensor readings. "
    "To start: edgewise demo",
    version=lambda: version("edgewise"),
    default_parameter=Parameter(negative=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(training.train)
for command in (training.demo, using.predict, using.evaluate, using.explain, bench.bench):
    app.command(command)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # users' text may not fit the locale's encoding
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with messages():
            processes.run(app, arguments)
    except KeyboardInterrupt:
        resumable = arguments[:1] == ["train"]
        say("Interrupted." + resumable * " To carry on, repeat the command with --resume.")
        sys.exit(130)
    except BrokenPipeError:
        sys.stdout = io.StringIO()  # the reader, such as `head`, has all it wants
        sys.exit(141)
    except (InputError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
