"""A frequency's last bit is multiplied by the position, so it is compared with transformers' own."""

import json
import os
import subprocess
import sys

from support.program import QWICK, ROOT

PROBE = QWICK.with_name("checkpoint_probe")
LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 64,
    "num_attention_heads": 32,
    "num_hidden_layers": 1,
    "vocab_size": 64,
    "max_position_embeddings": 131072,
}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 8.0}
TRAINED = {"original_max_position_embeddings": 8192}
NEXT = {
    "max_position_embeddings": 262144,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0}
YARN_SETTINGS = [
    {},
    {"factor": 3.3, "original_max_position_embeddings": 256},
    {"factor": None, "original_max_position_embeddings": 32768},
    {"truncate": False, "beta_fast": 16, "beta_slow": 2},
    {"truncate": False, "beta_fast": 4, "beta_slow": 4},
    {"attention_factor": 0.9, "beta_fast": 0},
    {"mscale": 0.7, "mscale_all_dim": 1.3},
    {"mscale": 0.7},
]
VARIANTS = [
    *({"rope_theta": 1e6, "head_dim": 128, "rope_scaling": YARN | more} for more in YARN_SETTINGS),
    *(
        {"model_type": "qwen3_next", "head_dim": 256, "rope_theta": base, "rope_scaling": YARN} | NEXT
        for base in (1e7, 5e6)
    ),
    {},
    {"rope_theta": 100000},
    {"rope_theta": 500000.0, "head_dim": 128, "rope_scaling": LLAMA3 | TRAINED},
    {"rope_parameters": LLAMA3 | TRAINED | {"rope_theta": 500000.0, "factor": 32.0}},
    {"rope_theta": 500000.0, "rope_scaling": LLAMA3 | {"factor": 3.0}},
]
REFERENCE = """
import sys
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRotaryEmbedding

for folder in sys.argv[1:]:
    config = AutoConfig.from_pretrained(folder).get_text_config()
    rope = Qwen3NextRotaryEmbedding if hasattr(config, "linear_key_head_dim") else LlamaRotaryEmbedding
    made = rope(config)
    print([*made.inv_freq.tolist(), torch.tensor(made.attention_scaling).item()])
"""


def test_every_bit_is_the_same(tmp_path):
    folders = [config.parent for config in ROOT.glob("tests/data/models/*/config.json")]
    for number, fields in enumerate(VARIANTS):
        folders.append(tmp_path / str(number))
        folders[-1].mkdir()
        (folders[-1] / "config.json").write_text(json.dumps(LLAMA | fields))
    # PyTorch's SIMD power function is now and then a last bit off, so it is told to use its plain one.
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    lines = subprocess.check_output([sys.executable, "-c", REFERENCE, *folders], env=environment, text=True)
    for folder, line in zip(folders, lines.splitlines(), strict=True):
        printed = subprocess.check_output([PROBE, "rope", folder], text=True)
        assert [float.fromhex(word) for word in printed.split()] == json.loads(line), folder
