"""`predict` on a video file."""

import json
import sys
import tracemalloc

import numpy as np
import pytest
from cli_helpers import get_cli_error, run_cli
from PIL import Image

from labelsets.engine import predict_video
from labelsets.images.video import read_frames

av = pytest.importorskip("av")


def write_lossless_video(path, images, rotation=0):
    with av.open(path, "w") as container:
        stream = container.add_stream("png", 10, pix_fmt="rgb24", width=images[0].width, height=images[0].height)
        if rotation:
            stream.set_display_rotation(rotation)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


@pytest.fixture(scope="module")
def images(unseen):
    return [Image.open(unseen.image_path(row)).crop((0, 0, 127, 95)) for row in range(20)]


@pytest.mark.parametrize(("output", "stem"), [("out", "out/predictions"), ("out.json", "out")])
def test_each_frame_has_the_detections_of_its_image(detector, images, output, stem, tmp_path):
    path = write_lossless_video(tmp_path / "clip.mov", images)
    assert run_cli("predict", detector.directory, path, "--draw", "-o", tmp_path / output).exit_code == 0
    records = json.loads((tmp_path / f"{stem}.json").read_bytes())
    assert [(record["frame"], record["seconds"]) for record in records] == [(n, n / 10) for n in range(20)]
    for record, expected in zip(records, detector.predict(images), strict=True):
        assert [detection["category_name"] for detection in record["detections"]] == expected.names != []
        x, y, width, height = record["detections"][0]["bbox"]
        assert [x, y, x + width, y + height] == pytest.approx(expected.boxes[0], abs=0.05)
        assert record["detections"][0]["segmentation"]["size"] == [95, 127]
    drawn = list(read_frames(tmp_path / f"{stem}.mp4"))
    assert [frame.seconds for frame in drawn] == pytest.approx([n / 10 for n in range(20)])
    assert drawn[0].image.size == pytest.approx(expected.draw().size, abs=1)


def test_frames_of_a_rotated_video_are_upright(images, tmp_path):
    path = write_lossless_video(tmp_path / "portrait.mov", [images[0].rotate(-90, expand=True)], rotation=90)
    assert np.array_equal(next(read_frames(path)).image, images[0])


def test_memory_does_not_grow_with_the_frame_count(detector, images, tmp_path):
    peaks = []
    for index, frame_count in enumerate((32, 32, 192)):  # the first call fills caches
        path = write_lossless_video(tmp_path / f"{index}.mov", [images[0]] * frame_count)
        tracemalloc.start()
        predict_video(detector, path, tmp_path / f"{index}.json")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize("corrupt", [lambda data: b"text", lambda data: data[:20_000] + bytes(9000) + data[29_000:]])
def test_undecodable_video_is_an_error_and_writes_nothing(detector, images, corrupt, tmp_path):
    path = write_lossless_video(tmp_path / "clip.mov", images)
    path.write_bytes(corrupt(path.read_bytes()))
    assert "cannot decode" in get_cli_error("predict", detector.directory, path, "--draw", "-o", tmp_path / "out.json")
    assert [entry.name for entry in tmp_path.iterdir()] == ["clip.mov"]


def test_other_inputs_and_a_missing_extra_are_errors(detector, unseen, tmp_path, monkeypatch):
    arguments = "predict", detector.directory, tmp_path / "clip.mp4", "-o", tmp_path / "out"
    assert "only input" in get_cli_error(*arguments, unseen.image_path(0))
    assert "No such file" in get_cli_error(*arguments)
    monkeypatch.setitem(sys.modules, "av", None)
    assert "'video' extra" in get_cli_error(*arguments)
