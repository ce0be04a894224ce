"""Each quantised safetensors format against transformers, which is given the same weights dequantised."""

import re

import pytest
import torch
from parity_cases import DEVICE, assert_passes, hybrid, qwen3, qwq
from parity_check import Comparison, ParityError, find_model
from parity_modes import make_workload
from parity_weights import FP8, FP8_MATRIX, read_tensors, write_random_checkpoint
from quantized_files import Bytes, Groups, quantize, rewrite

CONTEXT = 200
OFFICIAL_GPTQ = re.compile(r"mlp\.(experts\.\d+\.)?(gate|up|down)_proj\.weight$").search
EVERY_PROJECTION = re.compile(r"_proj(_\w+)?\.weight$").search
EVERY_LINEAR = re.compile(r"(_proj(_\w+)?|lm_head)\.weight$").search
COMPRESSED = "compressed-tensors"


def dense():
    return hybrid("Qwen3.8-27B", 3)


def experts():
    return hybrid("Qwen3.6-35B-A3B", 2, num_experts=11)


def interleaved():
    return hybrid("Qwen3-Coder-Next", 2, num_experts=11)


CASES = {
    "gptq-official": (experts, Groups("gptq", zero_bias=0), OFFICIAL_GPTQ),
    "gptq-classic": (qwq, Groups("gptq", size=64, is_symmetric=False), FP8_MATRIX.search),
    "gptq-v2-8-bit-rows": (qwen3, Groups("gptq", 8, -1, False, zero_bias=0), FP8_MATRIX.search),
    "awq": (interleaved, Groups("awq", is_symmetric=False), EVERY_PROJECTION),
    "w4a16": (experts, Groups(COMPRESSED, size=32, scale_type=torch.bfloat16), FP8_MATRIX.search),
    "w4a16-asymmetric": (dense, Groups(COMPRESSED, is_symmetric=False), EVERY_LINEAR),
    "w8a8": (interleaved, Bytes(torch.int8), EVERY_LINEAR),
    "fp8-channel": (experts, Bytes(FP8), FP8_MATRIX.search),
    "fp8-tensor-static": (qwen3, Bytes(FP8, "tensor", torch.float32, True), FP8_MATRIX.search),
}


def write_plain(config, work):
    write_random_checkpoint(config, work / "plain", splits_experts=True)
    return work / "plain"


def compare(folder, config, work, **settings):
    return Comparison(folder, config, DEVICE, make_workload(CONTEXT), work, **settings).findings()


@pytest.mark.parametrize("case", CASES)
def test_stored_format(case, tmp_path):
    make_config, method, is_chosen = CASES[case]
    config = make_config()
    plain = write_plain(config, tmp_path)
    folder = quantize(plain, tmp_path / "model", method, is_chosen)
    originals = {name: values for name, values, _ in read_tensors(plain, "cpu", is_chosen)}
    unpacked = {name: values for name, values, _ in read_tensors(folder, "cpu", is_chosen)}
    for name, values in originals.items():
        assert 0 < (unpacked[name] - values).std() < 0.15 * values.std(), name
    assert_passes(case, compare(folder, config, tmp_path))


@pytest.mark.parametrize(
    ("name", "method"),
    [("w8a8", Bytes(torch.int8, scale_type=torch.float32)), ("fp8", Bytes(FP8, "block", torch.float32))],
)
def test_rounding_at_load(name, method, tmp_path):
    config = experts()
    write_random_checkpoint(config, tmp_path / "fused")

    def split_experts(tensor, values):
        if values.dim() < 3 or ".experts." not in tensor:
            return {tensor: values}
        prefix, kind = tensor.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        return {
            f"{prefix}.{index}.{part}.weight": rows.clone()
            for index, expert in enumerate(values)
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True)
        }

    rounded = quantize(
        rewrite(tmp_path / "fused", tmp_path / "split", split_experts), tmp_path / "model", method
    )
    assert_passes(name, compare(rounded, config, tmp_path, model=str(tmp_path / "fused"), quantization=name))


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        (Groups("gptq"), {"packing_format": "auto_round:auto_gptq", "sym": True}),
        (Groups("gptq", is_symmetric=False, zero_bias=0), {"packing_format": "auto_round", "sym": False}),
        (Groups("awq", is_symmetric=False), {"packing_format": "auto_round:auto_awq", "sym": False}),
        (
            Groups("gptq", 8, is_symmetric=False),
            {"packing_format": "auto_round:auto_gptq", "extra_config": {".*": {"bits": 8, "sym": False}}},
        ),
    ],
)
def test_auto_round(method, fields, tmp_path):
    config = qwen3()
    twin = quantize(write_plain(config, tmp_path), tmp_path / "twin", method)
    recipe = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "data_type": "int"} | fields
    own = rewrite(twin, tmp_path / "own", lambda name, each: {} if "g_idx" in name else {name: each}, recipe)
    assert_passes("auto-round", compare(twin, config, tmp_path, model=str(own)))


def test_a_wrong_zero_point_breaks_parity(tmp_path):
    config = qwen3()
    plain = write_plain(config, tmp_path)
    method = Groups("gptq", is_symmetric=False)
    classic = quantize(plain, tmp_path / "classic", method)
    mislabelled = method.config() | {"checkpoint_format": "gptq_v2"}
    wrong = rewrite(classic, tmp_path / "wrong", lambda name, values: {name: values}, mislabelled)
    assert min(each.ratio for each in compare(classic, config, tmp_path, model=str(wrong))) > 2


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("g_idx", lambda values: values.flip(0), "g_idx makes groups of columns that are not neighbours"),
        ("scales", lambda values: values.repeat(16, 1), "into groups of a multiple of 32"),
        ("qweight", lambda values: values[1:], "qweight has shape"),
        ("qzeros", lambda values: values.float(), "qzeros is F32, but must be I32"),
    ],
)
def test_wrong_groups_are_named(suffix, change, message, tmp_path, capfd):
    config = qwen3()
    sound = quantize(write_plain(config, tmp_path), tmp_path / "sound", Groups("gptq", is_symmetric=False))
    wrong = rewrite(
        sound, tmp_path / "wrong", lambda name, each: {name: change(each) if name.endswith(suffix) else each}
    )
    with pytest.raises(ParityError):
        find_model(str(wrong))
    assert message in capfd.readouterr().err


def test_the_empty_biases_of_autogptq_are_passed_over(tmp_path, capfd):
    sound = quantize(write_plain(qwq(), tmp_path), tmp_path / "sound", Groups("gptq"))

    def with_biases(value):
        def add(name, values):
            is_bare = name.endswith("scales") and not re.search(r"[qkv]_proj", name)
            return {name: values} | (
                {name.replace("scales", "bias"): torch.full_like(values[0], value)} if is_bare else {}
            )

        return str(rewrite(sound, tmp_path / str(value), add))

    find_model(with_biases(0))
    with pytest.raises(ParityError):
        find_model(with_biases(1))
    assert "does not explain the tensor" in capfd.readouterr().err
