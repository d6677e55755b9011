"""The compile-time constants of the relational memory's kernels: sizes, tiles and buffer offsets.

A record holds the values of one row of Z in one block of one step. Forward writes the tape, and
backward the gradient tape; both are `[blocks, batch, steps, rows, columns]`. F is the width and P
the width of the projection to Q, K and V. This module does not import Triton.
"""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Literal, NamedTuple

from edgewise.ops.memory_step import Form

MAX_WIDTH = 256
"""The limit on `heads · head_size` and `heads · key_size`, each factor rounded up to a power of
two."""
MAX_ROWS = 32
"""The limit on slots plus input rows."""
MAX_TILE_SIZE = 4096
"""The limit on the product of the two, which must fit the registers several times over."""
MIN_DOT_DEPTH = 16
"""The smallest inner dimension that `tl.dot` accepts."""
FIELD_ALIGNMENT = 4
"""Fields start at multiples of this many float32 values, which permits 128-bit loads."""


class TuningOptions(NamedTuple):
    """Options that change the kernels' speed, and their results only by rounding."""

    precision: Literal["ieee", "tf32x3"] = "tf32x3"
    min_row_tile: int = 16
    min_warps: int = 4
    values_per_thread: int = 4
    """A tile gets more than `min_warps` warps if a thread would hold more of its values."""
    max_warps: int = 8
    """Beyond 8 warps, a thread has fewer than 255 registers."""
    weight_tile_size: int = 4096
    """The number of weights in one `tl.dot`."""
    stages: int = 2
    """The pipeline depth of the loop over weight tiles."""


class TapeOffsets(NamedTuple):
    """The first column of each field of the tape. Only the first block has the gates' fields."""

    block_input: int
    projected: int
    """Q, K and V before their norm."""
    qkv: int
    attended: int
    log_sum_exp: int
    mlp_inputs: int
    """F columns for each layer."""
    mlp_residual: int
    """Y + MLP(Y)."""
    memory_tanh: int
    candidate_tanh: int
    gates: int
    columns: int


class GradientOffsets(NamedTuple):
    """The first column of each field of the gradient tape.

    A linear layer's field holds the gradient of its output. A norm's field holds that too, and then
    its product with the normalized input. The sums of these are the gradients of β and γ.
    """

    qkv: int
    qkv_norm: int
    attention_norm: int
    mlp_norm: int
    mlp: int
    """F columns for each layer."""
    gates: int
    attended: int
    columns: int


class ParameterOffsets(NamedTuple):
    """Offsets into the concatenated parameters, where each weight is followed by its bias."""

    qkv_norm: int
    """This and the next two are relative to the block, which starts with its projection."""
    attention_norm: int
    mlp_norm: int
    block_stride: int
    mlp: int
    mlp_stride: int
    gates: int


@dataclass(frozen=True)
class KernelConfig:
    """The one `constexpr` argument of the kernels. Each `*_tile` is a power of two."""

    slots: int
    rows: int
    """Slots plus input rows."""
    width: int
    heads: int
    key_size: int
    value_size: int
    projected_width: int
    blocks: int
    mlp_layers: int
    gated: bool
    patent: bool
    norm_groups: int
    """The number of column groups of the projection that are normalized separately."""
    row_tile: int
    width_tile: int
    depth_tile: int
    head_tile: int
    key_tile: int
    value_tile: int
    group_tile: int
    """The norm of the projection works on tiles of `[group_tile, group_width_tile]`."""
    group_width_tile: int
    tape: TapeOffsets
    gradients: GradientOffsets
    parameters: ParameterOffsets
    precision: str
    stages: int
    warps: int


def round_up_to_power_of_two(number: int) -> int:
    """Uses comparisons only, so that `torch.compile` can trace it on symbolic sizes."""
    power = 1
    while power < number:
        power *= 2
    return power


def get_padded_width(form: Form, width: int) -> int:
    """Return the width of the widest of Q, K and V, with the heads and their size padded."""
    head_size = max(form.key_size, width // form.heads)
    return round_up_to_power_of_two(form.heads) * round_up_to_power_of_two(head_size)


def supports_sizes(form: Form, width: int, rows: int) -> bool:
    """Return whether the kernels support this width and `rows` slots plus input rows."""
    padded_width = get_padded_width(form, width)
    return padded_width <= MAX_WIDTH and rows <= min(MAX_ROWS, MAX_TILE_SIZE // padded_width)


@cache
def build_config(
    form: Form, slots: int, rows: int, width: int, gated: bool, options: TuningOptions
) -> KernelConfig:
    projected_width = 2 * form.heads * form.key_size + width
    norm_groups = form.heads if form.patent else 1
    row_tile = max(round_up_to_power_of_two(rows), options.min_row_tile)
    width_tile = max(round_up_to_power_of_two(width), MIN_DOT_DEPTH)
    tile_size = row_tile * max(get_padded_width(form, width), width_tile)
    warps = tile_size // (32 * options.values_per_thread)
    group_width_tile = round_up_to_power_of_two(projected_width // norm_groups)
    group_tile = min(
        round_up_to_power_of_two(rows * norm_groups), MAX_TILE_SIZE // group_width_tile
    )
    gate_width, mlp_width = gated * width, form.mlp_layers * width
    return KernelConfig(
        slots=slots,
        rows=rows,
        width=width,
        heads=form.heads,
        key_size=form.key_size,
        value_size=width // form.heads,
        projected_width=projected_width,
        blocks=form.blocks,
        mlp_layers=form.mlp_layers,
        gated=gated,
        patent=form.patent,
        norm_groups=norm_groups,
        row_tile=row_tile,
        width_tile=width_tile,
        depth_tile=min(width_tile, max(options.weight_tile_size // width_tile, MIN_DOT_DEPTH)),
        head_tile=round_up_to_power_of_two(form.heads),
        key_tile=round_up_to_power_of_two(form.key_size),
        value_tile=round_up_to_power_of_two(width // form.heads),
        group_tile=group_tile,
        group_width_tile=group_width_tile,
        tape=TapeOffsets(
            **_compute_offsets(
                block_input=width,
                projected=projected_width,
                qkv=projected_width,
                attended=width,
                log_sum_exp=form.heads,
                mlp_inputs=mlp_width,
                mlp_residual=width,
                memory_tanh=gate_width,
                candidate_tanh=gate_width,
                gates=2 * gate_width,
            )
        ),
        gradients=GradientOffsets(
            **_compute_offsets(
                qkv=projected_width,
                qkv_norm=2 * projected_width,
                attention_norm=2 * width,
                mlp_norm=2 * width,
                mlp=mlp_width,
                gates=2 * gate_width,
                attended=width,
            )
        ),
        parameters=_compute_parameter_offsets(form, width, projected_width),
        precision=options.precision,
        stages=options.stages,
        warps=max(min(warps, options.max_warps), options.min_warps),
    )


def _compute_offsets(**widths: int) -> dict[str, int]:
    """Return the first column of each field, and the total as `columns`."""
    aligned = (width + -width % FIELD_ALIGNMENT for width in widths.values())
    return dict(zip([*widths, "columns"], accumulate(aligned, initial=0), strict=True))


def _compute_parameter_offsets(form: Form, width: int, projected_width: int) -> ParameterOffsets:
    qkv_norm = (width + 1) * projected_width
    attention_norm = qkv_norm + 2 * projected_width
    mlp_norm = attention_norm + 2 * width
    block_stride, mlp_stride = mlp_norm + 2 * width, (width + 1) * width
    mlp = form.blocks * block_stride
    gates = mlp + form.mlp_layers * mlp_stride
    return ParameterOffsets(
        qkv_norm, attention_norm, mlp_norm, block_stride, mlp, mlp_stride, gates
    )
