import os
import subprocess
import sys

import numpy as np

from edgewise.data import molecules, parallel
from edgewise.data.featurising import featurise_all
from edgewise.data.progress import Progress

SMILES = ["OCC", "C1CC", "[Na+].[Cl-]", None, "C[C@H](N)C(=O)O", "c1ccccc1/C=C/F", "C"]

# No __main__ guard. The script dies without a word, and its workers hold the same stdout.
SCRIPT = f"""
import os
from edgewise.data import parallel
from edgewise.data.featurising import featurise_all
from edgewise.data.progress import Progress

print("started", flush=True)
def read():
    graphs, keys, errors = featurise_all({SMILES} * 3, Progress("", ""))
    return [array.tolist() for array in graphs.arrays], keys, errors

serial = read()
parallel._SLICE, parallel._FEWEST_TO_SHARE, parallel._IDLE_SECONDS = 2, 0, 10**4
parallel._cores = lambda: 2
print(read() == serial, os.getpid() in parallel.by_slices(lambda _: os.getpid(), range(8)))
print(end="", flush=True)
os._exit(0)
"""


def test_a_batch_holds_the_features_of_its_molecules():
    graphs, keys, errors = featurise_all(SMILES, Progress("", ""))
    assert keys[:2] == ["CCO", None] and errors[:2] == [None, "not valid SMILES"]
    rows = [5, 2, 0, 6, 5]
    nodes, edge_index, edges, sizes = graphs.pack(np.array(rows))
    assert sizes.tolist() == [9, 2, 3, 1, 9]
    assert edge_index[:, 18:22].tolist() == [[11, 12, 12, 13], [12, 13, 11, 12]]
    assert (edges == np.vstack([molecules.featurise(SMILES[row]).bonds for row in rows])).all()
    own, whole = molecules.properties(molecules.parse("OCC"))
    expected = np.hstack([molecules.featurise("OCC").atoms, own, [whole] * 3], dtype=np.float32)
    assert (nodes[11:14] == expected).all()


def test_workers_give_the_serial_result_and_end_with_a_plain_script(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["started", "True", "False"], done.stderr


def test_no_workers_for_few_items_or_where_torchrun_fills_the_cores(monkeypatch):
    def workers(items):
        return set(parallel.by_slices(lambda _: os.getpid(), range(items)))

    monkeypatch.setattr("joblib.cpu_count", lambda: 4)
    assert workers(0) == workers(1500) == {os.getpid()}
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert workers(10_000) == {os.getpid()}
