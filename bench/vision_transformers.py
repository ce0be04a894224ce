"""Times transformers in BF16 as vision_bench times qwick: from a JPEG file's bytes to embeddings.

python bench/vision_transformers.py tests/data/models/Qwen3.5-0.8B --size 448x448 1920x1080
"""

import argparse
import io
import time
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image


def draw_jpeg(width: int, height: int) -> bytes:
    """The same waves with grain as in vision_bench."""
    y, i = np.ogrid[:height, : 3 * width]
    waves = 112 + 100 * np.sin(i * 0.003 + y * 0.007 + i % 3)
    levels = waves.astype(np.uint8) + np.random.default_rng(0).integers(24, size=waves.shape, dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(levels.reshape(height, width, 3)).save(file, "JPEG", quality=90)
    return file.getvalue()


@torch.inference_mode()
def time_picture(jpeg: bytes, processor: Any, tower: Any) -> tuple[float, float, int]:
    """The seconds in all, those of the tower, and the tokens. The embeddings stay on the device."""
    start = time.perf_counter()
    inputs = processor(images=[Image.open(io.BytesIO(jpeg))], return_tensors="pt").to(tower.device)
    patches = inputs["pixel_values"].bfloat16()
    prepared = time.perf_counter()
    embeddings = tower(patches, inputs["image_grid_thw"]).pooler_output
    embeddings[0, 0].item()  # waits for the device
    end = time.perf_counter()
    return end - start, end - prepared, len(embeddings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="with a config.json")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", nargs="+", default=["448x448", "1920x1080", "4000x3000"])
    parser.add_argument("--max-picture-tokens", type=int, default=16384)
    parser.add_argument("--blocks", type=int, help="keep only this many of the tower's")
    parser.add_argument("--repeats", type=int, default=3, help="timings of which the median is shown")
    arguments = parser.parse_args()

    config = transformers.AutoConfig.from_pretrained(arguments.folder).vision_config
    config.depth = arguments.blocks or config.depth
    with torch.device(arguments.device):
        tower = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    # Without torchvision, transformers gives its processor on Pillow.
    processor = transformers.Qwen2VLImageProcessor(
        size={"shortest_edge": 65536, "longest_edge": 1024 * arguments.max_picture_tokens},
        patch_size=16,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    print(
        f"transformers {transformers.__version__}, {type(processor).__name__}, {config._attn_implementation}"
    )
    for size in arguments.size:
        jpeg = draw_jpeg(*map(int, size.split("x")))
        timings = sorted(time_picture(jpeg, processor, tower) for _ in range(arguments.repeats))
        total, in_tower, num_tokens = timings[len(timings) // 2]
        print(
            f"{size:>9}, {num_tokens:5} tokens: {total * 1e3:9.2f} ms; tower {in_tower * 1e3:.2f} ms",
            flush=True,
        )


if __name__ == "__main__":
    main()
