"""torchvision's classifiers, segmenters, detectors and video models, each as small as it can be made."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torchvision import models
from torchvision.models import (
    convnext,
    efficientnet,
    regnet,
    resnet,
    segmentation,
    swin_transformer,
    vgg,
    video,
)

from benchmarks.sweep.judge import ROWS, Builder, Subject

_SWIN = {"patch_size": [4, 4], "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": [4, 4]}
_SWIN_V2 = {
    "block": swin_transformer.SwinTransformerBlockV2,
    "downsample_layer": swin_transformer.PatchMergingV2,
}
_BLOCKS = [efficientnet.FusedMBConvConfig(2, 3, 2, 8, 8, 2), efficientnet.MBConvConfig(2, 3, 2, 8, 16, 2)]
_SMALL, _MEDIUM = (3, 32, 32), (3, 64, 64)


def _vgg() -> nn.Module:
    model = vgg.VGG(vgg.make_layers([8, "M", 8, "M"], batch_norm=True), init_weights=False)
    model.classifier = nn.Linear(8 * 7 * 7, 5)
    return model


def _alexnet() -> nn.Module:
    model = models.alexnet()
    model.classifier = nn.Sequential(nn.Dropout(), nn.Linear(256 * 6 * 6, 5))
    return model


# For each: how to make it, and the shape of a row.
_MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "alexnet": (_alexnet, _MEDIUM),
    "convnext": (
        lambda: convnext.ConvNeXt(
            [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 2)], 0.2
        ),
        _SMALL,
    ),
    "densenet": (lambda: models.DenseNet(4, (2, 2), 8), _SMALL),
    "efficientnet": (lambda: models.EfficientNet(_BLOCKS, 0.2), _SMALL),
    "googlenet": (lambda: models.GoogLeNet(aux_logits=False, init_weights=False), _MEDIUM),
    "lraspp": (lambda: segmentation.lraspp_mobilenet_v3_large(weights_backbone=None), _MEDIUM),
    "maxvit": (lambda: models.MaxVit((32, 32), 8, 2, [8, 16], [1, 1], 4, 0.2), _SMALL),
    "mnasnet": (lambda: models.MNASNet(0.25), _MEDIUM),
    "mobilenet_v2": (
        lambda: models.MobileNetV2(inverted_residual_setting=[[1, 8, 1, 1], [2, 16, 2, 2]]),
        _SMALL,
    ),
    "mobilenet_v3": (lambda: models.mobilenet_v3_small(width_mult=0.25), _MEDIUM),
    "regnet": (
        lambda: models.RegNet(regnet.BlockParams([1, 2], [16, 32], [8, 8], [1, 1], [2, 2], 0.25)),
        _SMALL,
    ),
    "resnet": (lambda: models.ResNet(resnet.BasicBlock, [1, 1, 1, 1]), _MEDIUM),
    "resnext": (lambda: models.ResNet(resnet.Bottleneck, [1, 1, 1, 1], groups=4, width_per_group=2), _MEDIUM),
    "shufflenet_v2": (lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 16, 16, 16]), _MEDIUM),
    "squeezenet": (lambda: models.squeezenet1_1(num_classes=5), _MEDIUM),
    "swin": (lambda: models.SwinTransformer(**_SWIN), _SMALL),
    "swin_v2": (lambda: models.SwinTransformer(**_SWIN, **_SWIN_V2), _MEDIUM),
    "swin3d": (
        lambda: video.SwinTransformer3d(**_SWIN | {"patch_size": [2, 4, 4], "window_size": [2, 2, 2]}),
        (3, 4, 16, 16),
    ),
    "vgg": (_vgg, _SMALL),
    "vit": (lambda: models.VisionTransformer(32, 8, 2, 2, 16, 24, dropout=0.1), _SMALL),
}


def torchvision() -> dict[str, Builder]:
    return {name: functools.partial(_build, *row) for name, row in _MODELS.items()}


def _build(make: Callable[[], nn.Module], row: tuple[int, ...]) -> Subject:
    return Subject(make(), {"images": torch.randn(ROWS, *row), "labels": torch.arange(ROWS)}, _loss)


def _loss(model: Any, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    logits = model(images)
    if isinstance(logits, dict):  # a class for each pixel
        logits, labels = logits["out"], labels[:, None, None].expand(-1, *images.shape[2:])
    return functional.cross_entropy(logits, labels)


def detection() -> dict[str, Builder]:
    return {name: functools.partial(_detector, name) for name in ("FasterRCNN", "RetinaNet", "FCOS")}


def _detector(name: str) -> Subject:
    """The ranks have other numbers of images and of boxes."""
    detectors = models.detection
    backbone = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.GELU(), nn.Conv2d(32, 32, 2, 2))
    backbone.out_channels = 32
    anchors = detectors.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    option = "rpn_anchor_generator" if name == "FasterRCNN" else "anchor_generator"
    model = getattr(detectors, name)(backbone, 3, min_size=64, max_size=64, **{option: anchors})

    def batch(*counts: int) -> dict:
        corners = [torch.rand(count, 2) * 32 for count in counts]
        targets = [
            {"boxes": torch.cat([each, each + 20], 1), "labels": torch.ones(len(each), dtype=torch.long)}
            for each in corners
        ]
        return {"images": [torch.rand(3, 64, 64) for _ in counts], "targets": targets}

    return Subject(model, batch(1, 3), lambda model, **inputs: sum(model(**inputs).values()), batch(2))
