"""What a calibration stores of its second opinion, and asking it about pictures."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.resizing import enlarged_window
from seg_uncertainty.core.windows import Window, crop
from seg_uncertainty.second_opinion.bank import novelty
from seg_uncertainty.second_opinion.edges import along_edges
from seg_uncertainty.second_opinion.encoder import Encoder
from seg_uncertainty.second_opinion.pieces import Piece, Scale
from seg_uncertainty.second_opinion.probe import CELLS, Probe

# Neighbouring blocks of a large input share pieces. So many values of them are kept.
_KEPT_VALUES = 2**26
Reader = Callable[[Window], Tensor]


@dataclass(frozen=True, eq=False)
class SecondOpinion:
    """All of a second opinion but its encoder's weights.

    Attributes:
        encoder: Its `name` and `sha256`.
        bands: The bands that the pictures were made of, from 1; empty for the usual ones.
        bank: `(N, D)` float16, of unit length.
        unknown_above: The novelty that the reference and calibration images rarely reach.
        normalization: That of the network's input, where the pictures can be recovered from it.
    """

    encoder: dict[str, Any]
    scale: Scale
    bands: tuple[int, ...]
    probe: Probe
    bank: Tensor
    unknown_above: float = 0.0
    normalization: dict[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        stated = {"scale": asdict(self.scale), "bands": list(self.bands)}
        return {key: getattr(self, key) for key in ("encoder", "unknown_above", "normalization")} | stated

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], probe: Probe, bank: Tensor) -> "SecondOpinion":
        parts = {"scale": Scale(**stored["scale"]), "bands": tuple(stored["bands"])}
        return cls(**{**stored, **parts}, probe=probe, bank=bank)

    def load_encoder(self, given: str | None, device: torch.device, dtype: torch.dtype) -> Encoder:
        """The one that it was fitted with, from where it was then, or from the place `given`."""
        name = given or self.encoder["name"]
        encoder = Encoder(name, device, dtype)
        if encoder.sha256 != self.encoder["sha256"]:
            raise InputError(
                f"{name} has other weights than the {self.encoder['name']} that the second opinion was "
                "fitted with; give those as --opinion-model, or calibrate again"
            )
        return encoder


class Adviser:
    """A second opinion together with its encoder, on that one's device. `encode` may stand in for that."""

    def __init__(
        self,
        opinion: SecondOpinion,
        encoder: Encoder,
        encode: Callable[[Tensor, tuple[int, int]], Tensor] | None = None,
    ) -> None:
        self._encode = encode or encoder.features
        self.opinion, self.encoder, device = opinion, encoder, encoder.device
        self._probe = Probe(**{name: value.to(device) for name, value in vars(opinion.probe).items()})
        self._bank = opinion.bank.to(device, torch.float32)

    def about(self, shape: tuple[int, ...], picture: Reader) -> Reader:
        """Reads `(B, K + 1, *window)`: the class logits and the novelty. Volumes go slice by slice."""
        scale, plane = self.opinion.scale, shape[:2]
        [first] = scale.pieces(plane, (slice(0, 1),) * 2)
        values = 4 * math.prod(first.patches) * (len(self._probe.output) + CELLS**2)

        @lru_cache(max(4, _KEPT_VALUES // values))
        def fields(top: int, left: int, *depth: int) -> Tensor:
            [piece] = scale.pieces(plane, (slice(top, top + 1), slice(left, left + 1)))
            pictures = picture((*piece.seen, *(slice(at, at + 1) for at in depth)))
            return self._fields(pictures[..., 0] if depth else pictures, piece)

        def read_plane(window: Window, *depth: int) -> Tensor:
            result = None
            for core, seen, _ in scale.pieces(plane, window):
                shared = tuple(
                    slice(max(a.start, b.start), min(a.stop, b.stop))
                    for a, b in zip(core, window, strict=True)
                )
                inner = tuple(
                    slice(a.start - b.start, a.stop - b.start) for a, b in zip(shared, seen, strict=True)
                )
                sides = [part.stop - part.start for part in seen]
                part = enlarged_window(fields(core[0].start, core[1].start, *depth), sides, inner)
                if shared == window:
                    return part
                if result is None:
                    result = part.new_empty(*part.shape[:2], *(axis.stop - axis.start for axis in window))
                crop(result, window, shared).copy_(part)
            assert result is not None
            return result

        def read(window: Window) -> Tensor:
            if len(shape) == 2:
                return read_plane(window)
            return torch.stack(
                [read_plane(window[:2], at) for at in range(window[2].start, window[2].stop)], dim=-1
            )

        return read

    def _fields(self, pictures: Tensor, piece: Piece) -> Tensor:
        pictures = pictures.to(self.encoder.device)
        with torch.autocast(pictures.device.type, enabled=False):
            features = self._encode(pictures, piece.patches)
            unlike = novelty(self._bank, features[..., -self.encoder.width :])[:, None]
            unlike = F.interpolate(unlike, scale_factor=CELLS, mode="bilinear")
            return along_edges(torch.cat([self._probe.logits(features), unlike], dim=1), pictures)
