"""Find faults that affect training or evaluation: corrupt images, wrong sizes, duplicates and validation leaks."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .data.dataset import Dataset, DatasetLike
from .data.validation import find_box_format_faults, find_ignored_classes
from .geometry.boxes import clip_boxes, xywh_to_xyxy
from .images.duplicates import compute_fingerprints, group_duplicates
from .loading.loader import load_each
from .utils.paths import StrPath
from .utils.progress import show_status

FAULTS = {
    "unreadable": "Missing or unreadable images",
    "wrong_size": "Images whose size differs from the declared size",
    "duplicate": "Duplicate images within a source",
    "duplicate_across": "Duplicate images across sources",
    "leak": "Training images that are also in the validation data",
    "repeated_box": "Duplicate boxes",
    "box_format": "Sources whose boxes are not x, y, width and height in pixels",
}
# Every command handles these, so they do not fail the check.
NOTICES = {
    "shared_file": "Files in several sources, which are merged into one image",
    "empty_box": "Boxes with no area or a NaN, skipped in training",
    "box_over_edge": "Boxes that extend beyond the image, clipped in training",
    "ignored_class": "Classes that have only ignore regions, which cannot be learned",
}
TITLES = FAULTS | NOTICES


@dataclass(frozen=True)
class Finding:
    kind: str  # a key of TITLES
    files: tuple[str, ...]
    detail: str = ""


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `check`. Each of `findings` is a fault, which fails the check, or a notice."""

    image_count: int
    findings: tuple[Finding, ...]

    def __repr__(self) -> str:
        notice_count = len(self.findings) - len(self.faults)
        return f"<Report: {self.image_count} images, {len(self.faults)} faults, {notice_count} notices>"

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind in FAULTS]

    def get_findings(self, kind: str) -> list[Finding]:
        """Return the findings of `kind`, such as "leak"."""
        return [finding for finding in self.findings if finding.kind == kind]

    def to_json(self) -> dict[str, Any]:
        """Return the document that `labelsets check --json` prints."""
        notices = [asdict(finding) for finding in self.findings if finding.kind in NOTICES]
        return {"images": self.image_count, "faults": list(map(asdict, self.faults)), "notices": notices}


@dataclass(frozen=True, slots=True)
class _ImageReference:
    path: Path
    source: tuple[int, int]  # the index of the dataset, and of the source in it
    source_name: str
    is_val: bool


@show_status("Checking")
def check(
    *datasets: DatasetLike, val: DatasetLike | Sequence[DatasetLike] = (), images: StrPath | None = None
) -> Report:
    """Decode every image and validate every box of the training `datasets` and the validation datasets `val`.

    Prefer paths, because `load` merges sources and repairs sizes, which removes some findings. `images` is the image
    directory for paths, as in `load`. Raise LabelsetsError if a path or its image directory cannot be read.
    """
    val_datasets = _load_unrepaired([val] if isinstance(val, Dataset | str | os.PathLike) else val, images, "val")
    train_datasets = _load_unrepaired(datasets, images, "train")
    references: dict[tuple[Path, tuple[int, int]], list[_ImageReference]] = {}
    findings: list[Finding] = []
    for index, dataset in enumerate(train_datasets + val_datasets):
        paths = [dataset.image_path(row) for row in range(len(dataset))]
        sizes, is_val = dataset.images.sizes.tolist(), index >= len(train_datasets)
        for path, size, source in zip(paths, sizes, dataset.images.source.tolist(), strict=True):
            reference = _ImageReference(path, (index, source), dataset.sources[source].name, is_val)
            references.setdefault((path, tuple(size)), []).append(reference)
        findings += _check_annotations(dataset, paths)

    fingerprints = compute_fingerprints([path for path, _ in references], [size for _, size in references])
    for (path, declared_size), fingerprint in zip(references, fingerprints, strict=True):
        if isinstance(fingerprint, str):
            findings.append(Finding("unreadable", (str(path),), fingerprint.removeprefix(f"{path}: ")))
        elif all(declared_size) and fingerprint.size != declared_size:
            detail = "declared {}×{}, but it is {}×{}".format(*declared_size, *fingerprint.size)
            findings.append(Finding("wrong_size", (str(path),), detail))

    by_file, groups = list(references.values()), group_duplicates(fingerprints)
    grouped = {index for group in groups for index in group}
    groups += [[index] for index in range(len(by_file)) if len(by_file[index]) > 1 and index not in grouped]
    for group in groups:
        findings += _classify_duplicates([reference for index in group for reference in by_file[index]])
    return Report(len({path for path, _ in references}), tuple(dict.fromkeys(findings)))


def _load_unrepaired(inputs: Sequence[DatasetLike], images: StrPath | None, role: str) -> list[Dataset]:
    paths = [item for item in inputs if not isinstance(item, Dataset)]
    loaded = load_each(*paths, images=images, role=role, repair_sizes=False) if paths else []
    return [item for item in inputs if isinstance(item, Dataset)] + loaded


def _classify_duplicates(copies: list[_ImageReference]) -> Iterator[Finding]:
    def make_finding(kind: str, references: list[_ImageReference]) -> Finding:
        sources = ", ".join(dict.fromkeys(reference.source_name for reference in references))
        return Finding(kind, tuple(dict.fromkeys(str(reference.path) for reference in references)), f"in {sources}")

    train, val = ([copy for copy in copies if copy.is_val == is_val] for is_val in (False, True))
    if train and val:
        yield make_finding("leak", copies)
    for subset in (train, val):
        if len({copy.source for copy in subset}) < len(subset):
            yield make_finding("duplicate", subset)
        elif len({os.path.normpath(copy.path) for copy in subset}) > 1:
            yield make_finding("duplicate_across", subset)
        elif len(subset) > 1 and subset is train:  # the validation parts of a split always share their images
            yield make_finding("shared_file", subset)


def _check_annotations(dataset: Dataset, paths: list[Path]) -> Iterator[Finding]:
    objects, boxes_xyxy = dataset.objects, xywh_to_xyxy(dataset.objects.box)
    clipped = clip_boxes(boxes_xyxy, dataset.images.sizes[objects.image])
    is_valid = np.isfinite(boxes_xyxy).all(axis=1) & (clipped[:, 2:] > clipped[:, :2]).all(axis=1)
    is_over_edge = is_valid & (np.abs(clipped - boxes_xyxy) > 1).any(axis=1)  # coordinates may be 0- or 1-based
    keys = np.column_stack([objects.image, objects.label, objects.crowd, objects.box])
    order, is_repeated = np.lexsort(keys.T), np.zeros(len(objects), bool)
    is_repeated[order[1:]] = (keys[order[1:]] == keys[order[:-1]]).all(axis=1)
    for kind, mask in (("repeated_box", is_repeated), ("empty_box", ~is_valid), ("box_over_edge", is_over_edge)):
        for row in np.flatnonzero(mask).tolist():
            box = ", ".join(f"{value:g}" for value in objects.box[row])
            yield Finding(kind, (str(paths[objects.image[row]]),), f"{dataset.classes[objects.label[row]]} at [{box}]")
    yield from (Finding("box_format", (origin,), detail) for origin, detail in find_box_format_faults(dataset))
    origins = tuple(dict.fromkeys(str(source.read_from or source.name) for source in dataset.sources))
    yield from (Finding("ignored_class", origins, name) for name in find_ignored_classes(dataset))
