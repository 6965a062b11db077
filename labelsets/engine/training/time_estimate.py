"""Estimate the duration of a run from its first steps."""

import logging
import time

from ..data.sampler import BatchSampler
from ..models.backbones.feature_cache import CacheUsage

logger = logging.getLogger(__name__)

WARMUP_STEPS, MIN_STEPS, MIN_SECONDS = 3, 3, 10  # the steps that are not measured, and the minimum measurement


class TimeEstimator:
    """Logs one estimate. `usage` is the backbone's, because cached features are computed in the first epoch only."""

    def __init__(self, sampler: BatchSampler, usage: CacheUsage, first_step: int) -> None:
        self.sampler, self.usage, self.start_step = sampler, usage, first_step + WARMUP_STEPS
        self.start_time: float | None = None

    def update(self, step: int) -> None:
        """Call this after each step, with the number of completed steps."""
        if step == self.start_step:
            self.start_time, self.usage.miss_seconds, self.usage.byte_count = time.perf_counter(), 0, 0
        if self.start_time is None or step < self.start_step + MIN_STEPS:
            return
        if (elapsed := time.perf_counter() - self.start_time) >= MIN_SECONDS:
            self.start_time = None
            if (minutes := self.estimate_remaining_seconds(step, elapsed) / 60) >= 1:
                duration = f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:.1f} h"
                logger.info("Estimated training time: %s, without validation", duration)

    def estimate_remaining_seconds(self, step: int, elapsed: float) -> float:
        sampler, usage, measured_steps = self.sampler, self.usage, step - self.start_step
        filling_steps = sampler.steps_per_epoch * len(sampler.config.input.scales) * (1 + sampler.config.input.flip)
        cached_fraction = min(1, usage.max_bytes / max(1, usage.byte_count / measured_steps * filling_steps))
        hit_steps = cached_fraction * max(0, sampler.step_count - max(step, filling_steps))
        miss_seconds = usage.miss_seconds * hit_steps
        return (elapsed * (sampler.step_count - step) - miss_seconds) / measured_steps
