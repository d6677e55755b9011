"""Molecules as graphs: SMILES to atoms, bonds and their features.

Saved models depend on every number here. To change the features, add a featuriser beside this one
under a new version, and keep this one.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdCIPLabeler, rdMolDescriptors, rdPartialCharges
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

from edgewise.data.errors import InputError

FEATURISER = 1

# Each field is one-hot over its values, with one more place for any other value.
_Fields = Sequence[tuple[Callable[[Any], Any], Sequence[Any]]]

_CIP = "_CIPCode"
_MOST_CIP_STEPS = 1_250_000  # RDKit's advice, about a second; only symmetric cages need more


def _cip_label(part: Chem.Atom | Chem.Bond) -> str | None:
    return part.GetProp(_CIP) if part.HasProp(_CIP) else None


_ELEMENTS = "H B C N O F Na Mg Al Si P S Cl K Ca Fe Cu Zn As Se Br Sn I Pt Hg"
_RING_SIZES = (3, 4, 5, 6, 7)
_HYBRIDISATIONS = [Chem.HybridizationType.names[name] for name in ("SP", "SP2", "SP3")]
_ORDERS = [Chem.BondType.names[name] for name in ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")]


def _smallest_ring(atom: Chem.Atom) -> int | None:
    """0 outside rings, and None in larger ones."""
    return next(filter(atom.IsInRingSize, _RING_SIZES), None) if atom.IsInRing() else 0


_ATOM_FIELDS: _Fields = (
    (Chem.Atom.GetSymbol, _ELEMENTS.split()),
    (Chem.Atom.GetDegree, range(5)),
    (Chem.Atom.GetFormalCharge, (-1, 0, 1)),
    (Chem.Atom.GetTotalNumHs, range(4)),
    (Chem.Atom.GetHybridization, _HYBRIDISATIONS),
    (Chem.Atom.GetIsAromatic, (False,)),
    (_smallest_ring, (0, *_RING_SIZES)),
    # R or S, unlike RDKit's chiral tag, does not depend on the order in which atoms are written.
    (_cip_label, ("R", "S")),
)
_BOND_FIELDS: _Fields = (
    (Chem.Bond.GetBondType, _ORDERS),
    (Chem.Bond.GetIsConjugated, (False,)),
    (Chem.Bond.IsInRing, (False,)),
    (_cip_label, ("E", "Z")),
)


def _width(fields: _Fields) -> int:
    return sum(len(values) + 1 for _, values in fields)


ATOM_WIDTH, BOND_WIDTH = _width(_ATOM_FIELDS), _width(_BOND_FIELDS)
ATOM_NUMBERS, MOLECULE_NUMBERS = 5, 3


@dataclass(frozen=True)
class Molecule:
    """Heavy atoms as nodes, and each bond as an edge in both directions."""

    smiles: str
    """Canonical, so that two spellings of one molecule are equal."""
    atoms: np.ndarray  # [atoms, ATOM_WIDTH], bool
    bonds: np.ndarray  # [edges, BOND_WIDTH], bool
    edge_index: np.ndarray  # [2, edges]


def parse(smiles: str | None) -> Chem.Mol:
    """RDKit's molecule, or an `InputError` whose message is the reason alone."""
    if smiles is None:
        raise InputError("the SMILES is blank")
    options: Any = Chem.SmilesParserParams()
    options.parseName = False  # or "CC O" would be read as ethane, named O
    with rdBase.BlockLogs():
        # RDKit drops other characters from the ends of a SMILES without a word.
        if smiles.isascii() and smiles.isprintable():
            molecule = Chem.MolFromSmiles(smiles, options)
            if molecule is not None and molecule.GetNumAtoms():
                return molecule
            options.sanitize = options.removeHs = False
            unchecked = Chem.MolFromSmiles(smiles, options)
            if unchecked is not None and (problems := Chem.DetectChemistryProblems(unchecked)):
                raise InputError(f"not a valid molecule: {problems[0].Message().strip()}")
    raise InputError("not valid SMILES")


def canonical(smiles: str) -> str:
    """The installed RDKit's spelling of the molecule, or the text itself if it has none."""
    try:
        return Chem.MolToSmiles(parse(smiles))
    except InputError:
        return smiles


def scaffold(smiles: str) -> str:
    """The rings and their links (Bemis and Murcko 1996). Empty for a molecule without a ring."""
    return MurckoScaffoldSmiles(mol=parse(smiles))


def featurise(smiles: str | Chem.Mol | None) -> Molecule:
    molecule = smiles if isinstance(smiles, Chem.Mol) else parse(smiles)
    spelling, molecule = Chem.MolToSmiles(molecule), Chem.Mol(molecule)
    atoms = _atoms(molecule)
    bonds = [*map(molecule.GetBondWithIdx, range(molecule.GetNumBonds()))]
    if any(mark in spelling for mark in "@/\\"):
        _label_stereo(molecule, [*atoms, *bonds])
    ends = [(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in bonds]
    one_way = np.array(ends, np.int64).reshape(-1, 2).T
    return Molecule(
        atoms=_one_hot(atoms, _ATOM_FIELDS),
        bonds=np.tile(_one_hot(bonds, _BOND_FIELDS), (2, 1)),
        edge_index=np.concatenate([one_way, one_way[::-1]], axis=1),
        smiles=spelling,
    )


def _atoms(molecule: Chem.Mol) -> list[Chem.Atom]:
    return [*map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms()))]  # GetAtoms is slower


def _label_stereo(molecule: Chem.Mol, parts: Sequence[Chem.Atom | Chem.Bond]) -> None:
    """Assign R, S, E and Z. The labels that parsing leaves depend on a global setting of RDKit."""
    for part in parts:
        part.ClearProp(_CIP)
    with suppress(RuntimeError):  # out of steps: the rest stay unlabelled
        rdCIPLabeler.AssignCIPLabels(molecule, maxRecursiveIterations=_MOST_CIP_STEPS)


def properties(molecule: Chem.Mol) -> tuple[np.ndarray, np.ndarray]:
    """Numbers that one-hot fields cannot give, each of about size 1: `[atoms, 5]` and `[3]`.

    They are each atom's shares of logP and molar refractivity (Wildman and Crippen 1999) and of the
    polar surface area (Ertl 2000), its Gasteiger charge and its mass; and the whole molecule's
    logP, polar surface area and size.
    """
    atoms = _atoms(molecule)
    size, places = len(atoms), np.arange(len(atoms))
    # AddHs puts the hydrogens last, in the order of the atoms that bear them.
    owners = np.concatenate([places, places.repeat([atom.GetTotalNumHs() for atom in atoms])])
    shares = np.array(rdMolDescriptors._CalcCrippenContribs(Chem.AddHs(molecule)))
    log_p, refractivity = (np.bincount(owners, column) for column in shares.T)
    polar = np.array(rdMolDescriptors._CalcTPSAContribs(molecule))
    rdPartialCharges.ComputeGasteigerCharges(molecule)
    charge = np.nan_to_num([atom.GetDoubleProp("_GasteigerCharge") for atom in atoms]).clip(-1, 1)
    mass = np.array([atom.GetMass() for atom in atoms])
    own = np.column_stack([2 * log_p, refractivity / 5, polar / 20, 4 * charge, mass / 50])
    return own, np.array([log_p.sum() / 2 - 1, polar.sum() / 50 - 1, np.log(size / 20)])


@dataclass(frozen=True)
class Drawing:
    svg: str
    points: np.ndarray
    """`[atoms, 2]` places in the square picture, from 0 to 1."""


def draw(smiles: str) -> tuple[list[str], Drawing]:
    """A name for each atom, in the order of `featurise`, and the structural formula."""
    from rdkit.Chem.Draw import rdMolDraw2D  # loads graphics libraries that nothing else needs

    molecule, side = parse(smiles), 600
    canvas = rdMolDraw2D.MolDraw2DSVG(side, side)
    options: Any = canvas.drawOptions()
    options.clearBackground, options.padding = False, 0.08
    options.useBWAtomPalette()
    canvas.DrawMolecule(rdMolDraw2D.PrepareMolForDrawing(molecule, addChiralHs=False))
    canvas.FinishDrawing()
    labels = [f"{atom.GetSymbol()}{atom.GetIdx() + 1}" for atom in molecule.GetAtoms()]
    points = np.array([[*canvas.GetDrawCoords(index)] for index in range(len(labels))])
    return labels, Drawing(canvas.GetDrawingText(), points / side)


def _one_hot(items: Sequence[Any], fields: _Fields) -> np.ndarray:
    hot: list[int] = []
    width = 0
    for read, values in fields:
        places = dict(zip(values, count(width)))
        width += len(values) + 1
        hot += map(places.get, map(read, items), repeat(width - 1))
    features = np.zeros((len(items), width), bool)
    features[np.arange(len(items)), np.array(hot, int).reshape(len(fields), -1)] = True
    return features
