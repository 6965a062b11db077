"""The marginal loss, with an EMA teacher that decides where each missing class is present and where it is absent.

Training C⁻ as background teaches a model to recognize each dataset's camera. Never doing so leaves it free to detect a
class everywhere in images that do not resemble that class's dataset.
"""

import logging
from collections import Counter
from copy import deepcopy
from dataclasses import replace
from itertools import compress
from statistics import median

import numpy as np
import torch
from torch import Tensor

from ...data.detections import Detections
from ...data.tables import rank_within_groups
from ...geometry.boxes import xywh_to_xyxy
from ...pseudo_labels.fusion import fuse_detections
from ...pseudo_labels.selection import Selection, select_pseudo_labels
from ...utils.messages import format_truncated_list
from ..data.batch import OBJECT, Batch, Targets
from ..data.sampler import TestTimeAugmentation
from ..models.base import Assignment, DetectionModel
from ..runs.directory import add_prefix, strip_prefix
from .base import Method, TrainingContext
from .baselines import compute_marginal_loss

logger = logging.getLogger(__name__)

EMA_INTERVAL = 4  # steps
FUSED_PASS_COUNT = 2  # the latest inference passes, whose detections are fused
MAX_PSEUDO_LABELS = 32  # per image, unless some image has more ground-truth objects
MAX_LOGGED_LABEL_SETS = 5  # metrics.jsonl has all
STATE_COLUMNS = ("image", "label", "box", "score")


class Teacher(Method):
    supports_cuda_graphs = True

    def __init__(self, context: TrainingContext[DetectionModel]) -> None:
        super().__init__(context)
        self.config, has_missing = context.config.teacher, not self.dataset.get_annotated().all()
        # If C⁻ is empty everywhere there is no teacher, and this is the baseline at the baseline's cost.
        self.ema_model = deepcopy(context.model).requires_grad_(False) if has_missing else None
        self.round_steps = [int(fraction * context.sampler.step_count) for fraction in self.config.rounds]
        self.passes: list[Detections] = []
        self.pseudo_targets: Targets | None = None  # [N, K], for every image, in original pixels
        self.label_sets = torch.tensor(self.dataset.aligned.images.label_set, device=self.device).long()
        self.is_absent: Tensor | None = None  # [label sets, C]

    def before_step(self, step: int) -> None:
        if self.ema_model is None or step > max(self.round_steps):
            return
        if step % EMA_INTERVAL == 0:
            self.update_ema_model(self.ema_model, step)
        if step in self.round_steps:
            config = self.context.config.input
            view = TestTimeAugmentation(median(config.scales), self.round_steps.index(step) % 2 == 0 and config.flip)
            detections = self.context.runner.detect_objects([self.ema_model], view, masks=False, min_score=0.05)
            self.passes = [*self.passes, detections][-FUSED_PASS_COUNT:]
            self.log_round(step, self.update_pseudo_labels())

    @torch.no_grad()
    def update_ema_model(self, ema_model: DetectionModel, step: int) -> None:
        horizon = min(self.config.horizon * self.context.sampler.step_count, step / 4)
        for average, parameter in zip(ema_model.parameters(), self.context.model.parameters(), strict=True):
            if parameter.requires_grad:
                average.lerp_(parameter, EMA_INTERVAL / max(horizon, EMA_INTERVAL))
        if self.context.config.model.weights == "random":  # only then does batch norm update its statistics
            for ema_buffer, buffer in zip(ema_model.buffers(), self.context.model.buffers(), strict=True):
                ema_buffer.copy_(buffer)

    def update_pseudo_labels(self) -> Selection:
        detections = fuse_detections(self.passes)
        selection = select_pseudo_labels(self.dataset.aligned, detections, self.config.doubt, self.config.cap)
        self.pseudo_targets = self.build_targets(selection.pseudo_labels)
        self.is_absent = torch.tensor(selection.is_absent, device=self.device)
        return selection

    def build_targets(self, pseudo_labels: Detections) -> Targets:
        pseudo_labels = pseudo_labels.select(np.lexsort((-pseudo_labels.score, pseudo_labels.image)))
        ranks = rank_within_groups(pseudo_labels.image)
        is_kept = ranks < max(MAX_PSEUDO_LABELS, int(np.diff(self.dataset.offsets).max()))
        pseudo_labels, ranks = pseudo_labels.select(is_kept), ranks[is_kept]
        max_targets = 1 << int(ranks.max(initial=0)).bit_length()  # a power of two, so that few CUDA graphs are needed
        ramp = min(self.config.doubt, self.config.threshold), self.config.threshold

        def scatter_rows(values: np.ndarray, dtype: torch.dtype) -> Tensor:
            table = torch.zeros(len(self.dataset), max_targets, *values.shape[1:], dtype=dtype)
            table[pseudo_labels.image, ranks] = torch.tensor(values, dtype=dtype)
            return table.to(self.device)

        return Targets(
            boxes=scatter_rows(xywh_to_xyxy(pseudo_labels.box), torch.float32),
            labels=scatter_rows(pseudo_labels.label, torch.long),
            roles=scatter_rows(np.full(len(ranks), OBJECT), torch.long),
            is_ground_truth=scatter_rows(np.zeros(len(ranks)), torch.bool),
            weights=scatter_rows(np.interp(pseudo_labels.score, ramp, (0, 1)), torch.float32),
        )

    def log_round(self, step: int, selection: Selection) -> None:
        names, evaluator, pseudo_labels = self.dataset.classes, self.context.evaluator, selection.pseudo_labels
        count, capped_names = len(pseudo_labels), list(compress(names, selection.is_capped))
        quality = evaluator(pseudo_labels) if evaluator else {}
        counts = Counter(names[label] for label in pseudo_labels.label.tolist())
        label_sets = zip(self.dataset.aligned.label_sets, selection.is_absent, strict=True)
        absent = {label_set.name: list(compress(names, mask)) for label_set, mask in label_sets if mask.any()}
        record = {"added": count, **quality, "held_back": capped_names, "by_class": counts, "absent": absent}
        self.context.metrics.write_record({"step": step, "teacher": record})
        summary = format_truncated_list([f"{number:,} {name}" for name, number in counts.most_common()]) or "none"
        scores = "".join(f", {name} {value:.2f}" for name, value in quality.items() if count)
        logger.info("Step %d: the teacher adds %s pseudo-labels (%s)%s", step, f"{count:,}", summary, scores)
        if capped_names:
            logger.info(
                "teacher.cap limits these classes to their best scores: %s", format_truncated_list(capped_names)
            )
        for name, absent_names in list(absent.items())[:MAX_LOGGED_LABEL_SETS]:
            logger.info("Not found in %s, and so background there: %s", name, format_truncated_list(absent_names))

    def update_targets(self, batch: Batch) -> Batch:
        if self.pseudo_targets is None or self.is_absent is None:
            return batch
        pseudo_targets = self.pseudo_targets.map(lambda column: column[batch.rows])
        if batch.rows.device.type == "cpu":
            used_count = max(1, int((pseudo_targets.roles > 0).sum(1).max()))
            pseudo_targets = pseudo_targets.map(lambda column: column[:, :used_count])
        pseudo_targets.boxes = batch.transform.apply_to_boxes(pseudo_targets.boxes)
        pseudo_targets.roles = pseudo_targets.roles * batch.is_readable[:, None]
        annotated = batch.annotated | self.is_absent[self.label_sets[batch.rows]]
        return replace(batch, annotated=annotated, targets=batch.targets.concatenate(pseudo_targets))

    def compute_class_loss(self, batch: Batch, assignment: Assignment, logits: Tensor) -> Tensor:
        cross_entropy = super().compute_class_loss(batch, assignment, logits)
        if self.ema_model is None:
            return cross_entropy
        marginal_loss = compute_marginal_loss(logits, batch.annotated)
        # An image may have a few missing objects, but most of it is background. So the samples that least resemble a
        # missing class are trained as background, and those that most do are spared.
        ranks = compute_relative_ranks((marginal_loss - cross_entropy).detach(), assignment.is_background)
        object_weights = batch.targets.weights.gather(1, assignment.target_indices)
        weights = torch.where(assignment.is_positive, object_weights, self.config.background_weight * ranks**2)
        return weights * cross_entropy + (1 - weights) * marginal_loss

    def state_dict(self) -> dict[str, Tensor]:
        state = {} if self.ema_model is None else add_prefix("average", self.ema_model.state_dict())
        for index, detections in enumerate(self.passes):
            state |= {f"look.{index}.{name}": torch.from_numpy(getattr(detections, name)) for name in STATE_COLUMNS}
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if self.ema_model is not None:
            self.ema_model.load_state_dict(strip_prefix("average", state))
        while tensors := strip_prefix(f"look.{len(self.passes)}", state):
            columns = {name: tensors[name].numpy() for name in STATE_COLUMNS}
            self.passes.append(Detections(classes=self.dataset.classes, masks=None, sources=(), **columns))
        if self.passes:
            self.update_pseudo_labels()


def compute_relative_ranks(values: Tensor, mask: Tensor) -> Tensor:
    """Return for each of `values` [B, R] the fraction of its row's entries in `mask` that are sorted before it."""
    ranks = values.masked_fill(~mask, torch.inf).argsort(stable=True).argsort()
    return ranks / mask.sum(1, keepdim=True).clamp(min=1)
