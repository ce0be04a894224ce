"""Sizes, patches and digests, against transformers' processor."""

import numpy as np
import pytest
from media_probe import Probe, Refused, distance, patch_levels, processor_levels, saved, scene
from PIL import Image
from transformers import Qwen2VLImageProcessor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

MIN_PIXELS, MAX_PIXELS = 65_536, 16_777_216


@pytest.fixture(scope="module")
def probe():
    with Probe() as opened:
        yield opened


def blank(width, height):
    return saved(Image.new("1", (width, height)), "PNG")


@pytest.mark.parametrize(
    "width, height, max_pixels",
    [
        (448, 448, MAX_PIXELS),
        (1920, 1080, MAX_PIXELS),
        (1280, 720, MAX_PIXELS),
        (1001, 777, MAX_PIXELS),
        (333, 640, MAX_PIXELS),
        (1, 1, MAX_PIXELS),
        (305, 30, MAX_PIXELS),
        (9, 1700, MAX_PIXELS),
        (2000, 1500, 1 << 20),
        (1777, 1301, MIN_PIXELS),
    ],
)
def test_patches_equal_the_processors(probe, width, height, max_pixels):
    picture = scene(width, height)
    processor = Qwen2VLImageProcessor(
        size={"shortest_edge": MIN_PIXELS, "longest_edge": max_pixels},
        patch_size=16,
        image_mean=0.5,
        image_std=0.5,
    )
    theirs = processor(picture, return_tensors="np")
    data = saved(picture, "PNG", compress_level=0)
    for instruction_set in ("", "avx2", "sse2"):
        ours = probe.picture(data, max_pixels=max_pixels, instruction_set=instruction_set)
        assert [1, 2 * ours.rows, 2 * ours.columns] == theirs["image_grid_thw"][0].tolist()
        assert distance(patch_levels(ours.frames.repeat(2, 0)), processor_levels(theirs["pixel_values"])) == 0


def test_sizes_are_the_processors(probe):
    random = np.random.default_rng(0)
    sizes = [(6000, 4000), (100, 100), (4096, 4096), (4113, 4096), (3200, 16), (720, 752)]
    sizes += np.exp(random.uniform(2.5, 7.7, (300, 2))).astype(int).tolist()
    for i, (width, height) in enumerate(sizes):
        least, most = [(MIN_PIXELS, MAX_PIXELS), (3_136, 200_704), (500_000, 1_003_520)][i % 3]
        ours = probe.picture(blank(width, height), min_pixels=least, max_pixels=most, decodes=False)
        assert (ours.height, ours.width) == smart_resize(height, width, 32, least, most)


@pytest.mark.parametrize("cap", [1, 7, 64, 1024])
def test_the_cap_on_tokens_always_holds(probe, cap):
    for size in [(1, 1), (305, 30), (6000, 30), (1, 65_535), (1920, 1080), (3000, 4000)]:
        ours = probe.picture(blank(*size), max_tokens=cap, min_pixels=2**62, max_pixels=2**62, decodes=False)
        assert cap / 4 < ours.rows * ours.columns <= cap  # rounding down takes under half of a side


def test_a_strip_is_padded_with_white(probe):
    padded = Image.new("RGB", (2000, 10), "white")
    padded.paste(scene(2000, 4))
    assert distance(probe.pixels(saved(scene(2000, 4), "PNG")), probe.pixels(saved(padded, "PNG"))) == 0


def test_bad_ranges_are_refused(probe):
    for field, value in (("min_pixels", -1), ("max_pixels", 0)):
        with pytest.raises(Refused, match=f"{field} is {value}"):
            probe.picture(blank(9, 9), **{field: value})


def test_the_digest_follows_the_content_and_the_size(probe, tmp_path):
    data, other = saved(scene(300, 300), "PNG"), saved(scene(300, 300, seed=1), "PNG")
    (tmp_path / "a.png").write_bytes(data)
    assert probe.picture(tmp_path / "a.png").digest == probe.picture(data, max_tokens=100).digest
    distinct = [
        probe.picture(data),
        probe.picture(other),
        probe.picture(data, max_tokens=64),
        probe.frames([data]),
        probe.frames([data, other]),
        probe.frames([other, data]),
    ]
    assert len({media.digest for media in distinct}) == len(distinct)
