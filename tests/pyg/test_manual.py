"""The manual's code blocks that need PyG."""

import pytest
import torch
from manual import BLOCK, PAGES, needs_pyg, run_python_block
from torch_geometric.nn import GATConv

PYG_BLOCKS = [
    pytest.param(page, block, id=page.name)
    for page in PAGES
    for block in filter(needs_pyg, BLOCK.finditer(page.read_text()))
]


@pytest.mark.parametrize(("page", "block"), PYG_BLOCKS)
def test_code_converts_a_model(page, block):
    edge_index = torch.tensor([[0, 1], [1, 2]])
    variables = {"model": GATConv(5, 16, 4), "x": torch.randn(3, 5), "edge_index": edge_index}
    run_python_block(block, page, variables)
    assert any(type(m).__module__.startswith("edgewise") for m in variables["model"].modules())
    assert variables["out"].isfinite().all()
