"""A fitted second opinion: what is stored of it, and running it on pictures."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.resizing import enlarged_window
from seg_uncertainty.core.windows import Window, crop, overlap
from seg_uncertainty.second_opinion.encoder import Encoder, EncoderId, PatchScale
from seg_uncertainty.second_opinion.features import Encode
from seg_uncertainty.second_opinion.probe import CELLS, PatchProbe
from seg_uncertainty.second_opinion.smoothing import along_edges

# Neighbouring blocks of a large input share tiles. So many values of them are kept.
_KEPT_VALUES = 2**26
# The encoder's tiles that one block touches, at most.
_SHARED_TILES = 16
# Novelty is the distance to so many of the bank's patches, and is worked out for so many patches at once.
_NEAREST, _AT_ONCE = 3, 2**10

ReadWindow = Callable[[Window], Tensor]


@dataclass(frozen=True, eq=False)
class SecondOpinion:
    """All of a second opinion but its encoder's weights.

    Attributes:
        bands: The bands that the pictures were made of, from 1; empty for the usual ones.
        bank: Features of the references' patches: `(N, D)` float16, of unit length.
        unknown_above: The novelty that the reference and calibration images rarely reach.
        normalization: That of the network's input, where the pictures can be recovered from it.
    """

    encoder: EncoderId
    scale: PatchScale
    bands: tuple[int, ...]
    probe: PatchProbe
    bank: Tensor
    unknown_above: float = 0.0
    normalization: dict[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        """All but the probe and the bank."""
        return {
            "encoder": asdict(self.encoder),
            "scale": asdict(self.scale),
            "bands": list(self.bands),
            "unknown_above": self.unknown_above,
            "normalization": self.normalization,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], probe: PatchProbe, bank: Tensor) -> "SecondOpinion":
        return cls(
            encoder=EncoderId(**stored["encoder"]),
            scale=PatchScale(**stored["scale"]),
            bands=tuple(stored["bands"]),
            probe=probe,
            bank=bank,
            unknown_above=stored["unknown_above"],
            normalization=stored["normalization"],
        )

    def load_encoder(self, encoder_name: str | None, device: torch.device, dtype: torch.dtype) -> Encoder:
        """The encoder that it was fitted with, from where that was then, or from `encoder_name`."""
        name = encoder_name or self.encoder.name
        revision = self.encoder.revision if name == self.encoder.name else None
        encoder = Encoder(name, device, dtype, revision)
        if not encoder.has_weights(self.encoder.sha256):
            raise InputError(
                f"{name} has other weights than the {self.encoder.name} that the second opinion was "
                "fitted with; give those as --opinion-model, or calibrate again"
            )
        return encoder


class OpinionModel:
    """A second opinion that is ready to run, on its encoder's device. `encode` may give kept features."""

    def __init__(self, opinion: SecondOpinion, encoder: Encoder, encode: Encode | None = None) -> None:
        self.opinion = opinion
        self.device = encoder.device
        self._encode = encode or encoder.features
        self._probe = opinion.probe.to(self.device)
        self._bank = opinion.bank.to(self.device, torch.float32)

    def reader(self, shape: tuple[int, ...], picture: ReadWindow) -> ReadWindow:
        """Reads `(B, K + 1, *window)`: the class logits and the novelty."""
        return tile_reader(shape, picture, self.opinion.scale, self._fields, self._probe.classes + 1)

    def _fields(self, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        pictures = pictures.to(self.device)
        with torch.autocast(pictures.device.type, enabled=False):
            features = self._encode(pictures, patches)
            last_layer = features[..., -self._bank.shape[1] :]
            unlike = F.interpolate(
                novelty(self._bank, last_layer)[:, None], scale_factor=CELLS, mode="bilinear"
            )
            return along_edges(torch.cat([self._probe.logits(features), unlike], dim=1), pictures)


def tile_reader(
    shape: tuple[int, ...],
    picture: ReadWindow,
    scale: PatchScale,
    fields_of: Callable[[Tensor, tuple[int, int]], Tensor],
    count: int,
) -> ReadWindow:
    """Reads any window of the `count` fields that `fields_of` gives a tile. Volumes go slice by slice."""
    plane = shape[:2]
    [first] = scale.tiles(plane, (slice(0, 1), slice(0, 1)))
    tile_values = 4 * math.prod(first.patches) * count * CELLS**2

    @lru_cache(max(4, _KEPT_VALUES // tile_values))
    def fields_at(top: int, left: int, depth: int | None) -> Tensor:
        [tile] = scale.tiles(plane, (slice(top, top + 1), slice(left, left + 1)))
        if depth is None:
            return fields_of(picture(tile.seen), tile.patches)
        return fields_of(picture((*tile.seen, slice(depth, depth + 1)))[..., 0], tile.patches)

    def read_plane(window: Window, depth: int | None) -> Tensor:
        result = None
        for core, seen, _ in scale.tiles(plane, window):
            shared = overlap(core, window)
            assert shared is not None
            within_tile = tuple(
                slice(span.start - start.start, span.stop - start.start)
                for span, start in zip(shared, seen, strict=True)
            )
            fields = fields_at(core[0].start, core[1].start, depth)
            values = enlarged_window(fields, _sides(seen), within_tile)
            if shared == window:
                return values
            if result is None:
                result = values.new_empty(*values.shape[:2], *_sides(window))
            crop(result, window, shared).copy_(values)
        assert result is not None
        return result

    def read(window: Window) -> Tensor:
        if len(shape) == 2:
            return read_plane(window, None)
        depths = range(window[2].start, window[2].stop)
        return torch.stack([read_plane(window[:2], depth) for depth in depths], dim=-1)

    return read


def opinion_models(
    opinions: Sequence[SecondOpinion], encoder: Encoder, encode: Encode | None = None
) -> list[OpinionModel]:
    """One for each problem. Those of overlapping classes share the features of their latest tiles."""
    encode = encode or encoder.features
    if len(opinions) > 1:
        encode = remembering(encode)
    return [OpinionModel(opinion, encoder, encode) for opinion in opinions]


def remembering(encode: Encode) -> Encode:
    """For several problems that look at the same tiles in turn."""
    latest: deque[tuple[Tensor, Tensor]] = deque(maxlen=_SHARED_TILES)

    def features(pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        for seen, known in latest:
            if known.shape[1:3] == patches and torch.equal(seen, pictures):
                return known
        latest.append((pictures, encode(pictures, patches)))
        return latest[-1][1]

    return features


def novelty(bank: Tensor, features: Tensor) -> Tensor:
    """One less the mean cosine similarity of `(..., D)` features to the nearest in the `(N, D)` bank.

    After Galesso, Argus and Brox, arXiv 2211.06660.
    """
    rows = F.normalize(features.flatten(0, -2).float(), dim=1)
    count = min(_NEAREST, len(bank))
    near = [(some @ bank.T).topk(count, sorted=False).values.mean(dim=1) for some in rows.split(_AT_ONCE)]
    return (1 - torch.cat(near)).clamp_min_(0).view(features.shape[:-1])


def _sides(window: Window) -> list[int]:
    return [span.stop - span.start for span in window]
