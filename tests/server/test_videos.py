"""Clips and lists of frames: what the model sees of them, and their timestamps."""

import os
import re
import shutil

import pytest
from support.apis import API_NAMES, Api
from support.pictures import MOVES, draw, draw_move, image_part, say, to_url, video_part, write_clip
from support.server import CHAT, Server, user

DESCRIBE = "Describe the video."
GROUP = r"<([\d.]+) seconds><\|vision_start\|>(?:<\|video_pad\|>)+<\|vision_end\|>"


def frames_part(frames, **options):
    return {"type": "video", "video": [to_url(frame) for frame in frames], **options}


def timestamps(server, part, **fields):
    """Also checks that nothing wraps the series."""
    prompt = server.prompt([say(part, "End")], **fields)
    assert re.search(rf"user\n({GROUP})+End", prompt), prompt
    return [float(time) for time in re.findall(GROUP, prompt)]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Ten frames, at four a second."""
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", draw_move("down", 10), 4)


@pytest.mark.parametrize("suffix", ["mp4", "webm"])
def test_the_direction_of_movement(server, tmp_path, suffix):
    with Api(server, "chat") as api:
        for direction in MOVES:
            path = write_clip(tmp_path / f"{direction}.{suffix}", draw_move(direction, 30), 10)
            assert api.ask([say(video_part(path), DESCRIBE)]).content == f"A blue square moves {direction}."


@pytest.mark.parametrize("name", API_NAMES)
def test_every_api_takes_a_clip(server, clip, name):
    with Api(server, name, streams=True) as api:
        assert api.ask([say(video_part(clip), DESCRIBE)]).content == "A blue square moves down."


def test_lists_of_frames(server):
    with Api(server, "chat") as api:
        for direction in MOVES:
            part = frames_part(draw_move(direction, 6))
            assert api.ask([say(part, DESCRIBE)]).content == f"A blue square moves {direction}."
        joined = ",".join(to_url(frame).partition(",")[2] for frame in draw_move("up", 4))
        part = video_part(f"data:video/jpeg;base64,{joined}")
        assert api.ask([say(part, DESCRIBE)]).content == "A blue square moves up."


def test_a_clips_timestamps(server, clip):
    assert timestamps(server, video_part(clip)) == [0.2, 1.4, 2.2]  # frames 0, 2, 4, 7 and 9
    every_frame = [0.1, 0.6, 1.1, 1.6, 2.1]
    assert timestamps(server, video_part(clip, fps=4)) == every_frame
    assert timestamps(server, video_part(clip), mm_processor_kwargs={"fps": 4}) == every_frame
    four = {"video": {"num_frames": 4}}  # frames 0, 3, 6 and 9
    assert timestamps(server, video_part(clip), media_io_kwargs=four) == [0.4, 1.9]
    assert timestamps(server, video_part(clip, fps=4), media_io_kwargs=four) == every_frame
    flag = '{"video": {"num_frames": -1, "fps": 4}}'
    with Server("tiny", "--max-model-len", 512, "--media-io-kwargs", flag) as other:
        assert timestamps(other, video_part(clip)) == every_frame
        assert timestamps(other, video_part(clip, num_frames=4)) == [0.4, 1.9]


def test_a_lists_timestamps(server):
    assert timestamps(server, frames_part(draw_move("up", 4))) == [0.2, 1.2]
    assert timestamps(server, frames_part(draw_move("up", 5), fps=0.5)) == [1.0, 5.0, 8.0]


def test_a_parts_areas_are_those_of_one_frame(server):
    frames = draw_move("up", 1) * 4

    def tokens_of_a_pair(request=None, **options):
        prompt = server.prompt([say(frames_part(frames, **options))], mm_processor_kwargs=request)
        return prompt.count("<|video_pad|>") / len(re.findall(GROUP, prompt))

    assert tokens_of_a_pair() == tokens_of_a_pair(detail="low") == 64
    assert tokens_of_a_pair(max_pixels=128 * 128) == tokens_of_a_pair(total_pixels=2 * 128 * 128) == 16
    assert tokens_of_a_pair({"max_pixels": 4 * 128 * 128}) == 16
    assert tokens_of_a_pair(min_pixels=288 * 288, nframes=2) == 81


def test_a_video_is_scaled_to_fit_a_small_window():
    with Server("tiny", "--max-model-len", 180) as server:
        body = {"messages": [say(frames_part(draw_move("up", 8)))], "max_tokens": 1}
        assert server.post(CHAT, body)["usage"]["prompt_tokens"] > 4 * 16


def test_one_frame_and_a_length_that_is_overstated(server, tmp_path):
    still = write_clip(tmp_path / "still.mp4", draw_move("up", 1), 25)
    whole = write_clip(tmp_path / "whole.webm", draw_move("up", 100), 10).read_bytes()
    cut = whole[: len(whole) // 2]  # its header still says ten seconds
    assert timestamps(server, video_part(still)) == timestamps(server, frames_part([draw()])) == [0.0]
    assert 1 < timestamps(server, video_part(cut))[-1] < 8
    for part in (video_part(still), frames_part([draw()]), video_part(cut)):
        server.post(CHAT, {"messages": [say(part)], "max_tokens": 1})


def test_pictures_and_videos_are_numbered_apart(server, clip):
    message = say(video_part(clip), image_part(draw()), frames_part(draw_move("up", 2)))
    prompt = server.prompt([message], chat_template_kwargs={"add_vision_id": True})
    assert re.search(rf"\nVideo 1: ({GROUP}){{3}}Picture 1: \S+Video 2: {GROUP}<\|im_end", prompt)


def test_a_later_turn_probes_decodes_and_encodes_nothing(tmp_path):
    messages = [say(video_part(write_clip(tmp_path / "a.mp4", draw_move("left", 20), 10)), DESCRIBE)]
    runs = tmp_path / "runs"
    for name in ("ffprobe", "ffmpeg"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} >>"{runs}"\nexec "{shutil.which(name)}" "$@"\n')
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    with Server("tiny", "--max-model-len", 1024, PATH=path) as server, Api(server, "chat") as api:
        first = api.ask(messages)
        assert runs.read_text() == "ffprobe\nffmpeg\n"
        assert (
            api.ask([*messages, first.as_message(), *user("What colour was it?")]).content == "It was blue."
        )
        assert runs.read_text() == "ffprobe\nffmpeg\n"
        server.wait_for_log(r"(?s)2 of 2 pictures encoded.*0 of 2 pictures encoded")
