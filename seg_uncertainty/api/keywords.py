"""The keywords of each command's function, for editors and type checkers.

Each is the flag of the same name, whose default and help stand in `core.settings`.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, Required, TypedDict

import torch
from torch import nn

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.core.options.saved import Axes

PathLike = str | os.PathLike[str]
Sides = int | Sequence[int]


class Style(TypedDict, total=False):
    map: str
    colormap: str
    limits: Literal["auto"] | tuple[float, float] | None


class Common(TypedDict, total=False):
    out: Required[PathLike]
    classes: int | PathLike | Sequence[str] | Mapping[int, str] | None
    ignore: int | None


class Weights(Common, total=False):
    model: nn.Module | str | None
    encoder: str | None
    in_channels: int | None
    model_factory: str | None
    output_key: int | str | None
    weights_key: str | None
    normalization: Literal["imagenet", "unit", "none", "per-image"] | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    max_value: float | None
    bgr: bool | None
    resize: Sides | None


class Images(TypedDict, total=False):
    seed: int
    device: str | torch.device
    images: Required[PathLike]
    image_pattern: str | None
    no_data: float | None
    mpp: float | None


class Network(Weights, Images, total=False):
    add_dropout: float | None
    dropout_at: str | Sequence[str]
    dropout_kind: Literal["element", "channel"]


class Masks(TypedDict, total=False):
    masks: Required[PathLike]
    mask_pattern: str | None
    mask_encoding: Literal["auto", "ids", "colors", "binary"]
    label_map: PathLike | Mapping[int | str, int | str] | None
    class_property: str | None


class Sampling(Network, total=False):
    checkpoint: PathLike | Sequence[PathLike] | Checkpoint
    samples: int
    one_pass: bool
    draws: Literal["independent", "stratified"]
    flips: bool | Literal["none", "horizontal", "all"]
    tile: Sides | None
    overlap: Sides | None
    precision: Literal["fp32", "bf16", "fp16"]
    memory_budget: int | str | None
    output: Literal["auto", "logits", "probabilities"]
    size_multiple: int
    backend: Literal["auto", "einsum", "numba", "triton"]
    plan: bool
    opinion_model: PathLike | None
    bands: int | Sequence[int]


class Saved(TypedDict, total=False):
    probabilities: PathLike | Sequence[PathLike]
    labels: PathLike | None
    axes: Axes


class Predict(Sampling, Saved, Style, total=False):
    multilabel: bool
    overwrite: bool
    calibration: PathLike | Calibration | None
    rank_by: str | None
    keep_maps: str | Sequence[str]
    compact: bool
    background: str | int | None
    save_probabilities: bool
    require: str | Sequence[str]


class Evaluate(Predict, Masks):
    pass


class Audit(Common, Images, Masks, total=False):
    overwrite: bool
    probabilities: PathLike | Sequence[PathLike]
    axes: Axes
    output: Literal["auto", "logits", "probabilities"]
    opinion_model: PathLike | None
    bands: int | Sequence[int]
    compact: bool
    save_probabilities: bool


class Compare(TypedDict, total=False):
    out: Required[PathLike]
    paired: bool | None


class Select(TypedDict, total=False):
    count: Required[int]
    out: Required[PathLike]
    to: Literal["cvat", "label-studio", "coco", "geojson", "slicer"] | None
    marks: PathLike | None
    tile: int


class Calibrate(Sampling, Saved, Masks, total=False):
    multilabel: bool
    risk: float | None
    second_opinion: bool
    reference_images: PathLike | None
    reference_masks: PathLike | None


class Placement(Network, Masks, total=False):
    checkpoint: PathLike | Checkpoint | None
    tile: Sides | None
    output: Literal["auto", "logits", "probabilities"]
    size_multiple: int
    plan: bool


class Distill(Network, total=False):
    checkpoint: PathLike | Sequence[PathLike] | Checkpoint
    tile: Sides | None
    crops: int | None
    samples: int
    steps: int | None
    one_pass: bool
    flips: bool | Literal["none", "horizontal", "all"]
    precision: Literal["fp32", "bf16", "fp16"]
    memory_budget: int | str | None
    output: Literal["auto", "logits", "probabilities"]
    size_multiple: int
    plan: bool


class Export(Weights, total=False):
    checkpoint: PathLike | Checkpoint | None
    calibration: PathLike | Calibration | None
    output: Literal["auto", "logits", "probabilities"]
    size_multiple: int


class Train(Network, Masks, total=False):
    multilabel: bool
    overwrite: bool
    init: PathLike | None
    pretrained: bool | None
    steps: int
    batch_size: int
    optimizer: Literal["adamw", "sgd"]
    learning_rate: float | None
    schedule: Literal["one-cycle", "constant"]
    weight_decay: float
    class_weights: Literal["sqrt-median-frequency", "median-frequency", "none"]
    val_images: PathLike | None
    val_masks: PathLike | None
    save_every: int
    precision: Literal["auto", "fp32", "bf16"]
    workers: int | None
    crop: Sides
    scale: tuple[float, float]
    flips: Literal["none", "horizontal", "all"]
    rotate: float
    brightness: float
    balanced_crops: float
    method: Literal["dropout", "bayes-by-backprop"]
    dropout: float | None
    bayesian_layers: str | Sequence[str]
    sigma_share: float
    prior: Literal["gaussian", "mixture"]
    prior_sigma: float
    kl_temperature: float
    rho_learning_rate: float
    noise_head: bool
