"""Which ids, SMILES or times were the train, val and test rows. There may be millions."""

import io
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import polars as pl

from edgewise.data.splits import PARTS, Split


class RowKeys(Mapping[str, list[str]]):
    """The keys of each part. They are read when first needed, and become a list only on request."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        """A JSON object of three lists."""

    @classmethod
    def of(
        cls, keys: pl.Series, split: Split, inherited: Callable[[str], pl.Series] | None
    ) -> "RowKeys":
        """What a fine-tuned model's parent learnt from, given by `inherited`, it has learnt too."""
        parts = {part: keys.gather(rows) for part, rows in split.parts().items()}
        if inherited is not None:
            placed = pl.concat(parts.values()).implode()
            for part in ("train", "val"):
                earlier = inherited(part)
                parts[part] = pl.concat([parts[part], earlier.filter(~earlier.is_in(placed))])
        lists = {part: found.unique(maintain_order=True).implode() for part, found in parts.items()}
        buffer = io.BytesIO()
        pl.DataFrame(lists).write_ndjson(buffer)
        return cls(buffer.getvalue())

    @cached_property
    def _lists(self) -> pl.DataFrame:
        return pl.read_json(self.content, schema=dict.fromkeys(PARTS, pl.List(pl.String)))

    def series(self, part: str) -> pl.Series:
        if part not in PARTS:
            raise KeyError(part)
        return self._lists[part][0]

    def __getitem__(self, part: str) -> list[str]:
        return self.series(part).to_list()

    def __iter__(self) -> Iterator[str]:
        return iter(PARTS)

    def __len__(self) -> int:
        return len(PARTS)
