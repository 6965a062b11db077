"""Decode and encode videos one frame at a time, with PyAV."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import LabelsetsError
from ..utils.extras import require_extra

VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv")
TIME_BASE = Fraction(1, 90_000)  # seconds per tick of a written video


@dataclass(frozen=True)
class Frame:
    image: Image.Image  # upright, as a player shows it
    seconds: float  # since the first frame


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()


def read_frames(path: Path) -> Generator[Frame]:
    """Yield the frames of the first video stream. Raise LabelsetsError if there is none, or one cannot be decoded."""
    with require_extra("video"):
        import av
    frame_count, start_time = 0, 0.0
    try:
        # A file can be a playlist, which must not make FFmpeg open a URL.
        with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}) as container:
            for stream in container.streams.video[:1]:
                for frame in container.decode(stream):
                    time = frame_count / float(stream.guessed_rate or 25) if frame.time is None else frame.time
                    start_time = start_time if frame_count else time
                    yield Frame(frame.to_image().rotate(frame.rotation, expand=True), time - start_time)
                    frame_count += 1
    except av.FFmpegError as error:
        raise LabelsetsError(f"{path}: cannot decode frame {frame_count} of the video: {error.strerror}") from error
    if not frame_count:
        raise LabelsetsError(f"{path}: has no video frames")


@contextmanager
def write_video(path: Path) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that appends a frame to an H.264 MP4 file, which has the size of the first frame."""
    with require_extra("video"):
        import av
    with av.open(str(path.absolute()), "w", "mp4") as container:
        stream: Any = container.add_stream("h264", time_base=TIME_BASE, options={"preset": "veryfast"})
        last_tick = -1

        def append_frame(frame: Frame) -> None:
            nonlocal last_tick
            if last_tick < 0:  # 4:2:0 chroma subsampling needs even lengths
                stream.width, stream.height = (length + length % 2 for length in frame.image.size)
            video_frame = av.VideoFrame.from_image(frame.image)
            last_tick = max(last_tick + 1, round(frame.seconds / TIME_BASE))  # timestamps must increase
            video_frame.pts, video_frame.time_base = last_tick, TIME_BASE
            container.mux(stream.encode(video_frame))

        yield append_frame
        container.mux(stream.encode())
