"""Flags of the train commands that come from a file."""

from pathlib import Path

from cyclopts import CycloptsError
from cyclopts.config import Json, Toml

from edgewise.cli.training import train
from edgewise.data.errors import InputError


def configure(arguments: list[str]) -> None:
    """Take the defaults of the train commands from the file that `--config` names, if any."""
    pairs = zip(arguments, [*arguments[1:], None], strict=False)
    named = [
        following if word == "--config" else word.partition("=")[2]
        for word, following in pairs
        if word.partition("=")[0] == "--config"
    ]
    train.config = ()
    if arguments[:1] == ["train"] and named and named[0]:
        path = Path(named[0])
        if not path.is_file():
            raise InputError(f"--config {path}: there is no such file.")
        reader = Json if path.suffix.lower() == ".json" else Toml
        config = reader(path, use_commands_as_keys=False)
        try:
            flags = config.config
        except CycloptsError as error:
            raise InputError(f"--config {path}: {error}") from error
        # The parser would pass over a key that is the name of a command.
        for key in flags if isinstance(flags, dict) else ():
            if isinstance(flags[key], dict) or key in train or key == "train":
                raise InputError(
                    f"--config {path}: {key!r} is not a flag. Put the flags at the top level of "
                    "the file, under no heading."
                )
        train.config = config
