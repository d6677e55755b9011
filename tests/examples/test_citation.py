import gzip

import pytest

from examples import citation


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("kind", citation.MODELS.values())
def test_learns_labels_that_only_neighbours_reveal(kind, tmp_path, monkeypatch):
    """Papers 0 to 19 have no words, and each cites one of 20 to 39, whose word is its label."""
    rows = [f"{n},{n % 2},{['train', 'val', 'test'][n % 3]},0,0" for n in range(20)]
    rows += [f"{n},,,{n % 2},{1 - n % 2}" for n in range(20, 40)]
    table = "\n".join(["id,label,split,f0,f1", *rows])
    (tmp_path / "nodes.csv.gz").write_bytes(gzip.compress(table.encode()))
    edges = [f"{n},{n + 20}" for n in range(20)]
    (tmp_path / "edges.csv").write_text("\n".join(["source,target", *edges]))
    monkeypatch.setattr(kind, "epochs", 100)
    assert citation.accuracy_on_test(kind, citation.read(tmp_path), seed=0) == 100
