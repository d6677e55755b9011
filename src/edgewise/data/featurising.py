"""From a column of SMILES to a collection of graphs, on all cores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgewise.data import molecules
from edgewise.data.collection import Collection, Features
from edgewise.data.errors import InputError
from edgewise.data.parallel import by_slices
from edgewise.data.progress import Progress


class Featurised(NamedTuple):
    """An entry for each SMILES. One that cannot be read has an empty graph, an error and no key."""

    graphs: Collection
    keys: list[str | None]
    """Canonical SMILES."""
    errors: list[str | None]


def featurise_all(smiles: Sequence[str | None], progress: Progress) -> Featurised:
    graphs, keys, errors = [], [], []
    for part in by_slices(_featurise, smiles):
        graphs.append(part.graphs)
        keys += part.keys
        errors += part.errors
        progress.advance(len(part.keys))
    return Featurised(Collection.join(graphs), keys, errors)


def canonical_all(smiles: Sequence[str]) -> list[str]:
    return [spelling for part in by_slices(_canonical, smiles) for spelling in part]


def _canonical(smiles: Sequence[str]) -> list[str]:
    return [*map(molecules.canonical, smiles)]


def _featurise(smiles: Sequence[str | None]) -> Featurised:
    keys: list[str | None] = [None] * len(smiles)
    errors = keys.copy()
    counts = np.zeros((2, len(smiles)), np.int64)
    shared = np.zeros((len(smiles), molecules.MOLECULE_NUMBERS), np.float32)
    atoms = [np.empty((0, molecules.ATOM_WIDTH), bool)]
    numbers = [np.empty((0, molecules.ATOM_NUMBERS))]
    bonds, ends = [np.empty((0, molecules.BOND_WIDTH), bool)], [np.empty((2, 0), np.int64)]
    for row, text in enumerate(smiles):
        try:
            parsed = molecules.parse(text)
        except InputError as error:
            errors[row] = str(error)
            continue
        molecule = molecules.featurise(parsed)
        own, shared[row] = molecules.properties(parsed)
        keys[row], counts[:, row] = molecule.smiles, (len(molecule.atoms), len(molecule.bonds))
        atoms.append(molecule.atoms)
        numbers.append(own)
        bonds.append(molecule.bonds)
        ends.append(molecule.edge_index)
    nodes = Features.of(np.vstack(numbers), np.vstack(atoms))
    edges = Features.of(np.empty((counts[1].sum(), 0)), np.vstack(bonds))
    graphs = Collection(counts[0], counts[1], nodes, edges, np.hstack(ends, dtype=np.int32), shared)
    return Featurised(graphs, keys, errors)
