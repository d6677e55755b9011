"""How far a long step has come. It goes to the log, so a library call is silent unless asked."""

import logging
import time

log = logging.getLogger(__name__)

_SECONDS_BEFORE_FIRST = 3
_SECONDS_BETWEEN = 10


class Progress:
    """Logs "Reading a.csv: 40%, 2,000,000 rows" now and then, once a step has proved slow.

    `total` is the number of `unit`s in all, if it is known.
    """

    def __init__(self, step: str, unit: str, total: int | None = None) -> None:
        self.step, self.unit, self.total = step, unit, total
        self.done = 0
        self._due = time.monotonic() + _SECONDS_BEFORE_FIRST

    def advance(self, count: int = 1, *, share: float | None = None) -> None:
        """Count `count` more units. `share` is the part done so far, where there is no total."""
        self.done += count
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _SECONDS_BETWEEN
        share = self.done / self.total if self.total else share
        percent = "" if share is None else f"{share:.0%}, "
        of = f" of {self.total:,}" if self.total else ""
        log.info(f"{self.step}: {percent}{self.done:,}{of} {self.unit}.")
