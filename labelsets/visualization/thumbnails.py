"""Thumbnails of a dataset's images, to embed in a page."""

import base64
import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..data.dataset import Dataset
from ..errors import LabelsetsError
from ..images.io import read_image

log = logging.getLogger(__name__)

Box = Sequence[float]  # xywh


@dataclass(frozen=True)
class BoxOverlay:
    box: Box
    color: str
    text: str = ""
    is_dashed: bool = False


@dataclass(frozen=True)
class Thumbnail:
    uri: str  # a JPEG data URI
    aspect_ratio: float
    file_name: str
    overlays: list[BoxOverlay]  # with boxes in percent of the thumbnail's width and height


class ThumbnailRenderer:
    """Renders thumbnails of at most `max_size` pixels. An unreadable image gives None; the first logs a warning."""

    def __init__(self, dataset: Dataset, max_size: int) -> None:
        self.dataset, self.max_size, self._has_warned = dataset, max_size, False

    def render(self, row: int, overlays: Sequence[BoxOverlay], crop_box: Box | None = None) -> Thumbnail | None:
        """Return the full image `row`, or a square crop around `crop_box`."""
        declared_size = int(self.dataset.images.width[row]), int(self.dataset.images.height[row])
        try:
            image = read_image(self.dataset.image_path(row), declared_size)
        except LabelsetsError as error:
            if not self._has_warned:
                log.warning("Some images are omitted from the page: %s", error)
            self._has_warned = True
            return None
        if all(declared_size) and image.size != declared_size and max(declared_size) <= 4 * max(image.size):
            image = image.resize(declared_size)  # boxes are in the declared pixels
        left = top = 0
        if crop_box is not None:
            x, y, w, h = crop_box
            size = round(min(max(1.3 * max(w, h), 32), 1.1 * max(image.size)))
            left, top = _get_crop_start(x + w / 2, size, image.width), _get_crop_start(y + h / 2, size, image.height)
            image = image.crop((left, top, left + size, top + size))
        x_scale, y_scale = 100 / image.width, 100 / image.height
        scaled_overlays = [
            replace(overlay, box=((x - left) * x_scale, (y - top) * y_scale, w * x_scale, h * y_scale))
            for overlay in overlays
            for x, y, w, h in [overlay.box]
        ]
        image.thumbnail((self.max_size, self.max_size))
        image.info.clear()  # the page may be shared, so it must not contain the image's comments
        image.save(jpeg := io.BytesIO(), "JPEG", quality=80)
        uri = "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
        return Thumbnail(uri, y_scale / x_scale, str(self.dataset.images.file_name[row]), scaled_overlays)

    def crop_object(self, row: int, color: str, *, is_dashed: bool = False) -> Thumbnail | None:
        box = self.dataset.objects.box[row].tolist()
        return self.render(self.dataset.objects.image[row], [BoxOverlay(box, color, is_dashed=is_dashed)], box)


def _get_crop_start(center: float, crop_size: int, image_size: int) -> int:
    """Center a crop on `center` along one axis, then shift it to contain as much of the image as possible."""
    return round(min(max(center - crop_size / 2, min(0, image_size - crop_size)), max(0, image_size - crop_size)))
