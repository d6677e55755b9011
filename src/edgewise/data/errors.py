"""The error for a mistake in a user's files or options, and the wording that messages share."""

from collections.abc import Iterable, Sized
from itertools import islice
from typing import Any

_LISTED = 12


class InputError(ValueError):
    """A file or option that the user must change. The message says where, why and how."""


def listing(names: Iterable[str]) -> str:
    """The first few names in quotes, and a count of the rest."""
    every: Any = names if isinstance(names, Sized) else list(names)
    shown = ", ".join(map(repr, islice(every, _LISTED)))
    return shown if len(every) <= _LISTED else f"{shown} and {len(every) - _LISTED:,} more"


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 row", "2,708 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
