"""A fitted second opinion: what is stored of it, and running it on pictures."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.resizing import enlarged_window
from seg_uncertainty.core.windows import Window, crop, overlap, relative
from seg_uncertainty.second_opinion.encoder import Encoder, EncoderId, EncoderTile, PatchScale, batches_of
from seg_uncertainty.second_opinion.features import Encode
from seg_uncertainty.second_opinion.probe import CELLS, PatchProbe
from seg_uncertainty.second_opinion.products import greatest, linear
from seg_uncertainty.second_opinion.smoothing import along_edges

# Neighbouring blocks of a large input share tiles. So many values of them are kept.
_KEPT_VALUES = 2**26
# The encoder's tiles that one block touches, at most.
_SHARED_TILES = 16
# Novelty is the distance to so many of the bank's patches, and is worked out for so many patches at once.
_NEAREST, _AT_ONCE = 3, 2**10

ReadWindow = Callable[[Window], Tensor]
# A tile, and the slice of a volume that it lies on.
_Piece = tuple[EncoderTile, Window]


@dataclass(frozen=True, eq=False)
class SecondOpinion:
    """All of a second opinion but its encoder's weights.

    Attributes:
        bands: The bands that the pictures were made of, from 1; empty for the usual ones.
        bank: Features of the references' patches: `(N, D)` float16, of unit length.
        unknown_above: The novelty that the reference and calibration images rarely reach.
        normalization: That of the network's input, where the pictures can be recovered from it.
        precision: That of the encoder's arithmetic.
    """

    encoder: EncoderId
    scale: PatchScale
    bands: tuple[int, ...]
    probe: PatchProbe
    bank: Tensor
    unknown_above: float = 0.0
    normalization: dict[str, Any] | None = None
    precision: str = "fp32"

    def to_json(self) -> dict[str, Any]:
        """All but the probe and the bank."""
        return {
            "encoder": asdict(self.encoder),
            "scale": asdict(self.scale),
            "bands": list(self.bands),
            "unknown_above": self.unknown_above,
            "normalization": self.normalization,
            "precision": self.precision,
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
            precision=stored["precision"],
        )

    def load_encoder(self, encoder_name: str | None, device: torch.device) -> Encoder:
        """The encoder that it was fitted with, from where that was then, or from `encoder_name`."""
        name = encoder_name or self.encoder.name
        revision = self.encoder.revision if name == self.encoder.name else None
        encoder = Encoder(name, device, self.precision, revision)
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
        count = self._probe.classes + 1
        return TileReader(shape, picture, self.opinion.scale, self._fields, count, self.device)

    def _fields(self, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            features = self._encode(pictures, patches)
            last_layer = features[..., -self._bank.shape[1] :]
            unlike = F.interpolate(
                novelty(self._bank, last_layer)[:, None], scale_factor=CELLS, mode="bilinear"
            )
            fields = torch.cat([self._probe.logits(features), unlike], dim=1)
            return along_edges(fields, pictures.to(self.device))


class TileReader:
    """Reads any window of the `count` fields that `fields_of` gives tiles. Volumes go slice by slice."""

    def __init__(
        self,
        shape: tuple[int, ...],
        picture: ReadWindow,
        scale: PatchScale,
        fields_of: Encode,
        count: int,
        device: torch.device,
    ) -> None:
        self._plane, self._picture, self._scale = shape[:2], picture, scale
        self._fields_of, self._device = fields_of, device
        [first] = scale.tiles(self._plane, (slice(0, 1), slice(0, 1)))
        self._room = max(4, _KEPT_VALUES // (4 * math.prod(first.patches) * count * CELLS**2))
        self._latest: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, window: Window) -> Tensor:
        depths: list[Window] = [()]
        if len(window) == 3:
            depths = [(slice(at, at + 1),) for at in range(window[2].start, window[2].stop)]
        tiles = self._scale.tiles(self._plane, window[:2])
        result = None
        for (tile, depth), fields in self._with_fields(itertools.product(tiles, depths)):
            shared = overlap(tile.core, window[:2])
            assert shared is not None
            values = enlarged_window(fields, _sides(tile.seen), relative(shared, tile.seen))
            if shared == window:  # the one piece
                result = values
                continue
            if result is None:
                result = values.new_empty(*values.shape[:2], *_sides(window))
            crop(result, window, (*shared, *depth)).copy_(values[..., None] if depth else values)
        assert result is not None
        return result

    def _with_fields(self, pieces: Iterable[_Piece]) -> Iterator[tuple[_Piece, Tensor]]:
        for batch in batches_of(pieces, lambda piece: piece[0].size, self._device):
            keys = [tuple(span.start for span in (*tile.core, *depth)) for tile, depth in batch]
            missing = {key: piece for key, piece in zip(keys, batch, strict=True) if key not in self._latest}
            if missing:
                pictures = torch.cat([self._picture_of(*piece) for piece in missing.values()])
                found = self._fields_of(pictures, batch[0][0].patches)
                self._latest.update(zip(missing, found.chunk(len(missing)), strict=True))
            for key, piece in zip(keys, batch, strict=True):
                self._latest[key] = self._latest.pop(key)  # the least recently used is first
                yield piece, self._latest[key]
            while len(self._latest) > self._room:
                del self._latest[next(iter(self._latest))]

    def _picture_of(self, tile: EncoderTile, depth: Window) -> Tensor:
        picture = self._picture((*tile.seen, *depth))
        return picture[..., 0] if depth else picture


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
    near = [greatest(linear(some, bank), count)[0].mean(dim=1) for some in rows.split(_AT_ONCE)]
    return (1 - torch.cat(near)).clamp_min_(0).view(features.shape[:-1])


def _sides(window: Window) -> list[int]:
    return [span.stop - span.start for span in window]
