from PIL import Image

from labelsets import Dataset
from labelsets.visualization.thumbnails import BoxOverlay, ThumbnailRenderer


def test_a_crop_stays_inside_its_image_and_its_overlays_are_relative_to_it(tmp_path):
    Image.new("RGB", (100, 60), "white").save(tmp_path / "a.png")
    dataset = Dataset.from_columns(
        name="a", classes=["cat"], file_name=["a.png"], width=100, height=60, image_root=tmp_path
    )
    box = [90, 0, 10, 8]  # in the corner, so the crop is the 32 pixels from (68, 0)
    thumbnail = ThumbnailRenderer(dataset, 160).render(0, [BoxOverlay(box, "red")], box)
    assert thumbnail.overlays[0].box == (68.75, 0, 31.25, 25)
