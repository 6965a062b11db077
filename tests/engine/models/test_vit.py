"""Vision transformers as backbones, and runs on their cached features."""

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from model_harness import ModelHarness, has_same_weights

from labelsets import LabelsetsError
from labelsets.engine import train
from labelsets.engine.methods import METHODS
from labelsets.engine.models.backbones import create_backbone
from labelsets.engine.models.backbones.vit import ViTBackbone
from labelsets.engine.runs.resolution import resolve_config
from labelsets.engine.training.trainer import Trainer


def save_random_weights(path, seed):
    torch.manual_seed(seed)
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), path)
    return str(path)


@pytest.fixture
def overrides(tmp_path):
    """The `cpu` preset, with a tiny ViT whose weights file stands in for pretrained weights."""
    weights = save_random_weights(tmp_path / "vit.safetensors", 0)
    model = {"model.backbone": "test_vit", "model.weights": weights, "model.channels": 16, "model.hidden": 32}
    return model | {
        "input.short_side": 96,
        "input.flip": False,
        "device": "cpu",
        "workers": 0,
        "batch_size": 4,
        "max_steps": 8,
    }


@pytest.fixture
def computed_counts(monkeypatch):
    """The image count of each forward pass of the transformer."""
    counts, compute_tokens = [], ViTBackbone.compute_tokens
    monkeypatch.setattr(
        ViTBackbone, "compute_tokens", lambda *args: counts.append(len(args[1])) or compute_tokens(*args)
    )
    return counts


def make_images(count, height=64, width=96):
    return torch.randint(256, (count, height, width, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_feature_maps_are_the_normalized_block_outputs_of_the_timm_model(overrides):
    backbone, images = create_backbone(resolve_config("cpu", overrides), load_weights=True), make_images(2, 160, 160)
    reference, outputs = timm.create_model("test_vit", checkpoint_path=overrides["model.weights"]).eval(), []
    for block in reference.blocks:
        block.register_forward_hook(lambda *args: outputs.append(F.layer_norm(args[2][:, 1:], [64])))
    mean, std = (torch.tensor(reference.pretrained_cfg[key]) for key in ("mean", "std"))
    reference(((images / 255 - mean) / std).permute(0, 3, 1, 2))
    for actual, index in zip(backbone.forward_body(images), (1, 2, 4, 5), strict=True):
        torch.testing.assert_close(actual.flatten(2).mT, outputs[index], atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "deit_tiny_patch16_224", "eva02_tiny_patch14_224"])
def test_each_family_and_patch_size_gives_every_stride(name):
    settings = {"model.backbone": name, "model.weights": "random", "model.channels": 8}
    backbone = create_backbone(resolve_config("thesis", settings), load_weights=True)
    levels = backbone(make_images(1, 64, 128))
    assert [level.shape[1:] for level in levels] == [(8, 64 // s, 128 // s) for s in (4, 8, 16, 32, 64)]
    sum(level.square().sum() for level in levels).backward()
    assert all(parameter.grad is not None for parameter in backbone.parameters() if parameter.requires_grad)


def test_unsupported_stride_is_an_error(overrides):
    with pytest.raises(LabelsetsError, match="strides 4 to 32"):
        create_backbone(resolve_config("cpu", overrides | {"model.strides": [16, 64]}), load_weights=True)


def test_cache_key_covers_the_pixels_and_the_weights_but_not_the_padding(overrides, computed_counts, tmp_path):
    def count_computed(images, sizes=None, **changes):
        computed_counts.clear()
        create_backbone(resolve_config("cpu", overrides | changes), load_weights=True)(images, sizes)
        return sum(computed_counts)

    images = make_images(2)
    assert [count_computed(images) for _ in range(2)] == [2, 0]
    assert count_computed(F.pad(images, (0, 0, 0, 32, 0, 64)), torch.tensor([[96.0, 64]] * 2)) == 0
    assert count_computed(images, **{"model.channels": 8}) == 0
    assert count_computed(images.view(2, 96, 64, 3)) == 2
    assert count_computed(images, **{"model.weights": save_random_weights(tmp_path / "other.safetensors", 1)}) == 2
    images[1, 0, 0, 0] ^= 1
    assert count_computed(images) == 1


def test_weights_do_not_depend_on_the_cache_or_on_an_interruption(parts, overrides, computed_counts, tmp_path):
    def train_run(name, **changes):
        computed_counts.clear()
        train(parts, tmp_path / name, preset="cpu", val=(), resume=True, settings=overrides | changes)
        return sum(computed_counts)

    assert train_run("uncached", cache_gigabytes=0) >= 32
    assert train_run("cold") == len(parts)
    assert train_run("warm") == 0
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        train_step = Trainer.train_step
        patch.setattr(
            Trainer, "train_step", lambda self, batches: 1 / (5 - self.state.step) and train_step(self, batches)
        )
        train_run("resumed", checkpoint_minutes=0)
    assert train_run("resumed") == 0
    assert all(has_same_weights(tmp_path / "uncached", tmp_path / name) for name in ("cold", "warm", "resumed"))


@pytest.mark.parametrize(
    "options", [*({"method": name, "masks": True} for name in METHODS), {"task": "semantic"}], ids=str
)
def test_every_method_and_task_trains_and_leaves_the_transformer_frozen(parts, overrides, options, device, tmp_path):
    settings = overrides | {"device": device, "max_steps": 4}
    predictor = train(parts, tmp_path / "run", preset="cpu", val=(), settings=settings, **options)
    stored = safetensors.torch.load_file(overrides["model.weights"])
    assert all(
        value.cpu().equal(stored[name]) for name, value in predictor.models[0].backbone.body.state_dict().items()
    )
    assert len(predictor.predict([parts.image_path(0), parts.image_path(1)])) == 2


def test_transformer_is_fine_tuned_below_a_frozen_stride_of_16(shapes, overrides, tmp_path):
    harness = ModelHarness(shapes, **{key: overrides[key] for key in ("model.backbone", "model.weights")})
    sum(harness.model.compute_losses(harness.load_batch(), harness.method).values()).backward()
    assert harness.model.backbone.body.blocks[0].attn.qkv.weight.grad.any()
    assert not (tmp_path / "cache").exists()
