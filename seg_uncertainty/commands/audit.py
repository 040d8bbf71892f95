"""The command `audit`."""

from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from seg_uncertainty.commands.command import command, loading_libraries
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.base import flag_of, option, same_as
from seg_uncertainty.core.options.data import ClassMapOptions, MaskOptions, OpinionOptions
from seg_uncertainty.core.options.results import FolderOptions, StorageOptions
from seg_uncertainty.core.options.sampling import DeviceOptions, OutputKind
from seg_uncertainty.core.options.sources import Axes, OverlapOptions, Probabilities
from seg_uncertainty.core.options.values import Files

if TYPE_CHECKING:
    from seg_uncertainty.results.reader import Results


class AuditOptions(
    OverlapOptions, DeviceOptions, OpinionOptions, FolderOptions, ClassMapOptions, MaskOptions
):
    probabilities: Files = option(
        "In place of the second opinion, a folder of saved probabilities or logits, named as the images. "
        "Each must come from a network that was not trained on that image's mask. Repeat it for more "
        "networks.",
        default=(),
        identity=False,
    )
    axes: Axes = same_as(Probabilities, "axes")
    output: OutputKind = option("What --probabilities holds.", default="auto")
    full_precision: bool = same_as(StorageOptions, "full_precision")
    compact: bool = same_as(StorageOptions, "compact")
    save_probabilities: bool = same_as(StorageOptions, "save_probabilities")
    dicom_seg: bool | None = same_as(StorageOptions, "dicom_seg")

    @model_validator(mode="after")
    def _one_judge(self) -> Self:
        if self.probabilities and self.opinion_model:
            raise InputError("--probabilities takes the second opinion's place, so leave out --opinion-model")
        for name in ("axes", "output", "class_map"):
            if self.changed(name) and not self.probabilities:
                raise InputError(f"{flag_of(name)} describes the files of --probabilities; leave it out")
        return self


@command(AuditOptions, "Find the masks that are likely wrong, with no network.", first_only=True)
def audit(options: AuditOptions) -> "Results":
    """Find the masks that are likely wrong, or resume that, and open the folder. The likeliest come first.

    It needs no network, or takes the `probabilities` of one that was not trained on these masks.

    >>> _ = su.predict(checkpoint="run", images="images", save_probabilities=True, out="saved")
    >>> results = su.audit(images="images", masks="masks", probabilities="saved/probabilities", out="audited")
    >>> results.images[0]["suspicion"] >= results.images[1]["suspicion"]
    True
    """
    with loading_libraries():
        from seg_uncertainty.auditing.audit import audit_masks

    return audit_masks(options)
