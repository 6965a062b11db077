"""Copy weights between the state dicts of models that may have different classes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...errors import LabelsetsError


def copy_shared_weights(source: Mapping[str, Tensor], target: Mapping[str, Tensor], excluded: tuple[str, ...]) -> None:
    """Copy every entry of `target` whose name has no prefix in `excluded`. Raise LabelsetsError on a mismatch."""
    for name in (name for name in target if not name.startswith(excluded)):
        if name not in source or source[name].shape != target[name].shape:
            raise LabelsetsError(f"the --init run has another architecture ({name}); do not change model.* settings")
        target[name].copy_(source[name])


def copy_class_rows(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor, labels: Tensor) -> None:
    """Fill a layer whose row for each head and class is in `target_rows`. `labels` are the source's labels, or -1.

    Identical heads are copied. Otherwise a class gets the mean over the source heads that have it.
    """
    if torch.equal(source_rows, target_rows) and torch.equal(labels, torch.arange(len(labels))):
        target.copy_(source)
        return
    source, target = source.cpu().view(int(source_rows.max()) + 1, -1), target.view(int(target_rows.max()) + 1, -1)
    has_class = (source_rows[:, labels] >= 0) & (labels >= 0)
    means = (source[source_rows[:, labels]] * has_class[..., None]).sum(0) / has_class.sum(0).clamp(min=1)[:, None]
    heads, classes = ((target_rows >= 0) & has_class.any(0)).nonzero().T
    target[target_rows[heads, classes]] = means[classes].to(target)
