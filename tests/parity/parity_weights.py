"""Reads checkpoints, and writes random ones with the published names and layouts."""

import copy
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from parity_formats import PACKED_SUFFIXES, spread, unpack_matrix
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

Config = dict[str, Any]

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP8_BLOCK = 128
SCALE_SUFFIX = "_scale_inv"
INDEX_FILE = "model.safetensors.index.json"
# What the official FP8 checkpoints quantise.
FP8_MATRIX = re.compile(r"\.([qkvo]_proj|in_proj_(qkv|z|qkvz)|out_proj|(gate|up|down)_proj)\.weight$")


def read_config(folder: Path) -> Config:
    config: Config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    return config


def text_part(config: Config) -> Config:
    part: Config = config.get("text_config", config)
    return part


def with_first_layers(config: Config, num_layers: int) -> Config:
    config = copy.deepcopy(config)
    text = text_part(config)
    text["num_hidden_layers"] = min(num_layers, text["num_hidden_layers"])
    if text.get("layer_types"):
        text["layer_types"] = text["layer_types"][:num_layers]
    return config


def empty_model(config: Config, device: str) -> Any:
    """The text model of transformers, in FP32, with weights that hold anything."""
    settings = {key: value for key, value in copy.deepcopy(config).items() if key != "quantization_config"}
    text = AutoConfig.for_model(**settings).get_text_config()
    text.tie_word_embeddings = config.get("tie_word_embeddings", text.tie_word_embeddings)
    with torch.device(device), no_init_weights():
        model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            text, dtype=torch.float32, experts_implementation="eager"
        )
    model.tie_weights()
    return model.eval().requires_grad_(False)


def empty_mtp_model(config: Config, device: str) -> Any:
    """transformers has no MTP layer, but `mtp.*` fits `model.*` of a model with one attention layer."""
    config = with_first_layers(config, 1)
    text_part(config)["layer_types"] = ["full_attention"]
    model = empty_model(config, device)
    size, epsilon = model.config.hidden_size, model.config.rms_norm_eps
    with torch.device(device):
        model.model.pre_fc_norm_embedding = type(model.model.norm)(size, epsilon)
        model.model.pre_fc_norm_hidden = type(model.model.norm)(size, epsilon)
        model.model.fc = torch.nn.Linear(2 * size, size, bias=False)
    return model.requires_grad_(False)


def as_fp8_copy(matrix: torch.Tensor) -> torch.Tensor:
    """Each block rounded to E4M3 under a scale of its own. As it is, if it is not made of whole blocks."""
    if any(size % FP8_BLOCK for size in matrix.shape):
        return matrix
    blocks = matrix.abs().unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
    scales = spread(blocks.amax((1, 3)).clamp_min(1e-20) / FP8_MAX, matrix.shape)
    return (matrix * scales.reciprocal()).to(FP8).float() * scales


def files_by_tensor(folder: Path) -> dict[str, Any]:
    index = folder / INDEX_FILE
    names = (
        set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    )
    files = [safe_open(folder / name, "pt") for name in sorted(names)]
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118 (it is no mapping)


def has_mtp_layer(folder: Path) -> bool:
    return "mtp.fc.weight" in files_by_tensor(folder)


class Storage(Enum):
    """What decides how qwick may round the activations that meet a tensor."""

    FLOATS = auto()
    FP8_BLOCKS = auto()
    INTEGERS = auto()


def read_tensors(
    folder: Path, device: str, is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, torch.Tensor, Storage]]:
    """Each wanted tensor's name, and its values with any scales applied."""
    holders = files_by_tensor(folder)

    def read(prefix: str, ending: str) -> Any:
        name = prefix + ending
        return holders[name].get_tensor(name).to(device) if name in holders else None

    for name in holders:
        module = name.rpartition(".")[0] + "."
        if name.endswith(PACKED_SUFFIXES) and is_wanted(module + "weight"):
            yield module + "weight", unpack_matrix(folder, partial(read, module)), Storage.INTEGERS
        elif is_wanted(name):
            stored = read(name, "")
            scales = read(name, SCALE_SUFFIX if name + SCALE_SUFFIX in holders else "_scale")
            if scales is None:
                yield name, stored.float(), Storage.FLOATS
                continue
            has_blocks = scales.dim() > 1 and scales.shape[-2] * FP8_BLOCK == stored.shape[-2]
            fp8 = Storage.FP8_BLOCKS if has_blocks else Storage.FLOATS
            values = stored.float() * spread(scales, stored.shape)
            yield name, values, fp8 if stored.dtype == FP8 else Storage.INTEGERS


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


def tensor_specs(
    config: Config, splits_experts: bool = False, with_mtp: bool = False
) -> Iterator[TensorSpec]:
    """The text model's tensors as Qwen would publish them, without FP8's scales."""
    text = text_part(config)
    is_nested = text is not config
    quantization = config.get("quantization_config")
    unquantised = set((quantization or {}).get("modules_to_not_convert", []))
    plain = torch.float16 if text.get("dtype", text.get("torch_dtype")) == "float16" else torch.bfloat16
    splits_experts = splits_experts or quantization is not None or config["model_type"] == "qwen3_next"

    def spec(name: str, *shape: int) -> TensorSpec:
        name = re.sub(r"^model\.", "model.language_model.", name) if is_nested else name
        if quantization and FP8_MATRIX.search(name) and name.removesuffix(".weight") not in unquantised:
            return TensorSpec(name, FP8, shape)
        is_wide = is_nested and name.endswith(("A_log", "linear_attn.norm.weight"))
        return TensorSpec(name, torch.float32 if is_wide else plain, shape)

    parameters = dict(empty_model(config, "meta").named_parameters())
    if with_mtp:
        own = empty_mtp_model(config, "meta").model.named_parameters("mtp")
        parameters |= {name: parameter for name, parameter in own if "embed_tokens" not in name}
    for name, parameter in parameters.items():
        is_split = splits_experts or (name.startswith("mtp.") and is_nested)
        if parameter.dim() != 3 or ".experts." not in name or not is_split:
            yield spec(name, *parameter.shape)
            continue
        num_experts, rows, columns = parameter.shape
        prefix, kind = name.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert in range(num_experts):
            for part in parts:
                yield spec(f"{prefix}.{expert}.{part}.weight", rows // len(parts), columns)


class _TrainedLike:
    """Draws weights under which a fault shows. With the default ones of transformers most faults do not."""

    def __init__(self, config: Config, device: str, seed: int) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)
        self._device = device
        # The hybrids store most norms' gains less 1.
        self._gain_offset = 1 if "linear_num_key_heads" in text_part(config) else 0

    def normal(self, shape: tuple[int, ...], mean: float, deviation: float) -> torch.Tensor:
        return torch.empty(shape, device=self._device).normal_(mean, deviation, generator=self._generator)

    def _order(self, count: int) -> torch.Tensor:
        return torch.randperm(count, generator=self._generator, device=self._device)

    def values(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name.endswith("embed_tokens.weight"):
            table = self.normal(shape, 0, 1)
            table[:, self._order(shape[1])[:4]] *= 8
            return table
        if name.endswith(("dt_bias", "A_log")):
            # Both depend only on the head, so that a token's decay runs from 0.5 to 0.9999 over the heads.
            biases = torch.linspace(0, 2 * shape[0], shape[0], device=self._device).sin()
            ends = math.log10(-math.log(0.5)), math.log10(-math.log(0.9999))
            rates = torch.logspace(*ends, shape[0], device=self._device) / F.softplus(biases)
            return biases if name.endswith("dt_bias") else rates.log()
        if name.endswith("linear_attn.norm.weight"):
            return self.normal(shape, 1, 0.3)
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            return self.normal(shape, 1.5 - self._gain_offset, 0.5)
        if name.endswith("norm.weight") or "pre_fc_norm" in name:
            return self.normal(shape, 1 - self._gain_offset, 0.3)
        if name.endswith(("conv1d.weight", ".bias")):
            return self.normal(shape, 0, 0.5)
        return self.normal(shape, 0, (4 if name.endswith("o_proj.weight") else 1) / math.sqrt(shape[-1]))

    def tensors(self, spec: TensorSpec) -> dict[str, torch.Tensor]:
        values = self.values(spec.name, spec.shape)
        if spec.dtype != FP8:
            return {spec.name: values.to(spec.dtype).cpu()}
        largest = values.abs().max()
        blocks = (spec.shape[0] // FP8_BLOCK, spec.shape[1] // FP8_BLOCK)
        scales = largest / FP8_MAX * self.normal(blocks, 1, 0.3).clamp(0.4, 1.6)
        stored = (values / largest * FP8_MAX).to(FP8)
        return {spec.name: stored.cpu(), spec.name + SCALE_SUFFIX: scales.bfloat16().cpu()}


def write_random_checkpoint(
    config: Config,
    folder: Path,
    device: str = "cpu",
    splits_experts: bool = False,
    shard_bytes: int = 1 << 30,
    with_mtp: bool = False,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    shards: list[list[TensorSpec]] = []
    room = 0
    for spec in tensor_specs(config, splits_experts, with_mtp):
        if room <= 0:
            shards.append([])
            room = shard_bytes
        shards[-1].append(spec)
        room -= math.prod(spec.shape) * spec.dtype.itemsize

    draw = _TrainedLike(config, device, seed=0)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = (
            f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        )
        tensors = {name: tensor for spec in shard for name, tensor in draw.tensors(spec).items()}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    if len(shards) > 1:
        (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
