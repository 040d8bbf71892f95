"""The options of training a network."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.base import Options, flag_of, option
from seg_uncertainty.core.options.data import ClassMapOptions, MaskOptions
from seg_uncertainty.core.options.results import FolderOptions
from seg_uncertainty.core.options.sampling import DeviceOptions, FlipKind
from seg_uncertainty.core.options.sources import InputOptions, NetworkOptions, OverlapOptions
from seg_uncertainty.core.options.values import Integers, Names, OptionalFile

MAX_STEPS = 10**7
MAX_CROP = 2**13
# Training seeds NumPy, which takes no negative number.
MAX_SEED = 2**63 - 1


class AugmentOptions(Options):
    crop: Integers = option(
        "The side of a training crop, or one side for each axis. Default: 192, or 64 for a 3D network, and "
        "less for small images.",
        default=(),
    )
    scale: tuple[float, float] = option("The least and the greatest zoom of a crop.", default=(0.7, 1.4))
    flips: FlipKind = option(
        "The axes that crops are flipped along. Flips help where there are few images, but make classes "
        "that differ by their side, such as a left and a right lung, impossible to learn.",
        default="none",
    )
    rotate: float = option("Turn crops by up to this many degrees either way.", default=0.0, ge=0, le=180)
    brightness: float = option(
        "The strength of random changes in brightness and contrast, 0 to 1.", default=0.2, ge=0, le=1
    )
    balanced_crops: float = option(
        "The share of crops that are placed on a pixel of a class drawn at random, so that rare classes, "
        "and masks that are mostly void, are seen.",
        default=0.5,
        ge=0,
        le=1,
    )

    @field_validator("crop")
    @classmethod
    def _possible_crop(cls, crop: tuple[int, ...]) -> tuple[int, ...]:
        if len(crop) > 3 or not all(1 <= side <= MAX_CROP for side in crop):
            raise ValueError(f"one to three sides, from 1 to {MAX_CROP}")
        return crop

    @field_validator("scale")
    @classmethod
    def _rising_scale(cls, scale: tuple[float, float]) -> tuple[float, float]:
        if not 0.05 <= scale[0] <= scale[1] <= 20:
            raise ValueError("the least and the greatest zoom, from 0.05 to 20")
        return scale


class MethodOptions(Options):
    method: Literal["dropout", "bayes-by-backprop"] = option(
        "What makes the network random.", default="dropout"
    )
    dropout: float | None = option(
        "The rate of the dropout that we add; 0 for none. Default: 0.5 for a new --model, 0.2 for any other "
        "network that has none, and 0 with bayes-by-backprop.",
        default=None,
        ge=0,
        lt=1,
    )
    bayesian_layers: Names = option(
        "The dotted name of a module to make Bayesian, such as decoder. Repeatable. Default: all.", default=()
    )
    sigma_share: float = option(
        "The first σ of Bayesian weights, as a share of their layer's spread.", default=0.1, gt=0, le=1000
    )
    prior: Literal["gaussian", "mixture"] = option("The prior on Bayesian weights.", default="gaussian")
    prior_sigma: float = option(
        "The standard deviation of the prior, or of a mixture's wide part.", default=1.0, gt=0, le=1000
    )
    kl_temperature: float = option(
        "A factor on the KL term. 1 is the untempered posterior.", default=1.0, ge=0, le=10**6
    )
    rho_learning_rate: float = option(
        "The learning rate of ρ, where σ = softplus(ρ).", default=0.01, ge=0, le=10**6
    )
    noise_head: bool = option(
        "Also learn the noise in the data, which gives an aleatoric map.", default=False
    )

    @model_validator(mode="after")
    def _priors_need_bayes(self) -> Self:
        for name in ("bayesian_layers", "sigma_share", "prior", "prior_sigma"):
            if self.method == "dropout" and self.changed(name):
                raise InputError(f"{flag_of(name)} needs --method bayes-by-backprop")
        return self


class OptimizerOptions(Options):
    steps: int = option("The number of optimiser steps.", default=700, ge=1, le=MAX_STEPS)
    batch_size: int = option("The crops in one step.", default=8, ge=1, le=2**16)
    optimizer: Literal["adamw", "sgd"] = option("sgd has a momentum of 0.9.", default="adamw")
    learning_rate: float | None = option(
        "The peak rate. Default: 0.002, or 0.0002 with --init.", default=None, gt=0, le=10**12
    )
    schedule: Literal["one-cycle", "constant"] = option("How the learning rate changes.", default="one-cycle")
    weight_decay: float = option(
        "Decoupled for adamw, and added to the gradient for sgd.", default=0.01, ge=0, le=1000
    )
    class_weights: Literal["sqrt-median-frequency", "median-frequency", "none"] = option(
        "How the loss favours rare classes.", default="sqrt-median-frequency"
    )
    freeze_batch_norm: bool | None = option(
        "Keep the statistics of batch norm as they are, for fine-tuning with small batches.", default=None
    )
    match_areas: bool = option(
        "Class weights make a network draw rare classes too large. Correct that after the last step, so that "
        "each class has the area that it has in the training masks.",
        default=True,
    )


class TrainOptions(
    MethodOptions,
    AugmentOptions,
    OptimizerOptions,
    DeviceOptions,
    OverlapOptions,
    NetworkOptions,
    FolderOptions,
    ClassMapOptions,
    MaskOptions,
):
    init: OptionalFile = option(
        "Fine-tune this PyTorch checkpoint: ours, or another program's.", default=None, identity=False
    )
    keep_init: float | None = option(
        "After the last step, average the weights with those of --init, which get this share. The network "
        "then forgets less.",
        default=None,
        ge=0,
        le=1,
    )
    pretrained: bool | None = option(
        "Start a new encoder from ImageNet weights, downloaded on first use. Default: where there are any.",
        default=None,
    )
    val_images: OptionalFile = option("Held-out images, scored at every save.", default=None, identity=False)
    val_masks: OptionalFile = option(
        "Their masks, paired and decoded like the training masks.", default=None, identity=False
    )
    save_every: int = option("The steps between saves.", default=100, ge=1, le=MAX_STEPS, identity=False)
    precision: Literal["auto", "fp32", "bf16"] = option(
        "auto is bf16 where the hardware has it.", default="auto", identity=False
    )
    workers: int | None = option(
        "Threads that prepare batches. Default: 4 with a GPU; otherwise 0, or 2 for large data.",
        default=None,
        ge=0,
        le=256,
        identity=False,
    )
    seed: int = option(
        "Fixes the first weights, the crops and every other draw.", default=0, ge=0, le=MAX_SEED
    )

    def identity(self) -> dict[str, Any]:
        """With the options that say how files are read and fed. Other commands find those in a checkpoint."""
        reading = (*InputOptions.model_fields, "image_pattern", "mask_pattern", "mask_encoding", "ignore")
        values = self.to_json()
        return super().identity() | {name: values[name] for name in (*reading, "multilabel")}

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.optimizer == "sgd" and self.method == "bayes-by-backprop":
            raise InputError("the gradients of σ are too small for --optimizer sgd; use adamw")
        if self.keep_init is not None and self.init is None:
            raise InputError("--keep-init needs --init")
        if (self.val_images is None) != (self.val_masks is None):
            raise InputError("give both --val-images and --val-masks, or neither")
        if self.dropout is not None and self.add_dropout is not None:
            raise InputError("give either --dropout or --add-dropout, not both")
        return self
