"""The training configuration and its presets. The defaults follow section 5.2.1 of the thesis (docs/methods.md).

The comment on each field is its description in docs/settings.md; run docs/generate_settings.py after changing one.
"""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field
from msgspec.structs import replace

from ..errors import LabelsetsError

MAX_IMAGE_SIZE = 8192  # pixels
MAX_DETECTIONS = 10_000  # per image; the ceiling of `model.adaptive_limits`

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
Weight = Annotated[float, Meta(ge=0)]
Pixels = Annotated[int, Meta(ge=32, le=MAX_IMAGE_SIZE)]


class Section(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    pass


class InputConfig(Section, frozen=True):
    short_side: Pixels = 800  # The length in pixels to which the shorter edge of an image is resized.
    max_side: Pixels = 1333  # The maximum length of the longer edge, which scales with `short_side` unless set.
    # A detector's input grows for small objects, up to this mean pixel count, unless either length is set.
    adaptive_pixels: Natural = 0
    # Each training batch is also resized by one of these factors, sampled at random.
    scales: Annotated[tuple[Positive, ...], Meta(min_length=1)] = (1.0,)
    flip: bool = True  # Flip training images horizontally at random.
    # A detector on a small dataset also gets flips, and then scales, while all views total at most this many
    # megapixels, unless `flip` or `scales` is set.
    view_megapixels: Weight = 0.0
    stretch: bool = False  # Round the image size to a multiple of 32 instead of padding, so no compute is wasted.


class ModelConfig(Section, frozen=True):
    backbone: str = "resnet50.tv_in1k"  # The name of a timm model.
    weights: str = "pretrained"  # The initial backbone weights: `pretrained`, `random`, or the path of a weights file.
    frozen_stride: Natural = 4  # A pretrained backbone is frozen up to its feature map of this stride; 0 disables it.
    freeze_depthwise: bool = False  # Also freeze pretrained depthwise convolutions, whose gradient is slow on a CPU.
    strides: Annotated[tuple[Count, ...], Meta(min_length=1)] = (4, 8, 16, 32)  # The strides of the FPN levels.
    extra_level: bool = True  # Give the RPN one more level, at twice the last stride.
    channels: Count = 256  # The channel count of the FPN.
    anchor_scales: Annotated[tuple[Positive, ...], Meta(min_length=1)] = (8.0,)  # Anchor sizes, in FPN strides.
    anchor_ratios: Annotated[tuple[Positive, ...], Meta(min_length=1)] = (0.5, 1.0, 2.0)  # Anchor height over width.
    sampled_anchors: Count = 256  # The number of anchors sampled per image for the RPN loss.
    train_proposals: Count = 2000  # The proposal limit in training, per level before NMS and per image after it.
    test_proposals: Count = 1000  # The proposal limit at inference, per level before NMS and per image after it.
    sampled_rois: Count = 512  # The number of RoIs sampled per image for the box head loss.
    positive_share: Fraction = 0.25  # The maximum fraction of the sampled RoIs that are ground-truth positives.
    pool_size: Count = 7  # The RoIAlign output resolution of the box head.
    pool_cells: Positive = 14.0  # A RoI is pooled from the coarsest level on which it spans this many feature pixels.
    hidden: Count = 1024  # The width of the box head's fully connected layers.
    class_boxes: bool = True  # Regress a box for each class instead of one class-agnostic box.
    refine_boxes: bool = False  # Add a cascade stage that corrects each box, and scales its score by its expected IoU.
    min_score: Fraction = 0.05  # Detections with a lower score are discarded.
    max_detections: Count = 100  # The maximum number of detections per image.
    # Raise the proposal and detection limits to cover the densest image; off by default once a test limit is set.
    adaptive_limits: bool = True


class MaskConfig(Section, frozen=True):
    head: Literal["agnostic", "per-class", "transfer"] = "agnostic"  # The type of the mask head's last layer.
    depth: Count = 4  # The number of 3 × 3 convolutions in the mask head.
    channels: Count = 256  # The channel count of the mask head.
    pool_size: Count = 14  # The RoIAlign output resolution; masks are predicted at twice this resolution.
    rois: Count = 64  # The maximum number of RoIs per image that train the mask head.
    true_boxes: bool = False  # Train on ground-truth boxes instead of proposals, as Deep-MAC does.
    dice: Weight = 0.0  # The weight of the Dice loss, which is added to the cross-entropy.
    # Whether void pixels are ignored or trained as outside the object, which is how mask AP counts them.
    void: Literal["ignore", "outside"] = "ignore"
    repeats: Count = 1  # If under a fifth of the images have masks, each is sampled up to this many times per epoch.
    # The loss weight for box-only objects, whose mask must stay in the box and touch its edges.
    from_boxes: Weight = 0.0


class OptimizerConfig(Section, frozen=True):
    # The optimizer; SGD uses a momentum of 0.9, and SOAP is AdamW with a preconditioner, for small heads.
    name: Literal["sgd", "adamw", "soap"] = "sgd"
    lr: Positive = 0.0021  # The peak learning rate.
    backbone_lr_factor: Positive = 1.0  # The backbone's learning rate, as a multiple of `lr`.
    weight_decay: Weight = 1e-4  # The weight decay, which skips biases and normalization parameters.
    warmup_steps: Natural = 500  # The length of the linear warmup, limited to a quarter of the run.
    schedule: Literal["steps", "cosine"] = "steps"  # `steps` divides the rate by 10 at 4/6 and at 5/6 of the run.
    max_gradient_norm: Positive | None = None  # The norm to which gradients are clipped; `null` disables clipping.


class KnnConfig(Section, frozen=True):
    neighbours: Count = 5  # The number of nearest neighbors used to compute a class's distance threshold.
    queries: Count = 256  # A class's threshold is a median over at most this many of its objects.
    approximate: bool = False  # Search an inverted-file (IVF) index instead of an exact one.


class EpsMhcConfig(Section, frozen=True):
    epsilon: Fraction = 0.4  # The minimum objectness at which a background RoI's loss can be dropped.
    history: Count = 50  # A class's threshold is the mean of this many of its latest correct scores.


class TeacherConfig(Section, frozen=True):
    # The fractions of the run at which the teacher generates pseudo-labels for all images.
    rounds: Annotated[tuple[Fraction, ...], Meta(min_length=1)] = (0.35, 0.6)
    horizon: Fraction = 0.04  # The time constant of the teacher's weight average (EMA), as a fraction of the run.
    threshold: Fraction = 0.9  # The calibrated probability from which a pseudo-label has full weight.
    doubt: Fraction = 0.7  # The calibrated probability from which a detection is a pseudo-label, at first of weight 0.
    cap: Positive = 1.0  # Limits a class's pseudo-labels to this multiple of its instance rate in annotated images.
    # The weight of the background loss for the RoI of an image that least resembles a class in C⁻; 0 is `marginal`.
    background_weight: Fraction = 0.2


class SemanticConfig(Section, frozen=True):
    boxes: Literal["boxsup", "grabcut", "rectangles"] = "boxsup"  # The method that turns a box into a mask.
    best: Count = 5  # BoxSup samples one of this many lowest-cost candidate masks (k).
    network_weight: Weight = 3.0  # The weight of the model's loss in the cost of a BoxSup candidate (λ).
    refine_boxes: bool = False  # Let the model's predictions correct the masks derived from boxes.
    # Weights points and scribbles equally, by their `confidence` field, or by halving with each further one of a class.
    point_weights: Literal["uniform", "confidence", "order"] = "uniform"
    prior: Weight = 1.0  # The weight of the objectness loss.
    exclusion: Weight = 0.0  # The weight of the exclusion loss.
    affinity: Weight = 0.0  # The weight of the color-affinity loss.


class Config(Section, frozen=True):
    task: Literal["detection", "semantic"] = "detection"  # Object detection or semantic segmentation.
    method: str = "teacher"  # The method that handles the classes in C⁻.
    seed: Natural = 0  # The seed of weight initialization, batch order, augmentation and sampling.
    epochs: Count = 6  # The number of epochs; setting it also resets `min_steps` to 0.
    min_steps: Natural = 0  # A small dataset gets more epochs, until the run has this many steps.
    max_steps: Count | None = None  # A limit on the step count, to which the learning rate schedule is fitted.
    batch_size: Count = 1  # The number of images per optimizer step, over all devices.
    accumulate: Count = 1  # The number of micro-batches per step on each device; more of them use less memory.
    # Train only the mask head; `null` does so when adding masks to an `--init` run.
    freeze_detector: bool | None = None
    checkpoint_minutes: Annotated[float, Meta(ge=0)] = 10.0  # The interval between checkpoints.
    device: Literal["auto", "cpu", "cuda"] = "auto"  # `auto` selects CUDA if it is available.
    # `auto` is bf16 where the hardware supports it, and otherwise fp16 on a GPU and fp32 on a CPU.
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    compile: bool = False  # Compile the backbone and the heads with `torch.compile`.
    cuda_graphs: bool = False  # Replay small training steps as CUDA graphs, on a single GPU.
    workers: Natural | None = None  # The number of data loader processes; `null` derives it from the core count.
    # The disk limit for a frozen ViT's features, over all runs; further features are recomputed, and 0 stores none.
    cache_gigabytes: Weight = 20.0
    input: InputConfig = field(default_factory=InputConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    with_masks: bool = False  # Add an instance mask head to the detector.
    masks: MaskConfig = field(default_factory=MaskConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    knn: KnnConfig = field(default_factory=KnnConfig)
    eps_mhc: EpsMhcConfig = field(default_factory=EpsMhcConfig)
    semantic: SemanticConfig = field(default_factory=SemanticConfig)


REMOVED_TEACHER_KEYS = {"max_weight", "mistakes"}  # a stored run may have them; they affected only its training

# These keys affect how a run executes, not what it computes, so they may change on resume.
OPERATIONAL_KEYS = (
    "accumulate",
    "cache_gigabytes",
    "checkpoint_minutes",
    "compile",
    "cuda_graphs",
    "device",
    "input.adaptive_pixels",
    "input.view_megapixels",
    "workers",
    "model.adaptive_limits",
)


def make_thesis_config() -> Config:
    return Config()


def make_gpu_config() -> Config:
    return Config(
        epochs=12,
        min_steps=1500,
        batch_size=16,
        input=InputConfig(adaptive_pixels=1600 * 1200, scales=(0.8, 0.88, 0.96, 1.0)),
        model=ModelConfig(refine_boxes=True),
        optimizer=OptimizerConfig(lr=0.02, schedule="cosine", max_gradient_norm=35.0),
    )


def make_fast_config() -> Config:
    return Config(
        epochs=4,
        min_steps=1000,
        batch_size=8,
        # Training mostly at a lower resolution than inference is both faster and more accurate.
        input=InputConfig(
            short_side=256, max_side=365, adaptive_pixels=1024 * 768, scales=(0.63, 0.75, 0.875, 1.0), stretch=True
        ),
        model=ModelConfig(
            backbone="convnext_atto.d2_in1k",
            frozen_stride=8,
            freeze_depthwise=True,
            strides=(8, 16, 32),
            extra_level=False,
            channels=64,
            anchor_scales=(3.5, 5.5),
            sampled_anchors=64,
            train_proposals=200,
            test_proposals=100,
            sampled_rois=48,
            pool_size=5,
            pool_cells=4.0,
            hidden=512,
            class_boxes=False,
            min_score=0.01,
        ),
        masks=MaskConfig(depth=8, channels=64, rois=16, true_boxes=True, dice=1.0, void="outside", repeats=3),
        optimizer=OptimizerConfig(
            name="adamw", lr=1e-3, backbone_lr_factor=0.15, weight_decay=0.05, warmup_steps=100, schedule="cosine"
        ),
    )


def make_cpu_config() -> Config:
    """A frozen DINOv2. Its features are computed once per view, so only a small dataset is augmented."""
    fast_config = make_fast_config()
    return replace(
        fast_config,
        epochs=5,
        input=InputConfig(
            short_side=224, max_side=320, adaptive_pixels=768 * 576, flip=False, view_megapixels=160, stretch=True
        ),
        model=replace(
            fast_config.model,
            backbone="vit_small_patch14_dinov2.lvd142m",
            frozen_stride=32,
            freeze_depthwise=False,
            test_proposals=200,
            hidden=256,
            refine_boxes=True,
        ),
        optimizer=replace(fast_config.optimizer, name="soap", lr=3e-3, warmup_steps=50),
        semantic=SemanticConfig(prior=0.0),  # these features separate objects better than the prior does
    )


def make_demo_config() -> Config:
    """A randomly initialized model with under a million parameters, for synthetic shapes."""
    fast_config = make_fast_config()
    return replace(
        fast_config,
        epochs=12,
        min_steps=0,
        input=InputConfig(short_side=96, max_side=128, stretch=True),
        model=replace(
            fast_config.model,
            backbone="test_resnet",
            weights="random",
            strides=(8, 16),
            channels=32,
            anchor_scales=(2.5, 4.0),
            anchor_ratios=(1.0,),
            sampled_anchors=32,
            train_proposals=64,
            test_proposals=32,
            sampled_rois=32,
            hidden=128,
            max_detections=20,
        ),
        masks=MaskConfig(channels=32, depth=2, pool_size=7, rois=8),
        optimizer=replace(fast_config.optimizer, lr=4e-3, backbone_lr_factor=1.0, warmup_steps=30),
    )


PRESETS: dict[str, Callable[[], Config]] = {
    "cpu": make_cpu_config,
    "fast": make_fast_config,
    "gpu": make_gpu_config,
    "thesis": make_thesis_config,
    "demo": make_demo_config,
}


def flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert a nested mapping to the dotted keys that `--set` accepts."""
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        entries = flatten_mapping(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        if duplicate_keys := entries.keys() & flat.keys():
            raise LabelsetsError(f"the setting {min(duplicate_keys)} is given twice")
        flat |= entries
    return flat


def flatten_config(config: Config) -> dict[str, Any]:
    return flatten_mapping(msgspec.to_builtins(config))


def migrate_settings(settings: Any) -> Config:
    """Return the `Config` of a stored run's `settings`. Raise msgspec.ValidationError if they are invalid."""
    if isinstance(settings, dict) and isinstance(teacher := settings.get("teacher"), dict):
        settings = settings | {"teacher": {key: teacher[key] for key in teacher.keys() - REMOVED_TEACHER_KEYS}}
    return msgspec.convert(settings, Config)


def apply_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return `config` with the nested or dotted `overrides` applied and validated."""
    keys = flatten_config(config)
    document = msgspec.to_builtins(config)
    overrides = flatten_mapping(overrides)
    if overrides.keys() & {"model.max_detections", "model.test_proposals"}:
        overrides = {"model.adaptive_limits": False} | overrides
    if overrides.keys() & {"input.short_side", "input.max_side"}:
        overrides = {"input.adaptive_pixels": 0} | overrides
    if overrides.keys() & {"input.flip", "input.scales"}:
        overrides = {"input.view_megapixels": 0} | overrides
    for key, value in overrides.items():
        if key not in keys:
            similar = [name for name in keys if name.endswith(f".{key}")] or get_close_matches(key, keys, 1)
            raise LabelsetsError(f"unknown setting {key!r}" + (f"; did you mean {similar[0]}?" if similar else ""))
        section, _, name = key.rpartition(".")
        (document[section] if section else document)[name] = value
    try:
        updated = msgspec.convert(document, Config, strict=False)  # YAML parses 1e-3 as a string
    except msgspec.ValidationError as error:
        raise LabelsetsError(f"invalid setting: {str(error).replace('$.', '')}") from error
    if "input.short_side" in overrides and "input.max_side" not in overrides:  # the old max_side would cap the change
        max_side = round(config.input.max_side * updated.input.short_side / config.input.short_side)
        updated = replace(updated, input=replace(updated.input, max_side=min(max(max_side, 32), MAX_IMAGE_SIZE)))
    return updated


def get_size_overrides(image_size: int | None) -> dict[str, int]:
    """Return the overrides that resize the longer edge of every image to `image_size`."""
    if image_size is None:
        return {}
    return {"input.short_side": image_size, "input.max_side": image_size, "input.adaptive_pixels": 0}


def raise_limits(model: ModelConfig, object_count: int) -> ModelConfig:
    """Return `model` with enough proposals and detections for an image of `object_count` objects."""
    if not model.adaptive_limits:
        return model
    detection_count = min(object_count, MAX_DETECTIONS)
    return replace(
        model,
        max_detections=max(model.max_detections, detection_count),
        test_proposals=max(model.test_proposals, 2 * detection_count),
        train_proposals=max(model.train_proposals, 2 * detection_count),
    )
