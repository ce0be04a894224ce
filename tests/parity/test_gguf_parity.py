"""GGUF files of every architecture against transformers on the checkpoint that they came from."""

import re
from dataclasses import replace

import gguf
import pytest
import torch
from parity_cases import DEVICE, LLAMA, LLAMA3_ROPE, assert_passes, hybrid, qwen3, qwq
from parity_check import Comparison
from parity_drafts import DraftComparison
from parity_modes import make_workload
from parity_weights import empty_model, write_random_checkpoint
from quantized_files import rewrite
from support.gguf_files import Type, convert, is_matrix

CONTEXT = 200
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}

CASES = {
    "qwen35-ratio3-tied": lambda: hybrid("Qwen3.5-4B", 3),
    "qwen35moe-ratio3-205-experts": lambda: hybrid(
        "Qwen3.6-35B-A3B", 3, num_experts=205, moe_intermediate_size=64, shared_expert_intermediate_size=64
    ),
    "qwen35moe-fused": lambda: hybrid("Qwen3.8-2.4T-A95B", 2, num_experts=12),
    "qwen3next-ratio3": lambda: hybrid("Qwen3-Coder-Next", 3, num_experts=12),
    "qwen3next-fused": lambda: hybrid("Qwen3-Coder-Next", 2, num_experts=12),
    "qwen3-tied": qwen3,
    "qwen2-yarn-fused": lambda: qwq(rope_scaling=YARN),
    "llama-tied": lambda: LLAMA,
}


def compare(folder, config, path, work):
    return Comparison(folder, config, DEVICE, make_workload(CONTEXT), work, model=str(path)).findings()


@pytest.mark.parametrize("case", CASES)
def test_architecture(case, tmp_path):
    config = CASES[case]()
    write_random_checkpoint(config, tmp_path / "model")
    path = convert(tmp_path / "model", fuses="fused" in case).write(tmp_path / "model.gguf")
    assert_passes(case, compare(tmp_path / "model", config, path, tmp_path))


def test_llama3_divides_its_frequencies(tmp_path):
    config = LLAMA | {"rope_scaling": LLAMA3_ROPE}
    write_random_checkpoint(config, tmp_path / "model")
    model = convert(tmp_path / "model")
    plain, scaled = (empty_model(each, "cpu").model.rotary_emb.inv_freq for each in (LLAMA, config))
    model.tensors["rope_freqs.weight"] = (plain / scaled).numpy()
    assert_passes(
        "llama3", compare(tmp_path / "model", config, model.write(tmp_path / "model.gguf"), tmp_path)
    )


def type_of(name):
    """By either format's name. Gate and up differ, as do the parts of a mixer's input."""
    if re.search(r"gate_proj|ffn_gate|in_proj_z|attn_gate|k_proj|attn_k", name):
        return Type.Q4_0
    return Type.Q5_1 if re.search(r"down|embed_tokens|token_embd", name) else Type.Q8_0


@pytest.mark.parametrize("case", ["qwen35moe", "llama"])
def test_mixed_types_in_shards(case, tmp_path):
    config = LLAMA if case == "llama" else hybrid("Qwen3.6-35B-A3B", 3, num_experts=11)
    write_random_checkpoint(config, tmp_path / "plain", splits_experts=True)
    model = replace(convert(tmp_path / "plain"), type_of=type_of)
    path = model.write(tmp_path / "model.gguf", split_max_tensors=20, small_first_shard=True)

    def dequantised(name, values):
        if not is_matrix(name, values.float().numpy()):
            return {name: values}
        rounded = gguf.dequantize(gguf.quantize(values.float().numpy(), type_of(name)), type_of(name))
        # A scale tells the reference that these are integers.
        return {name: torch.from_numpy(rounded), name + "_scale": torch.ones(1)}

    assert_passes(
        case, compare(rewrite(tmp_path / "plain", tmp_path / "model", dequantised), config, path, tmp_path)
    )


@pytest.mark.parametrize("place", ["inside", "beside"])
def test_mtp_layer(place, tmp_path):
    config = hybrid("Qwen3.5-35B-A3B", 3, num_experts=11) if place == "inside" else hybrid("Qwen3.5-4B", 2)
    write_random_checkpoint(config, tmp_path / "model", with_mtp=True)
    model = convert(tmp_path / "model")
    if place == "beside":
        model.only(lambda name: not re.match(r"blk\.[0-3]\.", name)).write(tmp_path / "mtp-model.gguf")
        model = model.only(lambda name: not name.startswith("blk.4."))
        model = model.with_keys({"qwen35.block_count": 4, "qwen35.nextn_predict_layers": None})
    path = model.write(tmp_path / "model.gguf")
    assert_passes(
        place, DraftComparison(tmp_path / "model", config, DEVICE, tmp_path, model=str(path)).findings()
    )


def test_value_heads_left_in_their_order_break_parity(tmp_path, monkeypatch):
    config = hybrid("Qwen3.5-4B", 3)
    write_random_checkpoint(config, tmp_path / "model")
    monkeypatch.setattr("support.gguf_files._regroup", lambda values, *_, **__: values)
    path = convert(tmp_path / "model").write(tmp_path / "model.gguf")
    assert min(each.ratio for each in compare(tmp_path / "model", config, path, tmp_path)) > 2
