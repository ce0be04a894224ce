"""Each GGUF type decodes to the very numbers that the `gguf` package gives."""

import subprocess

import gguf
import numpy as np
import pytest
from support.program import QWICK

TYPES = (
    "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K "
    "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS MXFP4"
)


@pytest.mark.parametrize("name", TYPES.split())
def test_random_blocks(name: str) -> None:
    """Every bit is random, so there are subnormal and infinite units, and every point of each codebook."""
    kind = gguf.GGMLQuantizationType[name]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(kind).integers(0, 256, (2**19 // block_values, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, kind).ravel()

    driver = QWICK.with_name("decode_driver")
    done = subprocess.run([driver, name], input=blocks.tobytes(), capture_output=True, check=True)
    type_id, values = done.stdout.split(b"\n", 1)
    actual = np.frombuffer(values, np.float32)

    assert int(type_id) == kind
    finite = np.isfinite(expected)
    assert finite.mean() > 0.9
    np.testing.assert_array_equal(np.isfinite(actual), finite)
    np.testing.assert_array_equal(actual[finite], expected[finite])
