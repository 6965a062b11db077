"""Run a detector on a video, in memory that does not depend on the video's length."""

from contextlib import ExitStack, closing
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec

from ...data.detections import DEFAULT_MIN_SCORE
from ...geometry.boxes import xyxy_to_xywh
from ...images.video import Frame, read_frames, write_video
from ...predictions import Prediction
from ...utils.paths import StrPath, atomic_output
from ...utils.progress import show_progress
from .detector import Detector

FRAMES_PER_BATCH = 16


def predict_video(
    detector: Detector, path: StrPath, output_path: StrPath, *, draw: bool = False, min_score: float = DEFAULT_MIN_SCORE
) -> int:
    """Write a JSON list with the detections in each frame of the video at `path`. Return the detection count.

    `output_path` is a `.json` file, in which case `draw` writes an `.mp4` file beside it, or a directory for
    `predictions.json` and `predictions.mp4`. Raise LabelsetsError if an output exists or the video cannot be decoded.
    """
    output_path, is_file = Path(output_path), Path(output_path).suffix.lower() == ".json"
    with ExitStack() as stack:
        temporary_path = stack.enter_context(atomic_output(output_path, is_directory=not is_file))
        json_path = temporary_path if is_file else temporary_path / "predictions.json"
        video_path = json_path.with_suffix(".mp4")
        if draw and is_file:
            video_path = stack.enter_context(atomic_output(output_path.with_suffix(".mp4")))
        append_frame = stack.enter_context(write_video(video_path)) if draw else None
        file, frames = stack.enter_context(json_path.open("wb")), stack.enter_context(closing(read_frames(Path(path))))
        advance, frame_count, detection_count = stack.enter_context(show_progress("Frames", None)), 0, 0
        for batch in batched(frames, FRAMES_PER_BATCH, strict=False):
            predictions = detector.predict([frame.image for frame in batch], min_score=min_score)
            for frame, prediction in zip(batch, predictions, strict=True):
                record = {
                    "frame": frame_count,
                    "seconds": round(frame.seconds, 6),
                    "detections": _to_records(prediction),
                }
                file.write((b",\n" if frame_count else b"[\n") + msgspec.json.encode(record))
                if append_frame is not None:
                    append_frame(Frame(prediction.draw(), frame.seconds))
                frame_count, detection_count = frame_count + 1, detection_count + len(prediction)
            advance(len(batch))
        file.write(b"\n]\n")
    return detection_count


def _to_records(prediction: Prediction) -> list[dict[str, Any]]:
    boxes, scores = xyxy_to_xywh(prediction.boxes).astype(float).round(2), prediction.scores.astype(float).round(4)
    columns = {"category_name": prediction.names, "score": scores.tolist(), "bbox": boxes.tolist()}
    columns |= {} if prediction.rles is None else {"segmentation": list(prediction.rles)}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
