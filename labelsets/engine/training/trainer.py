"""The training loop."""

import logging
import time
import warnings
from collections.abc import Callable, Container, Generator, Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from threading import Event
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...errors import LabelsetsError
from ...utils.progress import show_progress
from ..data.batch import Batch
from ..methods.base import TrainingHook
from ..models.base import Model
from ..runs.directory import BEST_WEIGHTS_FILE, CHECKPOINT_FILE, WEIGHTS_FILE, add_prefix, write_tensors
from ..runtime import distributed
from ..runtime.cuda_graphs import CudaGraphRunner
from .checkpoint import TrainerState, load_checkpoint, save_checkpoint
from .optimizer import compute_lr_factor, create_optimizer
from .time_estimate import TimeEstimator

logger = logging.getLogger(__name__)

LOG_INTERVAL = 10  # steps
MAX_GRAPH_PIXELS = 2**22  # larger batches gain nothing from a CUDA graph
FP32_ADVICE = "start a new run with --set precision=fp32"

type Validator = Callable[[], tuple[list[dict[str, Any]], float]]  # returns log records and the model selection score


class LossModule(nn.Module):
    """Exposes `compute_losses` as `forward`, which DistributedDataParallel requires."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, method: TrainingHook[Any]) -> dict[str, Tensor]:
        return self.model.compute_losses(batch, method)


class Trainer:
    """Trains the model in the context of `method`, and writes its checkpoints and weights to `directory`."""

    def __init__(self, method: TrainingHook[Any], directory: Path) -> None:
        self.method, self.directory, context = method, directory, method.context
        self.config, self.model, self.sampler = context.config, context.model, context.sampler
        self.metrics, self.loader = context.metrics, context.runner.loader
        self.scaler = self.loader.device_config.create_scaler()
        self.optimizer = create_optimizer(self.model, self.config.optimizer, self.scaler.is_enabled())
        self.loss_module: nn.Module = LossModule(self.model)
        if distributed.get_world_size() > 1:
            # torch 2.11 lacks the newer name of `broadcast_buffers`.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                options: dict[str, Any] = {"broadcast_buffers": False, "gradient_as_bucket_view": True}
                self.loss_module = DistributedDataParallel(self.loss_module, **options)
        is_single_gpu = method.device.type == "cuda" and distributed.get_world_size() == 1
        use_graphs = (
            is_single_gpu and self.config.cuda_graphs and method.supports_cuda_graphs and not self.config.compile
        )
        self.graph_runner = CudaGraphRunner(self.forward_backward) if use_graphs else None
        # The metrics and image rows of each micro-batch since the last log record. They stay on the device until then.
        self.pending_metrics: list[tuple[dict[str, Tensor], Tensor]] = []
        self.state, self.interval_start = TrainerState(), time.perf_counter()

    def fit(self, validate: Validator, validation_epochs: Container[int]) -> None:
        checkpoint_path, step_count = self.directory / CHECKPOINT_FILE, self.sampler.step_count
        components = self.method, self.optimizer, self.scaler
        if checkpoint_path.exists():
            self.state = load_checkpoint(checkpoint_path, *components)
            logger.info("Resuming at step %d of %d", self.state.step, step_count)
        state, stop_event, status = self.state, Event(), ""
        self.metrics.open(state.step)
        self.model.train()
        estimator = TimeEstimator(self.sampler, self.model.backbone.cache_usage, state.step)
        self.interval_start = checkpoint_time = time.perf_counter()
        with (
            closing(self.metrics),
            closing(self.iter_micro_batches()) as batches,
            distributed.handle_stop_signals(stop_event.set),
            show_progress("Training", step_count, state.step) as advance,
        ):
            while state.step < step_count:
                self.train_step(batches)
                estimator.update(state.step)
                is_last = state.step == step_count
                is_epoch_end = state.step % self.sampler.steps_per_epoch == 0 or is_last
                is_due = time.perf_counter() - checkpoint_time >= 60 * self.config.checkpoint_minutes
                should_stop, should_save = distributed.reduce_any(
                    stop_event.is_set(), is_due and not distributed.get_rank()
                )
                should_log = state.step % LOG_INTERVAL == 0 or is_last
                if should_log or is_epoch_end or should_stop or should_save:
                    status = self.reduce_metrics(should_log)
                if is_epoch_end:
                    epoch = -(-state.step // self.sampler.steps_per_epoch)
                    self.end_epoch(epoch, validate if epoch in validation_epochs else None, status)
                if (should_stop or should_save) and not is_last:
                    distributed.run_on_main_process(lambda: save_checkpoint(checkpoint_path, state, *components))
                    checkpoint_time = time.perf_counter()
                    if should_stop:
                        raise LabelsetsError(f"stopped at step {state.step} of {step_count}; add --resume to continue")
                advance(1, status)
            self.metrics.write_record({"step": step_count, "training_seconds": round(state.seconds, 1)})
        self.graph_runner = None  # break a reference cycle, so that its GPU memory is freed immediately
        self.save_weights(WEIGHTS_FILE)
        distributed.run_on_main_process(lambda: checkpoint_path.unlink(missing_ok=True))

    def iter_micro_batches(self) -> Generator[Batch]:
        """Yield this rank's micro-batches of every remaining step."""
        local_count, rank = self.config.accumulate, distributed.get_rank()
        indices, count = range(rank * local_count, (rank + 1) * local_count), distributed.get_world_size() * local_count
        specs = (spec.get_micro_batch(i, count) for spec in self.sampler.iter_specs(self.state.step) for i in indices)
        yield from self.loader.iter_batches(self.method.collator, specs)

    def train_step(self, batches: Iterator[Batch]) -> None:
        """Take one optimizer step. Only a method's hooks may synchronize with the device."""
        config, micro_batch_count = self.config.optimizer, self.config.accumulate
        self.method.before_step(self.state.step)
        for index in range(micro_batch_count):
            batch = self.method.update_targets(next(batches))
            graph_runner = self.graph_runner if batch.images.shape[:3].numel() <= MAX_GRAPH_PIXELS else None
            skip_sync = isinstance(self.loss_module, DistributedDataParallel) and index < micro_batch_count - 1
            with self.loss_module.no_sync() if skip_sync else nullcontext():  # type: ignore[operator]
                self.pending_metrics.append(((graph_runner or self.forward_backward)(batch), batch.rows))
        self.scaler.unscale_(self.optimizer)
        if config.max_gradient_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), config.max_gradient_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * compute_lr_factor(self.state.step, self.sampler.step_count, config)
        self.scaler.step(self.optimizer)  # a fused optimizer skips a non-finite gradient with no host synchronization
        self.scaler.update()  # in place, so that CUDA graphs read the current scale
        self.optimizer.zero_grad(set_to_none=self.graph_runner is None)
        self.state.step += 1
        self.method.after_step()

    def forward_backward(self, batch: Batch) -> dict[str, Tensor]:
        """Accumulate the gradient of one micro-batch, and return its metrics."""
        with self.loader.device_config.autocast():
            metrics = self.loss_module(batch, self.method)
        metrics["loss"] = sum(value for name, value in metrics.items() if name.endswith("_loss"))
        self.scaler.scale(metrics["loss"] / self.config.accumulate).backward()
        return {name: value.detach() for name, value in metrics.items()}

    def reduce_metrics(self, should_log: bool) -> str:
        """Average the pending losses and sum the counts over all ranks. Return a status line."""
        local_values = torch.stack([torch.stack([v.float() for v in m.values()]) for m, _ in self.pending_metrics])
        values = distributed.gather_tensors(local_values[None]).transpose(0, 1).cpu()  # [micro-batches, ranks, metrics]
        self.ensure_finite(values)
        seconds = time.perf_counter() - self.interval_start
        speed = len(values) // self.config.accumulate * self.config.batch_size / seconds
        record = {
            name: round(column.mean().item(), 5) if name.endswith("loss") else int(column.sum())
            for name, column in zip(self.pending_metrics[0][0], values.unbind(-1), strict=True)
        }
        if self.scaler.is_enabled():
            record["loss_scale"] = self.scaler.get_scale()
        if should_log:
            record["lr"] = max(group["lr"] for group in self.optimizer.param_groups)
            self.metrics.write_record({"step": self.state.step, **record, "images_per_second": round(speed, 2)})
            self.pending_metrics.clear()
            self.state.seconds += seconds
            self.interval_start += seconds
        return f"loss {record['loss']:.3f}, {speed:.1f} images/s"

    def ensure_finite(self, values: Tensor) -> None:
        """Raise LabelsetsError if a loss in `values` [micro-batches, ranks, metrics] or the gradient is not finite."""
        if not values.isfinite().all():
            index, rank, _ = (~values.isfinite()).nonzero()[0].tolist()
            rows = distributed.gather_objects(self.pending_metrics[index][1].tolist())[rank]
            step = self.state.step - (len(values) - 1 - index) // self.config.accumulate
            paths = ", ".join(str(self.method.dataset.source.image_path(row)) for row in rows)
            advice = "if their labels are valid, lower optimizer.lr" + f", or {FP32_ADVICE}" * self.scaler.is_enabled()
            raise LabelsetsError(f"the loss is not finite at step {step}, on {paths}; {advice}")
        # The scaler skips every step whose gradient is not finite, so such a run would otherwise end untrained.
        if self.scaler.get_scale() < 1:
            raise LabelsetsError(
                f"the fp16 gradient is not finite even without loss scaling, by step {self.state.step}; "
                f"lower optimizer.lr, or {FP32_ADVICE}"
            )

    def end_epoch(self, epoch: int, validate: Validator | None, status: str) -> None:
        step, epoch_count = self.state.step, self.sampler.epoch_count
        if validate is not None:
            start_time = time.perf_counter()
            records, score = validate()
            for record in records:
                self.metrics.write_record({"step": step, "epoch": epoch, **record})
            if score > self.state.best_score:
                self.state.best_score = score
                self.save_weights(BEST_WEIGHTS_FILE)
            status += f", validation score {score:.3f}"
            self.interval_start += time.perf_counter() - start_time  # validation is not training time
        if validate is not None or epoch % -(-epoch_count // 12) == 0 or step == self.sampler.step_count:
            logger.info("Epoch %d of %d: %s", epoch, epoch_count, status)

    def save_weights(self, file_name: str) -> None:
        tensors = add_prefix(0, self.model.state_dict())
        distributed.run_on_main_process(lambda: write_tensors(self.directory / file_name, tensors))
