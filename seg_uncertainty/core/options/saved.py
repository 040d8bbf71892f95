"""Another program's saved outputs, in place of a network."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.model import CheckpointOptions
from seg_uncertainty.core.options.option import option
from seg_uncertainty.core.options.sampling import SamplingOptions

Axes = Literal["auto", "kyx", "yxk", "kxy", "xyk", "kzyx", "zyxk", "kxyz", "xyzk"]
# Of the flags for a network, those that mean something without one.
_SHARED = ("seed", "device", "backend")


@dataclass(frozen=True, kw_only=True)
class SavedOptions(SamplingOptions, CheckpointOptions):
    probabilities: tuple[Path, ...] = option(
        "In place of a network, a folder of its saved probabilities or logits, named as the images: .npy, "
        ".npz, TIFF, NIfTI, or grey pictures. Repeat it for folds or samples.",
        (),
    )
    labels: Path | None = option(
        "In place of a network, a folder of its labels, in any form that masks may have.", None
    )
    axes: Axes = option(
        "The order of the axes in --probabilities, where their sizes do not show it. k is the classes, y and "
        "x are a picture's rows and columns, and x, y, z are a NIfTI's axes. nnU-Net writes kzyx.",
        "auto",
    )

    def _check(self) -> None:
        given = [f"--{name}" for name in ("checkpoint", "probabilities", "labels") if getattr(self, name)]
        if len(given) > 1:
            raise InputError(f"give one source of predictions, not {' and '.join(given)}")
        if self.axes != "auto" and not self.probabilities:
            raise InputError("--axes describes the files of --probabilities; leave it out")
        if len({os.path.realpath(root) for root in self.probabilities}) < len(self.probabilities):
            raise InputError("--probabilities names one folder twice; each must be another fold or sample")
        if not (self.probabilities or self.labels):
            return
        if not isinstance(self.model_factory, str | None):
            raise InputError(f"give one source of predictions, not a network and {given[0][2:]}=")
        shared = (*_SHARED, "output") if self.probabilities else _SHARED
        if flags := [
            f"--{field.name.replace('_', '-')}"
            for usual in (SamplingOptions(), CheckpointOptions())
            for field in fields(usual)
            if field.name not in shared and getattr(self, field.name) != getattr(usual, field.name)
        ]:
            raise InputError(f"{given[0]} runs no network, so leave out {', '.join(dict.fromkeys(flags))}")
