"""A command that torchrun may have started several times over."""

import io
import os
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout

from cyclopts import App, CycloptsError

from edgewise.cli.config import configure
from edgewise.data.errors import InputError
from edgewise.report.terminal import say


def run(app: App, arguments: list[str]) -> None:
    """Run the command. Of several processes, the first prints, and one on each machine errors."""
    training = arguments[:1] == ["train"]
    if training and "WORLD_SIZE" in os.environ:
        _train_together(app, arguments)
    elif not training and "TORCHELASTIC_RUN_ID" in os.environ:
        _run_once(app, arguments)
    else:
        configure(arguments)
        app(arguments)


def _run_once(app: App, arguments: list[str]) -> None:
    """Only training is shared. Copies of another command would print each of its rows again."""
    from edgewise.training.launch import is_one_of_several
    from edgewise.training.processes import apart

    if is_one_of_several() and (rank := int(os.environ["RANK"])):
        say(
            f"Process {rank} leaves this command to process 0. "
            "To run it in every process, set EDGEWISE_DISTRIBUTED=0."
        )
        return
    with apart():
        app(arguments)


def _train_together(app: App, arguments: list[str]) -> None:
    from edgewise.training.processes import together

    team = None
    try:
        # They meet before reading their flags, so that a typing mistake on one machine stops all.
        with together() as team, ExitStack() as silence:
            if not team.first:
                silence.enter_context(redirect_stdout(io.StringIO()))
                silence.enter_context(redirect_stderr(io.StringIO()))
            configure(arguments)
            try:
                app(arguments, print_error=False, exit_on_error=False)
            except CycloptsError as error:
                raise InputError(str(error)) from error
    except (InputError, OSError):
        if team and team.failure_known and os.environ.get("LOCAL_RANK", "0") != "0":
            sys.exit(1)
        raise
