"""Write a dataset for other tools, as COCO, LVIS, VOC or YOLO."""

import logging
from dataclasses import dataclass

from .data.dataset import DatasetLike, as_dataset
from .data.supervision import ensure_box_labels
from .data.validation import validate_geometry
from .errors import LabelsetsError
from .formats import OUTPUT_FORMATS
from .formats.export import Export
from .merge.concatenation import concatenate_datasets, unify_classes
from .utils.paths import StrPath, atomic_output
from .utils.progress import show_status

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConversionSummary:
    """The counts of what was written. The field names are the keys of `labelsets convert --json`."""

    images: int
    classes: int
    instances: int
    images_with_unknown_classes: int


@show_status("Converting")
def convert(
    dataset: DatasetLike,
    to: str,
    output_path: StrPath,
    *,
    val: DatasetLike | None = None,
    masks: bool = False,
    link: bool = False,
) -> ConversionSummary:
    """Write `dataset` to `output_path` in the format `to`: a "coco" or "lvis" file, or a "voc" or "yolo" directory.

    A directory also contains `val` as its validation subset, and segmentations if `masks` is set. Its images are
    copies, because some trainers rewrite them; with `link`, they are hard links where possible.

    Raise LabelsetsError if `to` is unknown, `output_path` exists, or the format cannot store the labels or `val`.
    """
    if (format_ := OUTPUT_FORMATS.get(to)) is None:
        raise LabelsetsError(f"cannot convert to '{to}'; choose from {', '.join(OUTPUT_FORMATS)}")
    subsets = [as_dataset(dataset)] if val is None else [as_dataset(dataset), as_dataset(val, role="val")]
    for subset in subsets if format_.requires_boxes else ():
        ensure_box_labels(subset, f"{to.upper()} output")
    subsets = list(map(validate_geometry, subsets))
    dataset = subsets[0]
    if format_.is_directory:
        with atomic_output(output_path, is_directory=True) as temporary_path:
            subset_rows = {"train": range(len(dataset))}
            if val is not None:
                dataset = concatenate_datasets(unify_classes(subsets))
                subset_rows["val"] = range(len(subsets[0]), len(dataset))
            instance_count = format_.write(Export(dataset, subset_rows, temporary_path, masks=masks, link=link))
    elif val is None:
        format_.write(dataset, output_path)
        instance_count = len(dataset.objects)
    else:
        raise LabelsetsError(f"{to.upper()} output contains one subset; convert the validation data to a second file")

    partial_count = int((~dataset.images.annotated).any_per_row().sum())
    if partial_count and not format_.exposes_coverage:
        log.warning(
            "%s of %s images have unknown classes, which were not annotated in them. Other %s tools treat such objects "
            "as background. To pseudo-label them first: labelsets complete DATA --model RUN -o complete.json",
            *(f"{partial_count:,}", f"{len(dataset):,}", to.upper()),
        )
    return ConversionSummary(len(dataset), len(dataset.classes), instance_count, partial_count)
