"""Video files and lists of frames, against transformers' processor and ffmpeg's own decoding."""

import base64
import os
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from media_probe import Probe, Refused, distance, patch_levels, processor_levels, saved, scene
from PIL import Image
from transformers import Qwen3VLProcessor, Qwen3VLVideoProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize
from transformers.video_utils import VideoMetadata

H264 = ("-c:v", "libx264", "-preset", "veryfast", "-pix_fmt", "yuv420p")
VP8 = ("-c:v", "libvpx", "-deadline", "realtime", "-b:v", "1M")
VP9 = ("-c:v", "libvpx-vp9", "-deadline", "realtime", "-pix_fmt", "yuv420p")
BITS = 12  # a numbered frame shows its number as this many stripes


@pytest.fixture(scope="module")
def probe():
    with Probe() as opened:
        yield opened


def ffmpeg(*arguments, stdin=b""):
    command = ["ffmpeg", "-loglevel", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout


def encode(path, frames, rate, *options):
    size = f"{frames.shape[2]}x{frames.shape[1]}"
    source = ("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", rate, "-i", "-")
    ffmpeg(*source, *options, "-threads", 1, path, stdin=frames.tobytes())
    return path


def decode(path, width, height):
    raw = ffmpeg("-i", path, "-pix_fmt", "rgb24", "-f", "rawvideo", "-")
    return np.frombuffer(raw, np.uint8).reshape(-1, height, width, 3).copy()


def numbered(numbers, width=96, height=64):
    stripes = np.array(numbers)[:, None] >> np.arange(width) * BITS // width & 1
    return np.broadcast_to(
        (255 * stripes).astype(np.uint8)[:, None, :, None], (len(stripes), height, width, 3)
    )


def numbers_of(media):
    middles = (2 * np.arange(BITS) + 1) * media.width // (2 * BITS)
    return ((media.frames[:, media.height // 2, middles, 1] > 127) << np.arange(BITS)).sum(1).tolist()


def make_processor(max_pixels=25_165_824):
    size = {"shortest_edge": 4096, "longest_edge": max_pixels}
    return Qwen3VLVideoProcessor(size=size, cap_pixels_per_frame=False)


def reference_sample(count, rate, **options):
    """Frame numbers, filled up to whole pairs, and the timestamps."""
    indices = make_processor().sample_frames(VideoMetadata(count, fps=rate), **options).tolist()
    indices += indices[-1:] * (len(indices) % 2)
    return indices, [
        f"<{time:.1f} seconds>" for time in Qwen3VLProcessor._calculate_timestamps(None, indices, rate)
    ]


def test_a_worked_example(probe, tmp_path):
    media = probe.video(encode(tmp_path / "a.mp4", numbered(range(10)), 4, *H264))
    assert numbers_of(media) == [0, 2, 4, 7, 9, 9]
    assert media.timestamps == ["<0.2 seconds>", "<1.4 seconds>", "<2.2 seconds>"]


@pytest.mark.parametrize(
    "name, codec, count, rate, options",
    [
        ("a.mp4", H264, 1, 30, {}),
        ("a.mp4", H264, 3, 1, {}),
        ("a.mp4", H264, 90, 30, {"num_frames": 7}),
        ("a.mp4", H264, 900, 25, {"fps": 24}),
        ("a.mp4", (*H264, "-movflags", "frag_keyframe+empty_moov"), 100, 24, {}),
        ("a.mov", ("-c:v", "libx265", "-x265-params", "log-level=0", "-pix_fmt", "yuv420p10le"), 60, 20, {}),
        ("a.mkv", H264, 200, 30000 / 1001, {"fps": 3.5}),
        ("a.webm", VP9, 120, 30, {}),
        ("a.webm", (*VP8, "-live", 1), 75, 15, {}),
        ("a.avi", H264, 80, 25, {}),
        ("a.ts", H264, 80, 25, {}),
        ("a.mpg", ("-q:v", 3), 80, 25, {}),
        ("a.flv", H264, 80, 25, {}),
        ("a.wmv", ("-g", 1), 80, 25, {}),
        ("a.gif", (), 30, 10, {}),
    ],
)
def test_frames_and_timestamps_are_those_of_transformers(probe, tmp_path, name, codec, count, rate, options):
    media = probe.video(encode(tmp_path / name, numbered(range(count)), rate, *codec), **options)
    assert (numbers_of(media), media.timestamps) == reference_sample(count, rate, **options)


@pytest.mark.parametrize(
    "size, max_pixels", [((322, 178), 25_165_824), ((320, 240), 150_000), ((40, 20), 99_999)]
)
def test_patches_equal_the_processors(probe, tmp_path, size, max_pixels):
    frames = np.stack([np.roll(scene(*size), 5 * i, 1) for i in range(14)])
    path = encode(tmp_path / "a.mp4", frames, 4, *H264, "-colorspace", "bt709")
    theirs = make_processor(max_pixels)(
        [decode(path, *size)], video_metadata=[VideoMetadata(14, fps=4)], return_tensors="np"
    )
    ours = probe.video(path, max_pixels=max_pixels)
    assert [len(ours.timestamps), 2 * ours.rows, 2 * ours.columns] == theirs["video_grid_thw"][0].tolist()
    assert distance(patch_levels(ours.frames), processor_levels(theirs["pixel_values_videos"])) == 0


def test_sizes_are_the_processors(probe):
    random = np.random.default_rng(0)
    for _ in range(150):
        width, height = np.exp(random.uniform(2.5, 7, 2)).astype(int).tolist()
        count, most = int(random.integers(2, 12)), int(random.choice([50_000, 294_912, 25_165_824]))
        ours = probe.frames(
            [saved(Image.new("1", (width, height)), "PNG")] * count, max_pixels=most, decodes=False
        )
        assert (ours.height, ours.width) == smart_resize(count, height, width, 2, 32, 4096, most)


@pytest.mark.parametrize(
    "matrix, turn",
    [
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),
        ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (1, 2))),
        ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
        ((0, 1, 1, 0), lambda frames: frames.swapaxes(1, 2)),
    ],
)
def test_a_phones_clip_comes_upright(probe, tmp_path, matrix, turn):
    path = encode(tmp_path / "a.mov", np.stack([scene(96, 64, seed) for seed in range(4)]), 2, *H264)
    upright = turn(decode(path, 96, 64))
    data = bytearray(path.read_bytes())
    at = data.index(b"tkhd") + 44
    a, b, c, d = (value << 16 for value in matrix)
    data[at : at + 20] = struct.pack(">5i", a, b, 0, c, d)
    path.write_bytes(data)
    assert distance(probe.video(path).frames, upright) == 0
    if a * d - b * c > 0:  # old versions of ffmpeg do not mirror
        played = decode(path, upright.shape[2], upright.shape[1])
        assert np.abs(played.astype(int) - upright).mean() < 3


@pytest.mark.parametrize("name, codec", [("a.mp4", H264), ("a.webm", VP8)])
def test_a_variable_rate_is_sampled_by_time(probe, tmp_path, name, codec):
    """Two seconds at 20 frames a second, a still of four, then two more."""
    kept = "select='lte(n,40)+gte(n,120)'"
    path = tmp_path / name
    ffmpeg(
        "-i", encode(tmp_path / "a.mkv", numbered(range(161)), 20, "-vf", kept, *codec), "-c", "copy", path
    )
    media = probe.video(path, num_frames=9)
    assert numbers_of(media) == [0, 20, 40, 40, 40, 40, 120, 140, 160, 160]
    assert media.timestamps == [f"<{time} seconds>" for time in (0.5, 2.5, 4.5, 6.5, 8.0)]
    assert probe.video(path, decodes=False).num_frames == 16


def test_a_trimmed_clip_starts_where_it_was_cut(probe, tmp_path):
    whole = encode(tmp_path / "a.mp4", numbered(range(100)), 10, *H264, "-sc_threshold", 0)
    ffmpeg("-ss", 6, "-i", whole, "-c", "copy", tmp_path / "cut.mp4")
    media = probe.video(tmp_path / "cut.mp4")
    indices, timestamps = reference_sample(40, 10)
    assert (numbers_of(media), media.timestamps) == ([60 + index for index in indices], timestamps)


@pytest.mark.parametrize("second_start", [0, 4])
def test_joined_parts_may_differ_in_size_and_clock(probe, tmp_path, second_start):
    codec = (*H264, "-bf", 0, "-output_ts_offset")
    first = encode(tmp_path / "a.ts", numbered(range(20)), 5, *codec, 0)
    second = encode(tmp_path / "b.ts", numbered(range(20, 40), 192, 96), 5, *codec, second_start)
    media = probe.video(first.read_bytes() + second.read_bytes(), num_frames=8)
    # The frame at the joint may be lost.
    assert distance(numbers_of(media), reference_sample(40, 5, num_frames=8)[0]) <= 1


@pytest.mark.parametrize(
    "name, codec", [("a.mp4", (*H264, "-bf", 0, "-movflags", "faststart")), ("a.webm", VP8)]
)
def test_a_header_may_overstate_the_length(probe, tmp_path, name, codec):
    data = encode(tmp_path / name, numbered(range(200)), 10, *codec).read_bytes()
    media = probe.video(data[: len(data) * 3 // 4])
    numbers = np.array(numbers_of(media))
    assert 60 < numbers[-1] < 180
    times = [float(text[1:].split()[0]) for text in media.timestamps]
    assert np.abs(times - numbers.reshape(-1, 2).mean(1) / 10).max() < 0.051


def test_sound_and_cover_art_are_passed_over(probe, tmp_path):
    clip = encode(tmp_path / "a.mp4", numbered(range(10)), 4, *H264)
    scene(64, 64).save(tmp_path / "cover.png")
    inputs = ("-f", "lavfi", "-i", "sine=d=1", "-i", tmp_path / "cover.png", "-i", clip)
    cover = ("-map", 0, "-map", 1, "-c:v", "copy", "-disposition:v:0", "attached_pic")
    ffmpeg(*inputs, *cover, "-map", 2, tmp_path / "all.mp4")
    assert numbers_of(probe.video(tmp_path / "all.mp4")) == [0, 2, 4, 7, 9, 9]
    ffmpeg(*inputs, *cover, tmp_path / "song.mp4")
    with pytest.raises(Refused, match="it has no frames"):
        probe.video(tmp_path / "song.mp4")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return encode(tmp_path_factory.mktemp("clip") / "a.mp4", numbered(range(40)), 4, *H264)


def test_a_corrupt_video_is_refused(probe, clip):
    data = clip.read_bytes()
    start, end = data.index(b"mdat") + 4, data.index(b"moov") - 4
    for bad in [
        b"no video at all",
        data[:end],
        data[:start] + bytes(end - start) + data[end:],
        data[: end - 400] + bytes(400) + data[end:],
    ]:
        with pytest.raises(Refused, match="the video is corrupt or cannot be decoded: [^@/]{10,}$"):
            probe.video(bad)


def test_a_vast_frame_is_refused(probe, tmp_path):
    data = bytearray(encode(tmp_path / "a.gif", numbered(range(3)), 1).read_bytes())
    for side in (9_000, 50_000):
        data[6:10] = struct.pack("<HH", side, side)
        with pytest.raises(Refused, match=f"{side} ?x ?{side}"):
            probe.video(bytes(data), decodes=False)


def test_a_playlist_opens_no_other_file(probe, tmp_path):
    other = encode(tmp_path / "other.ts", numbered(range(9)), 4, *H264)
    with pytest.raises(Refused):
        probe.video(f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{other}\n#EXT-X-ENDLIST\n".encode())
    with pytest.raises(Refused, match="must be MP4"):
        probe.video(f"ffconcat version 1.0\nfile {other}\n".encode())


def test_bad_options_are_refused(probe, clip):
    for options, cause in [
        ({"fps": 0}, "fps is 0"),
        ({"fps": 1e300}, "fps is 1e"),
        ({"num_frames": 0}, "num_frames is 0"),
        ({"fps": 1, "num_frames": 4}, "not both"),
    ]:
        with pytest.raises(Refused, match=cause):
            probe.video(clip, **options)


def test_the_digest_follows_the_sample(probe, clip):
    digests = [probe.video(clip, decodes=False, **options).digest for options in ({}, {"fps": 2}, {"fps": 1})]
    assert digests[0] == digests[1] != digests[2]


def test_without_ffmpeg_only_files_are_refused(clip, tmp_path):
    with Probe(PATH=tmp_path) as bare:
        with pytest.raises(Refused, match="needs ffmpeg.*'ffprobe'"):
            bare.video(clip)
        (tmp_path / "ffprobe").symlink_to(shutil.which("ffprobe"))
        with pytest.raises(Refused, match="needs ffmpeg.*'ffmpeg'"):
            bare.video(clip)
        assert bare.frames([saved(scene(64, 64), "PNG")]).num_frames == 2


def test_ffmpeg_is_confined_and_leaves_nothing_behind(clip, tmp_path):
    stand_in = tmp_path / "ffprobe"
    stand_in.write_text(
        f"#!/bin/sh\nsleep 0.1\necho $$ $(ulimit -d) $SECRET >{tmp_path}/seen\nexec sleep 60\n"
    )
    stand_in.chmod(0o755)
    with Probe(PATH=f"{tmp_path}:{os.environ['PATH']}", SECRET="key", TMPDIR=tmp_path) as probe:
        for fields, cause in (
            ({"ffmpeg_ms": 1000}, "more than the limit of 1 s"),
            ({"stop_after_ms": 1000}, "cancel"),
        ):
            with pytest.raises(Refused, match=cause):
                probe.video(clip, **fields)
            process, kilobytes = (tmp_path / "seen").read_text().split()
            assert int(kilobytes) == 4_000_000_000 // 1024
            assert not Path("/proc", process).exists()
    assert sorted(os.listdir(tmp_path)) == ["ffprobe", "seen"]


def test_a_list_of_frames(probe):
    files = [saved(Image.fromarray(numbered([i], 96 + 24 * i)[0]), ("JPEG", "PNG")[i % 2]) for i in range(5)]
    media = probe.frames(files, threads=3)
    assert (numbers_of(media), media.width) == ([0, 1, 2, 3, 4, 4], 96)
    assert media.timestamps == ["<0.2 seconds>", "<1.2 seconds>", "<2.0 seconds>"]
    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files)
    assert probe.video(url).digest == media.digest

    fewer = probe.frames(files, fps=0.5, num_frames=3)
    assert (numbers_of(fewer), fewer.timestamps) == ([0, 2, 4, 4], ["<2.0 seconds>", "<8.0 seconds>"])
    assert probe.frames(files[:1] * 1000, decodes=False).num_frames == 768
    for bad, cause in (([], "has 0 frames"), ([files[0], b"?"], "frame 2: the picture is of an unknown")):
        with pytest.raises(Refused, match=cause):
            probe.frames(bad)
    with pytest.raises(Refused, match="limit of 10000 frames"):
        probe.video("data:video/jpeg;base64," + "," * 1_000_000)
