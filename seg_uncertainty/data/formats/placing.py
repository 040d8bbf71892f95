"""Putting a volume of labels on the grid of its scan, by where both lie in the patient."""

from pathlib import Path

import numpy as np

from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.scan import Scan
from seg_uncertainty.data.formats.source import ImageSource, Pixels, find_valid

# Headers are rounded, so grids that agree to this share of a voxel are the same.
SLACK = 0.25
EXPORT = "export it on the scan's grid"


class Placer:
    """Places the parts of one mask. `finish` then says what did not fit."""

    def __init__(self, path: Path, image: ImageSource) -> None:
        self._path, self._image = path, image
        self._inside = self._outside = 0
        self._resampled = False

    def place(self, values: np.ndarray, affine: np.ndarray) -> tuple[Window, np.ndarray] | None:
        """The window of the scan that holds all but 0 of `values`, and its values. None if there is none."""
        if not (total := np.count_nonzero(values)):
            return None
        box = [np.flatnonzero(values.any(axis=tuple({0, 1, 2} - {axis})))[[0, -1]] for axis in range(3)]
        values = values[tuple(slice(first, last + 1) for first, last in box)]
        to_scan = np.linalg.solve(self._image.geometry.placement, affine)
        steps, corner = to_scan[:3, :3], (to_scan @ [*(first for first, _ in box), 1])[:3]
        axes = np.abs(steps).argmax(axis=1)
        along = steps[range(3), axes]
        drift = np.abs(steps) @ values.shape - np.abs(along) * np.take(values.shape, axes)
        if len(set(axes)) < 3 or not drift.max() <= SLACK:
            raise InputError(f"the mask {self._path} lies at an angle to {self._image.path}; {EXPORT}")
        values = values.transpose(axes)
        window, taken, within = [], [], []
        for start, step, size, side in zip(corner, along, values.shape, self._image.shape, strict=True):
            centres = start + step * np.arange(size)
            within.append((centres >= -0.5) & (centres < side - 0.5))
            self._resampled |= np.abs(centres - round(start) - np.sign(step) * np.arange(size)).max() > SLACK
            nearest = np.floor((np.arange(side) - start) / step + 0.5).astype(int)
            covered = np.flatnonzero((nearest >= 0) & (nearest < size))
            window.append(slice(int(covered[0]), int(covered[-1]) + 1) if covered.size else slice(0, 0))
            taken.append(nearest[covered])
        inside = total if all(map(np.all, within)) else np.count_nonzero(values[np.ix_(*within)])
        self._inside += int(inside)
        self._outside += int(total - inside)
        return tuple(window), values[np.ix_(*taken)]

    def finish(self) -> None:
        path, scan = self._path, self._image.path
        if self._outside and not self._inside:
            raise InputError(f"the mask {path} lies wholly outside {scan}; give each scan its own mask")
        if self._outside:
            share = self._outside / (self._inside + self._outside)
            warn(f"{100 * share:.3g}% of what is labelled in {path} lies outside {scan}, and is left out")
        if self._resampled:
            warn(f"the mask {path} is on another grid than {scan}, so each voxel takes the nearest label")


class PlacedMask(ImageSource):
    """A volume on the grid of its scan. It is 0 where it does not reach."""

    def __init__(self, mask: ImageSource, image: ImageSource) -> None:
        super().__init__(mask.path, mask=True)
        self.shape, self.channels, self.dtype = image.shape, mask.channels, mask.dtype
        self._stored, self._placer = mask, Placer(mask.path, image)

    def _decode(self) -> Pixels:
        values = np.zeros((*self.shape, self.channels), self.dtype)
        with self._stored as stored:
            for channel, own in enumerate(np.moveaxis(stored.read()[0], -1, 0)):
                if placed := self._placer.place(own, stored.geometry.placement):
                    values[..., channel][placed[0]] = placed[1]
        self._placer.finish()
        return values, find_valid(values)


def needs_placing(mask: ImageSource, image: ImageSource) -> bool:
    """Many tools save a NIfTI with a careless header, so one is only reordered to fit another."""
    if not (isinstance(mask, Scan) and len(image.shape) == 3):
        return False
    known = mask.geometry.placed and image.geometry.placed
    if not known or (mask.shape == image.shape and image.geometry.matches(mask.geometry, mask.shape)):
        return False
    return not mask.kind == image.kind == "volume" or is_reordered(mask, image)


def is_reordered(volume: ImageSource, image: ImageSource) -> bool:
    """Whether it has the very voxels of the scan, in whatever order and direction of the axes."""
    to_scan = np.linalg.pinv(image.geometry.placement) @ volume.geometry.placement
    steps = to_scan[:3, :3]
    ends = np.c_[np.full(3, -0.5), np.subtract(volume.shape, 0.5)]
    ends = np.sort(steps @ ends + to_scan[:3, 3:], axis=1) + 0.5
    drift = np.abs(steps - steps.round()) @ volume.shape
    return bool(
        (np.abs(steps.round()).sum(axis=1) == 1).all()
        and max(drift.max(), np.abs(ends - np.c_[np.zeros(3), image.shape]).max()) <= SLACK
    )
