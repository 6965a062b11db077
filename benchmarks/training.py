"""Compare training and inference speed with torchvision's Faster R-CNN and Mask R-CNN, in the thesis' configuration.

    python benchmarks/training.py coco/annotations/instances_val2017.json [--batch 16 --steps 100]

Both use a ResNet-50 FPN with the same pretrained weights, 800 px, 512 RoIs, channels-last, and bf16 if the machine
supports it. They process the same images, each in a separate process. labelsets reads the images from disk, while
torchvision receives them decoded and on the device.
The heads are untrained, so in inference each passes its top 1,000 candidates per image to NMS, and keeps 100.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import batched, cycle, islice
from pathlib import Path

import numpy as np
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.functional import to_tensor

from labelsets import load
from labelsets.engine import train
from labelsets.engine.config import Config
from labelsets.engine.data.sampler import BatchSampler
from labelsets.engine.methods.base import TrainingContext
from labelsets.engine.methods.baselines import Baseline
from labelsets.engine.runs.metrics import MetricsLogger, read_metrics
from labelsets.engine.runtime.device import DeviceConfig
from labelsets.engine.training.tasks import TASKS
from labelsets.engine.training.trainer import LOG_INTERVAL
from labelsets.geometry.boxes import xywh_to_xyxy
from labelsets.geometry.masks import decode_mask
from labelsets.images.io import read_image
from labelsets.utils.process import retain_freed_memory

DEVICE_CONFIG = DeviceConfig.from_config(Config())
DEVICE = DEVICE_CONFIG.device
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
WARMUP_STEPS = LOG_INTERVAL  # the first log record, which is excluded from the speed
LEARNING_RATE = 1e-5  # low enough that both models keep similar proposals and detections


def load_images(arguments):
    """Return the images of the most common size that have objects. Crowds are removed: torchvision cannot skip them."""
    dataset = load(arguments.data, images=arguments.images)
    dataset = dataset.select(object_rows=~dataset.objects.crowd)
    sizes = list(map(tuple, dataset.images.sizes.tolist()))
    [(most_common_size, _)] = Counter(sizes).most_common(1)
    rows = [row for row in np.unique(dataset.objects.image) if sizes[row] == most_common_size]
    return dataset.select(rows[: arguments.batch * arguments.steps])


def repeat_images(dataset, image_count, directory):
    """Return a dataset of `image_count` symbolic links in `directory`, which cycle through the images of `dataset`."""
    images, annotations, objects = [], [], dataset.objects
    size = {"width": int(dataset.images.width[0]), "height": int(dataset.images.height[0])}
    for image_id, image_row in enumerate(np.arange(image_count) % len(dataset)):
        (directory / f"{image_id}.jpg").symlink_to(dataset.image_path(image_row).resolve())
        images.append({"id": image_id, "file_name": f"{image_id}.jpg", **size})
        for row in np.flatnonzero(objects.image == image_row):
            fields = {"bbox": objects.box[row].tolist(), "segmentation": dataset.segmentation(row)}
            fields |= {"area": float(objects.box[row, 2:].prod()), "category_id": int(objects.label[row])}
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, **fields})
    categories = [{"id": label, "name": name} for label, name in enumerate(dataset.classes)]
    path = directory / "dataset.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return load(path)


def synchronize_device():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def measure_throughput(function, item_count):
    """Return the items per second of one call of `function`, which processes `item_count` items."""
    synchronize_device()
    start_time = time.perf_counter()
    function()
    synchronize_device()
    return item_count / (time.perf_counter() - start_time)


def measure_labelsets(arguments, masks):
    """Return the images per second in training and in inference, and the FLOPs per image of a training step."""
    overrides = {"batch_size": arguments.batch, "epochs": 1000, "max_steps": WARMUP_STEPS + arguments.steps}
    overrides |= {"optimizer.lr": LEARNING_RATE, "model.min_score": 0, "compile": arguments.compile}
    overrides |= {"model.weights": arguments.weights or "pretrained"}
    with tempfile.TemporaryDirectory() as directory:
        dataset = repeat_images(load_images(arguments), arguments.batch * arguments.steps, Path(directory))
        run_directory = Path(directory, "run")
        detector = train(dataset, run_directory, method="baseline", preset="thesis", masks=masks, settings=overrides)
        speeds = [record["images_per_second"] for record in read_metrics(run_directory) if "loss" in record][1:]
        detector.detect(dataset.select(range(min(2 * arguments.batch, len(dataset)))))  # warmup
        inference_speed = measure_throughput(partial(detector.detect, dataset), len(dataset))
        return 1 / np.mean(1 / np.array(speeds)), inference_speed, count_training_flops(detector, dataset)


def count_training_flops(detector, dataset):
    """Return the FLOPs per image in the convolutions and matrix products of one training step."""
    config, model = detector.run.settings, detector.models[0].train()
    collator = TASKS[config.task].create_collator(dataset, config)
    sampler = BatchSampler(np.arange(len(dataset)), collator.dataset.sizes, config)
    runner = detector.create_runner(collator.dataset)
    method = Baseline(TrainingContext(config, model, collator, sampler, runner, MetricsLogger(detector.directory)))
    [batch] = runner.loader.iter_batches(collator, [next(sampler.iter_specs())], use_workers=False)
    with FlopCounterMode(display=False) as counter:
        losses = model.compute_losses(batch, method)
        sum(value for name, value in losses.items() if name.endswith("_loss")).backward()
    return counter.get_total_flops() / len(batch.rows)


def measure_torchvision(arguments, masks):
    """Return the images per second in training and in inference."""
    dataset = load_images(arguments)
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    overlay = {"file": arguments.weights} if arguments.weights else None
    pretrained = timm.create_model("resnet50.tv_in1k", pretrained=True, pretrained_cfg_overlay=overlay)
    backbone.body.load_state_dict(pretrained.state_dict(), strict=False)
    model = (MaskRCNN if masks else FasterRCNN)(backbone, len(dataset.classes) + 1)
    model.to(DEVICE, memory_format=torch.channels_last)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, LEARNING_RATE, momentum=0.9)
    image_count = arguments.batch * arguments.steps
    samples = islice(cycle(load_torchvision_sample(dataset, row) for row in range(len(dataset))), image_count)
    all_batches = [list(zip(*batch, strict=True)) for batch in batched(samples, arguments.batch)]

    def train_batches(batches):
        for images, targets in batches:
            with DEVICE_CONFIG.autocast():
                loss = sum(model.train()(images, targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def set_score_threshold(_module, _inputs, outputs):
        if not model.training:
            scores = outputs[0].float().softmax(-1)[:, 1:].flatten()
            model.roi_heads.score_thresh = scores.topk(1000 * arguments.batch).values[-1]

    @torch.no_grad()
    def detect_objects(batches):
        for images, _ in batches:
            with DEVICE_CONFIG.autocast():
                model.eval()(images)

    model.roi_heads.box_predictor.register_forward_hook(set_score_threshold)
    speeds = []
    for function in (train_batches, detect_objects):
        function(all_batches[:2])  # warmup
        speeds.append(measure_throughput(partial(function, all_batches), image_count))
    return speeds


def load_torchvision_sample(dataset, image_row):
    """Return an image and its target in torchvision's format, on the device."""
    image, rows = read_image(dataset.image_path(image_row)), np.flatnonzero(dataset.objects.image == image_row)
    masks = [decode_mask(dataset.segmentation(row), image.height, image.width) for row in rows]
    target = {
        "boxes": torch.tensor(xywh_to_xyxy(dataset.objects.box[rows]), dtype=torch.float32),
        "labels": torch.tensor(dataset.objects.label[rows] + 1, dtype=torch.int64),
        "masks": torch.tensor(np.array(masks), dtype=torch.uint8),
    }
    return to_tensor(image).to(DEVICE), {name: value.to(DEVICE) for name, value in target.items()}


def measure_peak_flop_rate():
    """Return the FLOP/s of a large matrix product."""
    size = 8192 if DEVICE.type == "cuda" else 3072
    matrix = torch.randn(size, size, dtype=DTYPES[DEVICE_CONFIG.precision], device=DEVICE)
    return max(measure_throughput(lambda: matrix @ matrix.T, 2 * size**3) for _ in range(8))


def run_in_subprocess(function, *arguments):
    # Both implementations use the allocator settings of the CLI, which a spawned process does not inherit.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=retain_freed_memory) as pool:
        return pool.submit(function, *arguments).result()


def main():
    retain_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a dataset in which every object has a mask")
    parser.add_argument("--images")
    parser.add_argument("--weights", help="a file of ResNet-50 weights, to avoid the download")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--steps", type=int, default=10, help=f"a multiple of {LOG_INTERVAL}")
    parser.add_argument("--compile", action="store_true", help="compile the dense modules of labelsets")
    arguments = parser.parse_args()

    peak_rate = measure_peak_flop_rate()
    machine = f"torch {torch.__version__} on {DEVICE.type}, {torch.get_num_threads()} threads"
    print(f"{machine}: {peak_rate / 1e9:,.0f} GFLOP/s in {DEVICE_CONFIG.precision}", flush=True)
    for name, masks in (("Faster R-CNN", False), ("Mask R-CNN", True)):
        *speeds, flops = run_in_subprocess(measure_labelsets, arguments, masks)
        reference_speeds = run_in_subprocess(measure_torchvision, arguments, masks)
        for phase, speed, reference in zip(("training", "inference"), speeds, reference_speeds, strict=True):
            print(
                f"{name} {phase}: labelsets {speed:.2f} images/s, torchvision {reference:.2f}: {speed / reference:.2f}×"
            )
        utilization = flops * speeds[0] / peak_rate
        print(f"{name} step: {flops / 1e9:.0f} GFLOP per image, at {utilization:.0%} of the peak rate", flush=True)


if __name__ == "__main__":
    main()
