"""Quantises a checkpoint as the publishers' tools do, by rounding to the nearest."""

import json
from dataclasses import dataclass

import torch
from parity_formats import AWQ_ORDER
from parity_weights import FP8, FP8_BLOCK, FP8_MATRIX, FP8_MAX, read_config
from safetensors.torch import load_file, save_file


def pack(codes, bits, axis):
    codes = codes.movedim(axis, -1).long()
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % (32 // bits))).unflatten(
        -1, (-1, 32 // bits)
    )
    return (codes << torch.arange(0, 32, bits)).sum(-1).to(torch.int32).movedim(-1, axis)


@dataclass(frozen=True)
class Groups:
    method: str
    bits: int = 4
    size: int = 128  # -1 for a whole row
    is_symmetric: bool = True
    zero_bias: int = 1  # what GPTQ's stored zero points lack
    scale_type: torch.dtype = torch.float16

    def config(self):
        if self.method == "compressed-tensors":
            weights = {
                "type": "int",
                "num_bits": self.bits,
                "group_size": self.size,
                "symmetric": self.is_symmetric,
            }
            return {
                "quant_method": self.method,
                "format": "pack-quantized",
                "config_groups": {"all": {"weights": weights}},
            }
        config = {"quant_method": self.method, "bits": self.bits, "group_size": self.size}
        if self.method == "awq":
            return config | {"version": "GEMM", "zero_point": True}
        # Qwen's symmetric files are said to store their zero points whole, and still to be called classic.
        is_classic = self.zero_bias or self.is_symmetric
        return config | {
            "sym": self.is_symmetric,
            "desc_act": False,
            "checkpoint_format": "gptq" if is_classic else "gptq_v2",
        }

    def tensors(self, weight):
        size = weight.shape[1] if self.size < 0 else self.size
        groups, top = weight.unflatten(1, (-1, size)), (1 << self.bits) - 1
        high = groups.abs().amax(2) if self.is_symmetric else groups.amax(2)
        low = -high if self.is_symmetric else groups.amin(2)
        scales = ((high - low) / top).to(self.scale_type)
        zeros = (
            torch.full_like(low, (top + 1) // 2)
            if self.is_symmetric
            else (-low / scales).round().clamp(0, top)
        )
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, top).flatten(1)
        if self.method == "compressed-tensors":
            stored = {
                "weight_packed": pack(codes, self.bits, 1),
                "weight_scale": scales,
                "weight_shape": torch.tensor(weight.shape),
            }
            return stored | ({} if self.is_symmetric else {"weight_zero_point": pack(zeros, self.bits, 0)})
        if self.method == "awq":
            words = [
                pack(each.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4, 1) for each in (codes, zeros)
            ]
            return {"qweight": words[0], "qzeros": words[1], "scales": scales.T}
        return {
            "qweight": pack(codes.T, self.bits, 0),
            "qzeros": pack((zeros.T - self.zero_bias) % (top + 1), self.bits, 1),
            "scales": scales.T,
            "g_idx": (torch.arange(weight.shape[1]) // size).int(),
        }


@dataclass(frozen=True)
class Bytes:
    dtype: torch.dtype
    sharing: str = "channel"  # or "tensor" or "block": what has one scale
    scale_type: torch.dtype = torch.bfloat16
    has_input_scale: bool = False

    def config(self):
        kind = "float" if self.dtype == FP8 else "int"
        weights = {"type": kind, "num_bits": 8, "strategy": self.sharing}
        return {
            "quant_method": "compressed-tensors",
            "format": f"{kind}-quantized",
            "config_groups": {"all": {"weights": weights}},
        }

    def tensors(self, weight):
        tile = {"channel": (1, weight.shape[1]), "tensor": weight.shape, "block": (FP8_BLOCK, FP8_BLOCK)}[
            self.sharing
        ]
        tiles = weight.unflatten(1, (-1, tile[1])).unflatten(0, (-1, tile[0]))
        top = FP8_MAX if self.dtype == FP8 else 127
        scales = (tiles.abs().amax((1, 3), keepdim=True) / top).to(self.scale_type)
        codes = (tiles * scales.float().reciprocal()).clamp(-top, top).reshape(weight.shape)
        return {
            "weight": (codes if self.dtype == FP8 else codes.round()).to(self.dtype),
            "weight_scale": scales.reshape(()) if self.sharing == "tensor" else scales[:, 0, :, 0],
        } | ({"input_scale": torch.ones(1)} if self.has_input_scale else {})


def rewrite(source, folder, replace, quantization=None):
    """`replace` gives the tensors that take the place of each one."""
    folder.mkdir()
    extra = {"quantization_config": quantization} if quantization else {}
    (folder / "config.json").write_text(json.dumps(read_config(source) | extra))
    tensors = {}
    for name, values in load_file(source / "model.safetensors").items():
        tensors |= {key: each.contiguous() for key, each in replace(name, values).items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def quantize(source, folder, method, is_chosen=FP8_MATRIX.search):
    def replace(name, values):
        if not is_chosen(name):
            return {name: values}
        return {
            name.removesuffix("weight") + part: each for part, each in method.tensors(values.float()).items()
        }

    return rewrite(source, folder, replace, method.config())
