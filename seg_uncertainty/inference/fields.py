"""What tiles share: the finished fields, stacked in one tensor, and the pixels that have no result."""

from collections.abc import Mapping

import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.prediction import Prediction, derive_prediction, tensors_of


class FieldStack:
    """Packs the fields that may be averaged into `(B, F, *spatial)`, and derives the other maps again.

    Pooling tiles as extra samples would turn their disagreement into seams of false variance.
    """

    def __init__(self) -> None:
        self._widths: dict[str, int] = {}
        self._device = torch.device("cpu")

    def pack(self, prediction: Prediction, single_pass: Tensor | None, valid: Tensor | None) -> Tensor:
        known = torch.ones_like(prediction.confidence) if valid is None else valid.to(prediction.confidence)
        parts = {
            "probs": prediction.probs,
            "class_variance": prediction.class_variance,
            "mutual_information": prediction.mutual_information[:, None],
            "valid": known[:, None],
        }
        if prediction.aleatoric is not None:
            parts["aleatoric"] = prediction.aleatoric[:, None]
        if single_pass is not None:
            parts["single_pass"] = single_pass
        self._widths = {name: part.shape[1] for name, part in parts.items()}
        self._device = prediction.probs.device
        return torch.cat(list(parts.values()), dim=1)

    def blank(self, shape: torch.Size) -> Tensor | None:
        """Fields for a wholly void tile `(B, *spatial)`, or None while their number is unknown."""
        if not self._widths:
            return None
        size = shape[0], sum(self._widths.values()), *shape[1:]
        return torch.zeros(size, dtype=torch.float32, device=self._device)

    def unpack(self, fields: Tensor) -> tuple[Prediction, Tensor | None, Tensor | None]:
        parts = dict(zip(self._widths, fields.split(list(self._widths.values()), dim=1), strict=True))
        prediction = derive_prediction(
            parts["probs"].contiguous(),
            parts["class_variance"].contiguous(),
            mutual_information=parts["mutual_information"][:, 0],
            aleatoric=parts["aleatoric"][:, 0].contiguous() if "aleatoric" in parts else None,
        )
        valid = parts["valid"][:, 0] > 0.5
        return prediction, parts.get("single_pass"), None if valid.all() else valid


def fill_missing(images: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Make pixels with a NaN in any channel void too, and set void pixels to 0, the normalised mean.

    `valid` is `(B, *spatial)` bool, or None where every pixel is valid. The caller's images are not changed.
    """
    known = ~images.isnan().any(dim=1)
    if valid is not None:
        known &= valid.to(known)
    if known.all():
        return images, None
    return images.masked_fill(~known[:, None], 0), known


def mark_void(prediction: Prediction, valid: Tensor | None) -> Prediction:
    """Outside `valid` the maps are NaN, the label is VOID and the label set is empty."""
    if valid is None:
        return prediction
    void = ~valid.to(prediction.labels.device)
    blanks: Mapping[torch.dtype, float] = {torch.int64: VOID, torch.bool: False}
    marked = {
        name: tensor.masked_fill(
            void if tensor.ndim == void.ndim else void[:, None], blanks.get(tensor.dtype, torch.nan)
        )
        for name, tensor in tensors_of(prediction).items()
    }
    return Prediction(**marked)
