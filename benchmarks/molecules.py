"""Speed and memory of `edgewise predict` on tables of molecules.

The tables repeat the demo's molecules, and each row is featurised anew. Needs Linux.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl


def run(*arguments: object) -> tuple[float, float]:
    """The seconds that a command takes, and the peak resident MiB of its largest process."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "edgewise", *map(str, arguments)]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"edgewise {arguments[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path, help="the folder that `edgewise demo` left")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 50_000])
    options = parser.parse_args()
    smiles = pl.read_csv(options.demo / "molecules.csv")["smiles"]
    for size in options.sizes:
        with TemporaryDirectory() as folder:
            table, out = Path(folder, "molecules.csv"), Path(folder, "predictions.csv")
            rows = pl.int_range(size, eager=True) % len(smiles)
            smiles.gather(rows).to_frame().write_csv(table)
            seconds, peak = run("predict", options.demo, table, "-o", out)
            assert pl.read_csv(out)["activity"].count() == size
        print(
            f"{size:,} molecules: {seconds:.1f} s, {size / seconds:,.0f} a second, {peak:.0f} MiB"
        )


if __name__ == "__main__":
    main()
