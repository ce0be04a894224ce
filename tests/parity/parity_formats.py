"""The values of quantised safetensors matrices."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

PACKED_SUFFIXES = (".qweight", ".weight_packed")
# Which of eight neighbours each nibble of a word holds.
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]

# A tensor of the module by the end of its name, or None.
Parts = Callable[[str], Any]


def spread(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """One for each value, from one for each matrix, row, group or block."""
    scales = scales.float().reshape(-1, 1) if scales.dim() < 2 else scales.float()
    for axis in (-2, -1):
        scales = scales.repeat_interleave(shape[axis] // scales.shape[axis], axis)
    return scales


def _unpack(words: torch.Tensor, bits: int, axis: int) -> torch.Tensor:
    shifts = torch.arange(0, 32, bits, device=words.device)
    codes = (words.movedim(axis, -1)[..., None] >> shifts) & ((1 << bits) - 1)
    return codes.flatten(-2).movedim(-1, axis)


def _unpack_awq(words: torch.Tensor) -> torch.Tensor:
    codes = _unpack(words, 4, 1).unflatten(1, (-1, 8))
    return codes[..., [AWQ_ORDER.index(place) for place in range(8)]].flatten(1)


def unpack_matrix(folder: Path, part: Parts) -> torch.Tensor:
    """GPTQ, AWQ or compressed-tensors' packed groups."""
    if (words := part("weight_packed")) is not None:
        rows, columns = part("weight_shape").tolist()
        bits = 32 * words.shape[1] // columns
        codes, scales, stored = _unpack(words, bits, 1), part("weight_scale"), part("weight_zero_point")
        zeros = None if stored is None else _unpack(stored, bits, 0)[:rows]
    else:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        recipe = config.get("quantization_config") or config["text_config"]["quantization_config"]
        words, scales, stored = part("qweight"), part("scales").T, part("qzeros")
        if recipe["quant_method"] == "awq":
            bits, codes, zeros = 4, _unpack_awq(words).T, _unpack_awq(stored).T
        else:
            bits = recipe["bits"]
            is_classic = recipe.get("checkpoint_format", "gptq") == "gptq"
            codes = _unpack(words, bits, 0).T
            zeros = (
                None if recipe.get("sym", True) else (_unpack(stored, bits, 1).T + is_classic) % (1 << bits)
            )
    middle = 1 << (bits - 1) if zeros is None else spread(zeros, codes.shape)
    return (codes - middle) * spread(scales, codes.shape)
