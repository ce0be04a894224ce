"""Pictures and clips that the tiny model can describe, and the parts of a message that carry them."""

import base64
import io
import subprocess
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

COLOURS = {"red": (220, 30, 30), "green": (30, 170, 50), "blue": (30, 60, 220), "black": (15, 15, 15)}
MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
DESCRIBE = "Describe the picture."
RED_CIRCLE = "A red circle at the top left."  # what draw() draws by default


def draw(
    colour: str = "red",
    shape: str = "circle",
    centre: tuple[float, float] = (0.27, 0.27),
    size: tuple[int, int] = (320, 256),
) -> Image.Image:
    picture = Image.new("RGB", size, "white")
    x, y, radius = centre[0] * size[0], centre[1] * size[1], 0.17 * min(size)
    pen = ImageDraw.Draw(picture)
    paint = pen.ellipse if shape == "circle" else pen.rectangle
    paint((x - radius, y - radius, x + radius, y + radius), COLOURS[colour])
    return picture


def draw_move(direction: str, num_frames: int) -> list[Image.Image]:
    """A blue square that moves."""
    dx, dy = MOVES[direction]
    steps = (0.5 * (i / max(num_frames - 1, 1) - 0.5) for i in range(num_frames))
    return [draw("blue", "square", (0.5 + dx * step, 0.5 + dy * step), (256, 256)) for step in steps]


def save(picture: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def write_clip(path: Path, frames: list[Image.Image], rate: float) -> Path:
    """An MP4 or a WebM file, by its name."""
    codec = ["libx264"] if path.suffix == ".mp4" else ["libvpx", "-b:v", "500k", "-deadline", "realtime"]
    size = "{}x{}".format(*frames[0].size)
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", str(rate), "-i", "-"]
    command = [
        "ffmpeg",
        "-v",
        "error",
        *source,
        "-c:v",
        *codec,
        "-threads",
        "1",
        "-pix_fmt",
        "yuv420p",
        str(path),
    ]
    subprocess.run(command, input=b"".join(frame.tobytes() for frame in frames), check=True)
    return path


def to_url(source: Any, kind: str = "image/png") -> str:
    """A string is a URL already. A picture, a file or bytes become a data URL."""
    if isinstance(source, str):
        return source
    if not isinstance(source, bytes):
        source = source.read_bytes() if isinstance(source, Path) else save(source)
    return f"data:{kind};base64,{base64.b64encode(source).decode()}"


def image_part(source: Any, **options: Any) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": to_url(source), **options}}


def video_part(source: Any, **options: Any) -> dict[str, Any]:
    return {"type": "video_url", "video_url": {"url": to_url(source, "video/mp4")}, **options}


def say(*parts: Any, role: str = "user") -> dict[str, Any]:
    """A message of parts, of which strings are text."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}


def screenshot(*parts: Any, key: str = "1") -> list[dict[str, Any]]:
    """A call, and its result."""
    call = {"id": key, "type": "function", "function": {"name": "screenshot", "arguments": "{}"}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [reply, say(*parts, role="tool") | {"tool_call_id": key}]
