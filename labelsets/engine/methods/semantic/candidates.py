"""BoxSup's candidate masks for each box, computed from the image alone."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from PIL import Image

from ....errors import LabelsetsError
from ....utils.extras import require_extra
from ....utils.parallel import map_batches
from ...data.semantic import SemanticDataset
from ...runtime import distributed

MASK_SIZE, MARGIN = 40, 8  # the resolution of a candidate, which spans its box, and of the context around the box
SEGMENT_SCALES = (20, 60, 150)
INSIDE_FRACTIONS = (0.7, 0.97)  # a candidate is the segments that have this fraction of their pixels in the box
GRABCUT_ITERATIONS = 2

type Region = tuple[slice, slice]


def generate_candidates(dataset: SemanticDataset, method: str) -> np.ndarray:
    """Return packed masks [objects, K, S, S / 8]. K is 1 if `method` is "rectangles" or "grabcut"."""
    if method == "rectangles":
        return np.full((len(dataset.boxes), 1, MASK_SIZE, MASK_SIZE // 8), 255, np.uint8)
    with require_extra("train"):
        import cv2

    cv2.setNumThreads(0)  # the images are already processed in parallel
    local_rows = distributed.shard_by_rank(np.unique(dataset.objects.image[dataset.is_box_only]).tolist())
    local_chunks = map_batches(partial(_process_images, dataset, method), local_rows, 16, "Proposing masks")
    chunks = [chunk for rank_chunks in distributed.gather_objects(local_chunks) for chunk in rank_chunks]
    masks = {row: object_masks for chunk in chunks for row, object_masks in chunk.items()}
    candidates = np.zeros((len(dataset.boxes), *next(iter(masks.values())).shape), np.uint8)
    candidates[list(masks)] = list(masks.values())
    return candidates


def _process_images(dataset: SemanticDataset, method: str, rows: Sequence[int]) -> dict[int, np.ndarray]:
    masks = {}
    for row in rows:
        try:
            image = dataset.read_image(row).resize(dataset.sizes[row].tolist())
        except LabelsetsError:  # the loader reports the error and skips the image
            image = Image.new("RGB", dataset.sizes[row].tolist())
        for object_row in dataset.get_object_rows(row):
            if dataset.is_box_only[object_row]:
                crop = crop_with_margin(image, dataset.boxes[object_row])
                masks[object_row] = np.packbits(
                    propose_masks(*crop) if method == "boxsup" else [run_grabcut(*crop)], -1
                )
    return masks


def crop_with_margin(image: Image.Image, box: np.ndarray) -> tuple[np.ndarray, Region]:
    """Return a crop in which `box` is a square, with a margin up to the image border, and the box's region in it."""
    scale = (box[2:] - box[:2]).astype(float) / MASK_SIZE
    before = np.minimum(MARGIN, box[:2] // scale).astype(int)
    after = np.minimum(MARGIN, (image.size - box[2:]) // scale).astype(int)
    bounds = np.concatenate([box[:2] - before * scale, box[2:] + after * scale]).clip(0, image.size * 2)
    crop = image.resize((before + MASK_SIZE + after).tolist(), Image.Resampling.BILINEAR, tuple(bounds.tolist()))
    return np.array(crop), np.s_[before[1] : before[1] + MASK_SIZE, before[0] : before[0] + MASK_SIZE]


def run_grabcut(crop: np.ndarray, region: Region, initial_mask: np.ndarray | None = None) -> np.ndarray:
    """Segment the object in `region`, from `initial_mask` or the full box. A nearly empty result is discarded."""
    import cv2

    initial_mask = np.ones((MASK_SIZE, MASK_SIZE), bool) if initial_mask is None else initial_mask
    trimap = np.full(crop.shape[:2], cv2.GC_BGD, np.uint8)
    trimap[region] = np.where(initial_mask, cv2.GC_PR_FGD, cv2.GC_PR_BGD)
    if (trimap == cv2.GC_PR_FGD).all():  # the box fills the image, so there is no background sample
        return initial_mask
    cv2.setRNGSeed(0)
    background, foreground = np.zeros((2, 1, 65))
    cv2.grabCut(crop, trimap, (0, 0, 0, 0), background, foreground, GRABCUT_ITERATIONS, cv2.GC_INIT_WITH_MASK)
    mask = trimap[region] == cv2.GC_PR_FGD
    return mask if mask.mean() >= 0.15 else initial_mask


def propose_masks(crop: np.ndarray, region: Region) -> list[np.ndarray]:
    """Return GrabCut masks, unions of Felzenszwalb segments at several scales, and majority votes of those."""
    from skimage.segmentation import felzenszwalb

    ellipse = np.hypot(*(np.indices((MASK_SIZE, MASK_SIZE)) - (MASK_SIZE - 1) / 2)) <= MASK_SIZE / 2
    masks = [run_grabcut(crop, region), run_grabcut(crop, region, ellipse)]
    for scale in SEGMENT_SCALES:
        segments = felzenszwalb(crop, scale, sigma=0.5, min_size=12)
        areas, in_box = np.bincount(segments.ravel()), segments[region]
        inside, central = (np.bincount(ids.ravel(), minlength=len(areas)) / areas for ids in (in_box, in_box[ellipse]))
        masks += [(inside >= fraction)[in_box] for fraction in INSIDE_FRACTIONS] + [(central >= 0.7)[in_box]]
    votes = np.mean(masks, axis=0)
    return [*masks, votes > 0.5, votes > 0.7]
