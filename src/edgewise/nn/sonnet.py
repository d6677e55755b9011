"""Reading the variables of Sonnet 1's `RelationalMemory`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_VARIABLE = re.compile(
    r"(?:(?P<scope>.*?)/)??"
    r"(?P<name>(?:mlp/)?linear(?:_\d+)?/[wb]|layer_norm(?:_\d+)?/(?:gamma|beta))(?::0)?"
)


def load(build: Any, variables: Mapping[str, Any], options: dict[str, Any]) -> Any:
    """Call `build` with `options` and the input sizes that `variables` imply, and fill it in."""
    options.pop("treat_input_as_matrix", None)  # here the shape of the input says so
    arrays = _in_scope(variables, options.pop("name", None))
    if options.get("variant", "sonnet") != "sonnet":
        raise ValueError(f"Sonnet's variables fit variant='sonnet', not {options['variant']!r}")
    input_size, width = arrays["linear/w"].shape
    gate_weight = arrays.get(f"linear_{options.get('num_blocks', 1) + 1}/w")
    if gate_weight is not None:
        options.setdefault("input_rows", max(len(gate_weight) // width, 1))
    core = build(input_size, **options).to(arrays["linear/w"].dtype)

    names, state = variable_names(core), core.state_dict()
    unmatched = sorted(set(names.values()) ^ set(arrays))
    if unmatched:
        problem = "has no place in the module" if unmatched[0] in arrays else "is missing"
        raise ValueError(
            f"the variable {unmatched[0]} {problem}; check num_blocks, attention_mlp_layers and "
            "gate_style"
        )
    for ours, theirs in names.items():
        if arrays[theirs].shape != state[ours].shape:
            raise ValueError(
                f"the variable {theirs} is {list(arrays[theirs].shape)}, but the options need "
                f"{list(state[ours].shape)}; check head_size, num_heads, key_size and gate_style"
            )
    core.load_state_dict({ours: arrays[theirs] for ours, theirs in names.items()})
    return core


def variable_names(core: Any) -> dict[str, str]:
    """Sonnet's name for each of a module's parameters. It numbers layers as it makes them."""
    blocks = [f"blocks.{block}" for block in range(core.form.blocks)]
    gates = ["gates_from_input", "gates_from_memory"] if core.gate_style else []
    linears = ["embed", *(f"{block}.qkv" for block in blocks), *gates]
    norms = [f"{block}.{part}_norm" for block in blocks for part in ("qkv", "attention", "mlp")]
    layers = {f"mlp.{layer}": f"mlp/linear_{layer}" for layer in range(core.form.mlp_layers)}
    for kind, ours in (("linear", linears), ("layer_norm", norms)):
        layers |= {name: f"{kind}_{number}" if number else kind for number, name in enumerate(ours)}
    return {
        f"{layer}.{part}": f"{theirs}/{word}"
        for layer, theirs in layers.items()
        for part, word in zip(
            ("weight", "bias"), ("gamma", "beta") if layer in norms else ("w", "b"), strict=True
        )
    }


def _in_scope(variables: Mapping[str, Any], scope: str | None) -> dict[str, Tensor]:
    """The variables of the one memory, without their scope. A checkpoint may hold much else."""
    scopes: dict[str, dict[str, str]] = {}
    for full_name in variables:
        if match := _VARIABLE.fullmatch(full_name):
            scopes.setdefault(match["scope"] or "", {})[match["name"]] = full_name
    found = [name for name, inside in scopes.items() if "linear/w" in inside]
    for wanted in (scope, "relational_memory"):
        if len(found) > 1 and wanted in found:
            found = [wanted]
    if len(found) != 1:
        raise ValueError(
            "variables must hold one relational memory, with names like "
            f"relational_memory/linear/w; found the scopes {found}"
            + (", so choose one with name=" if found else "")
        )
    return {
        name: torch.from_numpy(np.array(variables[full_name]))
        for name, full_name in scopes[found[0]].items()
    }
