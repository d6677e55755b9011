import pytest
from rdkit import Chem
from rdkit.Chem import rdMolDescriptors

from edgewise.data.errors import InputError
from edgewise.data.molecules import featurise, parse, properties


def test_ethanol():
    molecule = featurise("OCC")
    assert molecule.smiles == "CCO"
    assert molecule.edge_index.tolist() == [[0, 1, 1, 2], [1, 2, 0, 1]]
    assert molecule.atoms.sum(axis=1).tolist() == [8, 8, 8]  # one place in each field
    assert molecule.atoms[:, :26].argmax(axis=1).tolist() == [4, 2, 2]


def test_features_follow_the_molecule_and_not_its_spelling():
    def atoms(smiles):
        return sorted(featurise(smiles).atoms.tolist())

    assert atoms("N[C@@H](C)C(=O)O") == atoms("C[C@H](N)C(=O)O") != atoms("C[C@@H](N)C(=O)O")


@pytest.mark.parametrize(
    ("smiles", "reason"),
    [
        (None, "blank"),
        ("C1CC", "not valid SMILES"),
        ("CC O", "not valid SMILES"),
        ("CCÖ", "not valid SMILES"),
        ("CN(C)(C)C", "valence"),
    ],
)
def test_reasons(smiles, reason, capfd):
    with pytest.raises(InputError, match=reason):
        featurise(smiles)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("legacy", [True, False])
def test_stereo_features_ignore_rdkits_global_setting(legacy):
    before = Chem.GetUseLegacyStereoPerception()
    Chem.SetUseLegacyStereoPerception(legacy)
    try:
        centres = [featurise(f"C[C{mark}H](N)C(=O)O").atoms[1, -3:] for mark in ("@@", "@")]
        bonds = [featurise(smiles).bonds[1, -3:] for smiles in ("C/C=C/C", r"C/C=C\C", "CC=CC")]
    finally:
        Chem.SetUseLegacyStereoPerception(before)
    assert [centre.argmax() for centre in centres] == [0, 1]  # D-alanine is R, and L-alanine S
    assert [bond.argmax() for bond in bonds] == [0, 1, 2]


def test_each_atom_takes_the_shares_of_its_own_hydrogens():
    molecule = parse("[2H]OC(N)c1cc[nH]c1.[NH4+]")
    explicit = Chem.AddHs(molecule)
    shares = [log_p for log_p, _ in rdMolDescriptors._CalcCrippenContribs(explicit)]
    size = molecule.GetNumAtoms()
    for added in range(size, explicit.GetNumAtoms()):
        shares[explicit.GetAtomWithIdx(added).GetNeighbors()[0].GetIdx()] += shares[added]
    assert properties(molecule)[0][:, 0] / 2 == pytest.approx(shares[:size])
