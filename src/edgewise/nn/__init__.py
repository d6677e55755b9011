"""Layers and encodings: short compositions of the operators, called as `layer(x, graph, ...)`."""

from edgewise.nn.attend import AttentionRecord, record_attention
from edgewise.nn.attention import Attention
from edgewise.nn.cache import KeyValueCache
from edgewise.nn.convolutions import GCN, GIN, GINE, GraphSAGE
from edgewise.nn.gat import GAT, GATv2
from edgewise.nn.gps import GPS
from edgewise.nn.graph_memory import GraphMemory, MemoryState
from edgewise.nn.memory import MemoryTrace, RelationalMemory
from edgewise.nn.message_passing import MPNN, MessagePassing
from edgewise.nn.mlp import MLP
from edgewise.nn.pooling import AttentionPool, pool
from edgewise.nn.positions import LearnedEncoding, positions, rotary_encoding, sinusoidal_encoding
from edgewise.nn.structural import (
    ShortestPathBias,
    degree_encoding,
    laplacian_encoding,
    random_walk_encoding,
    shortest_paths,
)
from edgewise.nn.transformer import Transformer, TransformerBlock

__all__ = [
    "GAT",
    "GCN",
    "GIN",
    "GINE",
    "GPS",
    "MLP",
    "MPNN",
    "Attention",
    "AttentionPool",
    "AttentionRecord",
    "GATv2",
    "GraphMemory",
    "GraphSAGE",
    "KeyValueCache",
    "LearnedEncoding",
    "MemoryState",
    "MemoryTrace",
    "MessagePassing",
    "RelationalMemory",
    "ShortestPathBias",
    "Transformer",
    "TransformerBlock",
    "degree_encoding",
    "laplacian_encoding",
    "pool",
    "positions",
    "random_walk_encoding",
    "record_attention",
    "rotary_encoding",
    "shortest_paths",
    "sinusoidal_encoding",
]
