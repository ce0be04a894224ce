"""YaRN against transformers, past the original window."""

import pytest
from parity_cases import DEVICE, assert_passes, hybrid, qwen3, qwq
from parity_check import Comparison, reference_device
from parity_modes import make_workload
from parity_reference import Reference
from parity_weights import text_part, write_random_checkpoint

WINDOW = 256
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": WINDOW}
CASES = {"qwq": qwq, "qwen3": qwen3, "hybrid": lambda: hybrid("Qwen3.5-9B", 2)}


def with_rope(config, changes):
    text = text_part(config)
    key = "rope_parameters" if "rope_parameters" in text else "rope_scaling"
    text[key] = (text.get(key) or {}) | changes
    text["max_position_embeddings"] = int(changes["factor"] * changes["original_max_position_embeddings"])
    return config


@pytest.mark.parametrize("case", CASES)
def test_past_the_original_window(case, tmp_path):
    folder, config = tmp_path / "model", with_rope(CASES[case](), YARN)
    write_random_checkpoint(config, folder, reference_device(DEVICE))
    comparison = Comparison(folder, config, DEVICE, make_workload(3 * WINDOW + 150), tmp_path)
    assert_passes(case, comparison.findings())

    faults = {
        "no scale": {"attention_factor": 1.0},
        "plain frequencies": {"factor": 1.0, "attention_factor": 1.138629},
        "ramp of the extended window": {"original_max_position_embeddings": 4 * WINDOW},
    }
    ratios = {}
    for name, fault in faults.items():
        reference = Reference(folder, with_rope(CASES[case](), YARN | fault), reference_device(DEVICE))
        faulty = reference.run(comparison.tokens, comparison.workload.sequences)
        ratios[name] = max(each.ratio for each in comparison.compare_logits(faulty))
    print({name: round(ratio, 1) for name, ratio in ratios.items()})
    assert [name for name, ratio in ratios.items() if not ratio > 2] == []
