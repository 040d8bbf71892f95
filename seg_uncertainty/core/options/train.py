"""The settings of `train` and `demo`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.core.options.model import MultilabelChoice, NetworkOptions
from seg_uncertainty.core.options.option import Checked, option

MAX_STEPS = 10**7
MAX_CROP = 2**13


def _require(settings: object, name: str, low: float, high: float, *, above: bool = False) -> None:
    """Refuse a value outside `low..high`. None passes, and NaN does not."""
    value = getattr(settings, name)
    if value is not None and not (low <= value <= high and not (above and value == low)):
        span = f"above {low} and at most {high}" if above else f"from {low} to {high}"
        raise InputError(f"--{name.replace('_', '-')} must be {span}; got {value}")


@dataclass(frozen=True, kw_only=True)
class AugmentOptions(Checked):
    crop: tuple[int, ...] = option(
        "The side of a training crop, or one side for each axis. Default: 192, or 64 for a 3D network, and "
        "less for small images.",
        (),
    )
    scale: tuple[float, float] = option("The least and the greatest zoom of a crop.", (0.7, 1.4))
    flips: Literal["none", "horizontal", "all"] = option(
        "The axes that crops are flipped along.", "horizontal"
    )
    rotate: float = option("Turn crops by up to this many degrees either way.", 0.0)
    brightness: float = option("The strength of random changes in brightness and contrast, 0 to 1.", 0.2)
    balanced_crops: float = option(
        "The share of crops that are placed on a pixel of a class drawn at random, so that rare classes and "
        "sparse labels are seen.",
        0.5,
    )

    def _check(self) -> None:
        if len(self.crop) > 3 or not all(1 <= side <= MAX_CROP for side in self.crop):
            raise InputError(f"--crop takes one to three sides, from 1 to {MAX_CROP}; got {list(self.crop)}")
        _require(self, "rotate", 0, 180)
        _require(self, "brightness", 0, 1)
        _require(self, "balanced_crops", 0, 1)
        if not 0.05 <= self.scale[0] <= self.scale[1] <= 20:
            raise InputError(f"--scale takes the least and greatest zoom, from 0.05 to 20; got {self.scale}")


@dataclass(frozen=True, kw_only=True)
class MethodOptions(Checked):
    method: Literal["dropout", "bayes-by-backprop"] = option("What makes the network random.", "dropout")
    dropout: float | None = option(
        "The rate of the dropout that we add; 0 for none. Default: 0.5 for a new --model, 0.2 for any other "
        "network that has none, and 0 with bayes-by-backprop.",
        None,
    )
    bayesian_layers: tuple[str, ...] = option(
        "The dotted name of a module to make Bayesian, such as decoder. Repeatable. Default: all.", ()
    )
    sigma_share: float = option("The first σ of Bayesian weights, as a share of their layer's spread.", 0.1)
    prior: Literal["gaussian", "mixture"] = option("The prior on Bayesian weights.", "gaussian")
    prior_sigma: float = option("The standard deviation of the prior, or of a mixture's wide part.", 1.0)
    kl_temperature: float = option("A factor on the KL term. 1 is the untempered posterior.", 1.0)
    rho_learning_rate: float = option("The learning rate of ρ, where σ = softplus(ρ).", 0.01)
    noise_head: bool = option("Also learn the noise in the data, which gives an aleatoric map.", False)

    def _check(self) -> None:
        if self.dropout is not None and not 0 <= self.dropout < 1:
            raise InputError(f"--dropout must be at least 0 and below 1; got {self.dropout}")
        for name in ("sigma_share", "prior_sigma"):
            _require(self, name, 0, 1000, above=True)
        for name in ("kl_temperature", "rho_learning_rate"):
            _require(self, name, 0, 10**6)
        for name in ("bayesian_layers", "sigma_share", "prior", "prior_sigma"):
            if self.method == "dropout" and getattr(self, name) != getattr(MethodOptions, name):
                raise InputError(f"--{name.replace('_', '-')} needs --method bayes-by-backprop")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(MethodOptions, AugmentOptions, MultilabelChoice, NetworkOptions, MaskOptions):
    out: Path = option("The folder of the run. Running the same command again resumes it.")
    overwrite: bool = option("Start again, replacing the run that --out holds.", False)
    init: Path | None = option("Fine-tune this PyTorch checkpoint: ours, or another program's.", None)
    pretrained: bool | None = option(
        "Start a new encoder from ImageNet weights, downloaded on first use. Default: where there are any.",
        None,
    )
    steps: int = option("The number of optimiser steps.", 700)
    batch_size: int = option("The crops in one step.", 8)
    optimizer: Literal["adamw", "sgd"] = option("sgd has a momentum of 0.9.", "adamw")
    learning_rate: float | None = option("The peak rate. Default: 0.002, or 0.0002 with --init.", None)
    schedule: Literal["one-cycle", "constant"] = option("How the learning rate changes.", "one-cycle")
    weight_decay: float = option("Decoupled for adamw, and added to the gradient for sgd.", 0.01)
    class_weights: Literal["sqrt-median-frequency", "median-frequency", "none"] = option(
        "How the loss favours rare classes.", "sqrt-median-frequency"
    )
    val_images: Path | None = option("Held-out images, scored at every save.", None)
    val_masks: Path | None = option("Their masks, paired and decoded like the training masks.", None)
    save_every: int = option("The steps between saves.", 100)
    precision: Literal["auto", "fp32", "bf16"] = option("auto is bf16 where the hardware has it.", "auto")
    workers: int | None = option(
        "Threads that prepare batches. Default: 4 with a GPU; otherwise 0, or 2 for large data.",
        None,
    )
    seed: int = option("Fixes the first weights, the crops and every other draw.", 0)
    device: str = option("auto, cpu, cuda or cuda:N.", "auto")

    def _check(self) -> None:
        _require(self, "steps", 1, MAX_STEPS)
        _require(self, "save_every", 1, MAX_STEPS)
        _require(self, "batch_size", 1, 2**16)
        _require(self, "learning_rate", 0, 10**12, above=True)
        _require(self, "weight_decay", 0, 1000)
        _require(self, "workers", 0, 256)
        _require(self, "seed", 0, 2**63 - 1)
        if self.optimizer == "sgd" and self.method == "bayes-by-backprop":
            raise InputError("the gradients of σ are too small for --optimizer sgd; use adamw")
        if self.masks is None:
            raise InputError("training needs masks; add --masks DIR")
        if (self.val_images is None) != (self.val_masks is None):
            raise InputError("give both --val-images and --val-masks, or neither")
        if self.dropout is not None and self.add_dropout is not None:
            raise InputError("give either --dropout or --add-dropout, not both")


@dataclass(frozen=True, kw_only=True)
class DemoOptions(Checked):
    out: Path = option("The folder for the demo's data, network and results.", Path("demo-output"))
    seed: int = option("Fixes the training run and the samples.", 0)
    device: str = option("auto, cpu, cuda or cuda:N.", "auto")

    def _check(self) -> None:
        _require(self, "seed", 0, 2**63 - 1)
