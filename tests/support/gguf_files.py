"""Turns a safetensors checkpoint into GGUF, with every change that llama.cpp's converter makes."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.torch import load_file

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_next": "qwen3next",
    "qwen3": "qwen3",
    "qwen2": "qwen2",
    "llama": "llama",
}
MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
HEAD = 128


def is_matrix(name: str, values: np.ndarray) -> bool:
    """The others stay F32. The name may be either format's."""
    is_router = "gate_inp" in name or name.endswith(("mlp.gate.weight", "expert_gate.weight"))
    return values.ndim > 1 and "conv1d" not in name and not is_router


@dataclass
class GgufModel:
    keys: dict[str, Any]
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    type_of: Callable[[str], Type] = lambda name: Type.BF16

    def only(self, is_kept: Callable[[str], Any]) -> "GgufModel":
        return replace(self, tensors={name: each for name, each in self.tensors.items() if is_kept(name)})

    def with_keys(self, changes: dict[str, Any]) -> "GgufModel":
        """None removes a key."""
        return replace(
            self, keys={key: each for key, each in (self.keys | changes).items() if each is not None}
        )

    def write(self, path: Path, **splitting: Any) -> Path:
        """Returns the only or first file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.keys["general.architecture"], **splitting)
        for key, value in self.keys.items():
            if key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            stored = self.type_of(name) if is_matrix(name, values) else Type.F32
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def tokenizer_keys(definition: dict[str, Any], splitter: str, size: int = 0) -> dict[str, Any]:
    """From a tokenizer.json."""
    tokens = {index: (text, 1) for text, index in definition["model"]["vocab"].items()}
    for token in definition["added_tokens"]:
        is_control = token["special"] or re.fullmatch(r"<\|.*\|>", token["content"])
        tokens[token["id"]] = (token["content"], 3 if is_control else 4)
    listed = [tokens.get(index, (f"[PAD{index}]", 5)) for index in range(max(size, max(tokens) + 1))]
    merges = definition["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": splitter,
        "tokenizer.ggml.tokens": [text for text, _ in listed],
        "tokenizer.ggml.token_type": [kind for _, kind in listed],
        "tokenizer.ggml.merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        "tokenizer.ggml.bos_token_id": definition["added_tokens"][0]["id"],
    }


def shape_keys(config: dict[str, Any], num_mtp_layers: int = 0) -> dict[str, Any]:
    text = config.get("text_config", config)
    architecture = ARCHITECTURES[config["model_type"].removesuffix("_text")]
    rope = text | (text.get("rope_parameters") or {}) | (text.get("rope_scaling") or {})
    head_size = text.get("head_dim", text["hidden_size"] // text["num_attention_heads"])
    keys = {
        "block_count": text["num_hidden_layers"] + num_mtp_layers,
        "nextn_predict_layers": num_mtp_layers or None,
        "vocab_size": text["vocab_size"],
        "context_length": text["max_position_embeddings"],
        "embedding_length": text["hidden_size"],
        "feed_forward_length": text.get("intermediate_size"),
        "attention.head_count": text["num_attention_heads"],
        "attention.head_count_kv": text["num_key_value_heads"],
        "attention.key_length": text.get("head_dim"),
        "attention.value_length": text.get("head_dim"),
        "attention.layer_norm_rms_epsilon": text["rms_norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
        "expert_count": text.get("num_experts"),
        "expert_used_count": text.get("num_experts_per_tok"),
        "expert_feed_forward_length": text.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": text.get("shared_expert_intermediate_size"),
    }
    if rope.get("rope_type") == "yarn":
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = "yarn", float(rope["factor"])
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if "linear_num_key_heads" in text:
        keys |= {
            "rope.dimension_count": head_size // 4,
            "rope.dimension_sections": [11, 11, 10, 0] if architecture != "qwen3next" else None,
            "ssm.conv_kernel": 4,
            "ssm.state_size": HEAD,
            "ssm.group_count": text["linear_num_key_heads"],
            "ssm.time_step_rank": text["linear_num_value_heads"],
            "ssm.inner_size": HEAD * text["linear_num_value_heads"],
        }
    named = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return {"general.architecture": architecture} | named


def _regroup(values: np.ndarray, outer: int, inner: int, axis: int = 0) -> np.ndarray:
    """Takes `outer` groups of `inner` pieces as `inner` groups of `outer`."""
    moved = np.moveaxis(values, axis, 0)
    pieces = moved.reshape(outer, inner, -1, *moved.shape[1:]).swapaxes(0, 1)
    return np.moveaxis(pieces.reshape(moved.shape), 0, axis)


def _convert_delta_rule(name: str, values: np.ndarray, text: dict[str, Any], cycles: bool) -> np.ndarray:
    key_heads = text["linear_num_key_heads"]
    ratio = text["linear_num_value_heads"] // key_heads
    values = -np.exp(values) if name.endswith("A_log") else values[:, 0] if "conv1d" in name else values
    if not cycles or name.endswith("norm.weight"):
        return values
    if "out_proj" in name:
        return _regroup(values, key_heads, ratio, axis=1)
    first = 2 * key_heads * HEAD if "conv1d" in name or "in_proj_qkv" in name else 0
    return np.concatenate([values[:first], _regroup(values[first:], key_heads, ratio)])


def _stack_experts(tensors: dict[str, np.ndarray], fuses: bool) -> None:
    for first in [name for name in tensors if ".experts.0." in name]:
        experts = []
        while (name := first.replace(".experts.0.", f".experts.{len(experts)}.")) in tensors:
            experts.append(tensors.pop(name))
        tensors[first.replace(".experts.0.", ".experts.")] = np.stack(experts)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        values = tensors.pop(name)
        if "gate_up" in name and not fuses:
            gate, up = (name.replace("gate_up", part) + ".weight" for part in ("gate", "up"))
            tensors[gate], tensors[up] = np.split(values, 2, axis=1)
        else:
            tensors[name + ".weight"] = values


def _split_qkvz(tensors: dict[str, np.ndarray], key_heads: int) -> None:
    for name in [name for name in tensors if "in_proj_qkvz" in name]:
        groups = tensors.pop(name)
        groups = groups.reshape(key_heads, -1, groups.shape[1])
        pieces = np.split(groups, [HEAD, 2 * HEAD, HEAD + groups.shape[1] // 2], axis=1)
        *qkv, z = (piece.reshape(-1, groups.shape[2]) for piece in pieces)
        tensors[name.replace("qkvz", "qkv")], tensors[name.replace("qkvz", "z")] = np.concatenate(qkv), z


def convert(folder: Path, fuses: bool = False) -> GgufModel:
    """The text model. `fuses` joins what only some files have joined."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    num_layers = text["num_hidden_layers"]
    tensors = {}
    for path in folder.glob("*.safetensors"):
        for name, values in load_file(path).items():
            name = name.replace("language_model.", "").replace("mtp.layers.0", f"model.layers.{num_layers}")
            name = re.sub(
                r"^mtp\.(\w+)", lambda part: f"model.layers.{num_layers}.{MTP_NAMES[part[1]]}", name
            )
            if "visual." not in name:
                tensors[name] = values.float().numpy()
    model = GgufModel(shape_keys(config, int(any("eh_proj" in name for name in tensors))))
    architecture = model.keys["general.architecture"]
    _stack_experts(tensors, fuses)
    if architecture == "qwen3next" and not fuses:
        _split_qkvz(tensors, text["linear_num_key_heads"])

    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    # The package lacks these for some architectures.
    names = gguf.get_tensor_name_map(known[architecture], num_layers + 1)
    unlisted = {
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_qkvz": "ssm_in",
        "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
        "shared_head.norm": "nextn.shared_head_norm",
    } | {name: f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm")}
    for name, values in sorted(tensors.items()):
        if "linear_attn" in name:
            values = _convert_delta_rule(name, values, text, architecture != "qwen3next")
        elif name.endswith("norm.weight") and "linear_num_key_heads" in text:
            values = values + 1
        elif architecture == "llama" and re.search(r"[qk]_proj", name):
            head_size = text["hidden_size"] // text["num_attention_heads"]
            values = _regroup(values.reshape(-1, head_size, values.shape[1]), 2, head_size // 2, 1).reshape(
                values.shape
            )
        elif name.endswith("shared_expert_gate.weight"):
            values = values[0]
        name = name.replace("dt_bias", "dt_proj.bias")
        parts = re.fullmatch(r"model\.layers\.(\d+)\.(.*)\.weight", name)
        if parts and parts[2] in unlisted:
            model.tensors[f"blk.{parts[1]}.{unlisted[parts[2]]}.weight"] = values
        else:
            own_name = names.get_name(name, (".weight", ".bias"))
            assert own_name, name
            model.tensors[own_name] = values
    for query in [name for name in model.tensors if fuses and ".attn_q." in name]:
        joined = [model.tensors.pop(query.replace("_q.", f"_{part}.")) for part in "qkv"]
        model.tensors[query.replace("_q.", "_qkv.")] = np.concatenate(joined)
    return model
