"""What the relational memory's kernels share: loads, stores, matrix products and layer norms.

A stage hands its result to the next through the tape, which the next stage reads in the shape that
suits it. So a product loops over slices of its input, and attention pads each head separately. The
reading thread is not the writing one, so every such read follows a `tl.debug_barrier()`.

Masked values load as zero. No stage sums over the rows of a tile, so padding rows affect nothing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from edgewise.ops import memory_step

EPSILON = tl.constexpr(memory_step.EPSILON)


class Rows(NamedTuple):
    """Pointers to the first column of each row of a tile, and which rows exist: both `[n, 1]`."""

    pointers: Any
    mask: Any


@triton.jit
def select_rows(base: tl.tensor, stride: tl.constexpr, config: tl.constexpr) -> Any:
    """The rows of Z, the first of which is at `base`."""
    row = tl.arange(0, config.row_tile)[:, None]
    return Rows(base + row * stride, row < config.rows)


@triton.jit
def repeat_row(base: tl.tensor, config: tl.constexpr) -> Any:
    """The row at `base` in every row of a tile, so that it loads in the other tiles' layout."""
    return select_rows(base, 0, config)


@triton.jit
def select_groups(
    base: tl.tensor, stride: tl.constexpr, start: tl.tensor, config: tl.constexpr
) -> Any:
    """The projection's column groups from number `start` on, counted through all rows of Z."""
    index = start + tl.arange(0, config.group_tile)[:, None]
    row, group = index // config.norm_groups, index % config.norm_groups
    column = group * (config.projected_width // config.norm_groups)
    return Rows(base + row * stride + column, row < config.rows)


@triton.jit
def load_columns(rows: tl.tuple, offset: tl.tensor, width: tl.tensor, tile: tl.constexpr) -> Any:
    column = tl.arange(0, tile)[None, :]
    return tl.load(rows.pointers + offset + column, rows.mask & (column < width), other=0.0)


@triton.jit
def store_columns(rows: tl.tuple, offset: tl.tensor, width: tl.tensor, values: tl.tensor) -> None:
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows.pointers + offset + column, values, rows.mask & (column < width))


@triton.jit
def load_field(rows: tl.tuple, offset: tl.tensor, config: tl.constexpr) -> Any:
    """Load `config.width` columns."""
    return load_columns(rows, offset, config.width, config.width_tile)


@triton.jit
def load_attention_residual(rows: tl.tuple, config: tl.constexpr) -> Any:
    """Z + attention(Q, K, V), from the tape."""
    z = load_field(rows, config.tape.block_input, config)
    return z + load_field(rows, config.tape.attended, config)


@triton.jit
def locate_heads(
    rows: tl.tuple,
    stride: tl.constexpr,
    size: tl.constexpr,
    tile: tl.constexpr,
    config: tl.constexpr,
) -> Any:
    """Pointers and a mask of `[rows, heads, tile]`, for heads of `size` that are `stride` apart."""
    head = tl.arange(0, config.head_tile)[None, :, None]
    column = tl.arange(0, tile)[None, None, :]
    mask = rows.mask[:, :, None] & (head < config.heads) & (column < size)
    return rows.pointers[:, :, None] + head * stride + column, mask


@triton.jit
def locate_field(rows: tl.tuple, field: tl.constexpr, config: tl.constexpr) -> Any:
    """`locate_heads` for a "query", "key" or "value" in a projection, an "output" or a "scalar"."""
    stride: tl.constexpr = 2 * config.key_size + config.value_size
    if field == "scalar":
        pointers, mask = locate_heads(rows, 1, 1, 1, config)
    elif field == "output":
        pointers, mask = locate_heads(
            rows, config.value_size, config.value_size, config.value_tile, config
        )
    elif field == "value":
        pointers, mask = locate_heads(rows, stride, config.value_size, config.value_tile, config)
        pointers += 2 * config.key_size
    else:
        pointers, mask = locate_heads(rows, stride, config.key_size, config.key_tile, config)
        if field == "key":
            pointers += config.key_size
    return pointers, mask


@triton.jit
def load_heads(rows: tl.tuple, offset: tl.tensor, field: tl.constexpr, config: tl.constexpr) -> Any:
    pointers, mask = locate_field(rows, field, config)
    return tl.load(pointers + offset, mask, other=0.0)


@triton.jit
def store_heads(
    rows: tl.tuple, offset: tl.tensor, field: tl.constexpr, values: tl.tensor, config: tl.constexpr
) -> None:
    pointers, mask = locate_field(rows, field, config)
    tl.store(pointers + offset, values, mask)


@triton.jit
def compute_scores(query: tl.tensor, key: tl.tensor, config: tl.constexpr) -> Any:
    return tl.sum(query * key, 2, keep_dims=True) * config.key_size**-0.5


@triton.jit
def multiply_weight(
    rows: tl.tuple,
    offset: tl.tensor,
    depth: tl.constexpr,
    weight: tl.tensor,
    depth_stride: tl.constexpr,
    column_stride: tl.constexpr,
    column_count: tl.tensor,
    config: tl.constexpr,
) -> Any:
    """x W, for the `depth` columns of x at `offset` and up to `width_tile` columns of W."""
    column = tl.arange(0, config.width_tile)[None, :]
    product = tl.full((config.row_tile, config.width_tile), 0.0, tl.float32)
    for start in tl.range(0, depth, config.depth_tile, num_stages=config.stages):
        x = load_columns(rows, offset + start, depth - start, config.depth_tile)
        inner = start + tl.arange(0, config.depth_tile)[:, None]
        pointers = weight + inner * depth_stride + column * column_stride
        weights = tl.load(pointers, (inner < depth) & (column < column_count), other=0.0)
        product = tl.dot(x, weights, product, input_precision=config.precision)
    return product


@triton.jit
def normalize(x: tl.tensor, width: tl.constexpr) -> Any:
    """Return each row standardized, and 1 / its standard deviation. x is zero past `width`."""
    mean = tl.sum(x, 1, keep_dims=True) / width
    centered = tl.where(tl.arange(0, x.shape[1])[None, :] < width, x - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) / width + EPSILON)
    return centered * scale, scale


@triton.jit
def tanh(x: tl.tensor) -> Any:
    """Triton has `tanh` only in vendor libraries, which its interpreter lacks."""
    return 2.0 * tl.sigmoid(2.0 * x) - 1.0
