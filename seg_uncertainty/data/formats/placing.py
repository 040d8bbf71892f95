"""Putting a mask on the grid of its image, by where both lie in the patient or on the map."""

import math
from pathlib import Path
from typing import Literal

import numpy as np

from seg_uncertainty.core.errors import InputError, import_extra, warn
from seg_uncertainty.core.windows import Window, grid, whole
from seg_uncertainty.data.formats.georeference import RasterGeometry, interpolated
from seg_uncertainty.data.formats.no_data import find_valid
from seg_uncertainty.data.formats.scan import LPS_TO_RAS, VolumeGeometry
from seg_uncertainty.data.formats.source import ImageSource, Pixels, reading

# Headers are rounded, so grids that agree to this share of a voxel are the same.
SLACK = 0.25
EXPORT = "export it on the scan's grid"
# About so many pixels of a raster mask are held at once, along each side.
_SIDE = 2048

MaskPosition = Literal["auto", "header", "ignore"]


def on_grid_of(mask: ImageSource, image: ImageSource, position: MaskPosition = "auto") -> ImageSource:
    """The mask where its header puts it. One that says nothing of its place comes back as it is."""
    if position == "ignore":
        return mask
    if isinstance(mask.geometry, RasterGeometry) and isinstance(image.geometry, RasterGeometry):
        if mask.geometry.placed and image.geometry.placed and not _same_grid(mask, image):
            return PlacedRaster(mask, image)
        return mask
    if not needs_placing(mask, image):
        return mask
    if position == "auto" and mask.shape == image.shape and not is_reordered(mask, image):
        # An array is often saved with a careless header: ITK's default, a spacing alone, or another scan's.
        if np.array_equal(mask.geometry.affine, LPS_TO_RAS):
            return mask
        if mask.kind == image.kind == "volume" or not mask.geometry.affine[:3, 3].any():
            raise InputError(
                f"the mask {mask.path} has the size of {image.path}, and its header places it elsewhere; "
                "give --mask-position header if that is right, or --mask-position ignore if its voxels "
                "line up as they are stored"
            )
    return PlacedMask(mask, image)


class Placer:
    """Places the pieces of one mask. `finish` then says what did not fit."""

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
        steps = to_scan[:3, :3]
        corner = (to_scan @ [*(first for first, _ in box), 1])[:3]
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
            warn(f"{100 * share:.3g}% of what is drawn in {path} lies outside {scan}, and is left out")
        if self._resampled:
            warn(f"the mask {path} is on another grid than {scan}, so each voxel takes the nearest class")


class PlacedMask(ImageSource):
    """A volume on the grid of its scan. It is 0 where it does not reach."""

    def __init__(self, mask: ImageSource, image: ImageSource) -> None:
        super().__init__(mask.path, mask=True)
        self.shape, self.channels, self.dtype = image.shape, mask.channels, mask.dtype
        self._stored, self._placer = mask, Placer(mask.path, image)
        self._affine = mask.geometry.placement_beside(image.geometry)

    def _decode(self) -> Pixels:
        values = np.zeros((*self.shape, self.channels), self.dtype)
        with self._stored as stored:
            for channel, own in enumerate(np.moveaxis(stored.read()[0], -1, 0)):
                if placed := self._placer.place(own, self._affine):
                    values[..., channel][placed[0]] = placed[1]
        self._placer.finish()
        return values, find_valid(values)


class PlacedRaster(ImageSource):
    """A raster mask on the grid of its image, a window at a time. It has no data where it does not reach."""

    def __init__(self, mask: ImageSource, image: ImageSource) -> None:
        super().__init__(mask.path, mask=True)
        self._stored, self.geometry, self.shape = mask, image.geometry, image.shape
        self.channels, self.dtype = mask.channels, mask.dtype
        self.palette, self.nodata = mask.palette, mask.nodata
        height, width = self.shape
        corners = self._in_mask(*np.meshgrid([-0.5, height - 0.5], [-0.5, width - 0.5])).reshape(-1, 2)
        low, high = corners.min(axis=0), corners.max(axis=0)
        if not ((high > 0) & (low < mask.shape)).all():
            raise InputError(
                f"the header of the mask {mask.path} places it wholly outside {image.path}; give each image "
                "its own mask, or --mask-position ignore if its pixels line up as they are stored"
            )
        finer = math.sqrt(np.prod(high - low) / (height * width))
        self._side = max(1, int(_SIDE / max(1, finer)))

    def read(self, window: Window | None = None) -> Pixels:
        axes = zip(window or whole(self.shape), self.shape, strict=True)
        spans = [range(*part.indices(size)) for part, size in axes]
        shape = [len(span) for span in spans]
        values = np.zeros((*shape, self.channels), self.dtype)
        valid = np.zeros(shape, bool)
        for block in grid(shape, (self._side, self._side)):
            pieces = (span[part] for span, part in zip(spans, block, strict=True))
            self._fill(values[block], valid[block], tuple(slice(part.start, part.stop) for part in pieces))
        return values, None if valid.all() else valid

    def close(self) -> None:
        self._stored.close()

    def _fill(self, values: np.ndarray, valid: np.ndarray, window: Window) -> None:
        """Give each pixel the label under its centre."""
        # A centre often lies just on an edge, where rounding must not choose the side.
        nearest = np.floor(interpolated(self._in_mask, window) + 1e-4).astype(np.int64)
        inside = ((nearest >= 0) & (nearest < self._stored.shape)).all(axis=-1)
        if not inside.any():
            return
        wanted = nearest[inside]
        first, last = wanted.min(axis=0), wanted.max(axis=0)
        labels, known = self._stored.read(tuple(map(slice, first.tolist(), (last + 1).tolist())))
        index = tuple((wanted - first).T)
        values[inside] = labels[index]
        valid[inside] = True if known is None else known[index]

    def _in_mask(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The mask's row and column, along a last axis, at the centres of these pixels of the image."""
        image = self.geometry
        mask = self._stored.geometry
        ones = np.ones(rows.size)
        xs, ys, _ = image.matrix @ [columns.ravel() + 0.5, rows.ravel() + 0.5, ones]
        with reading(self.path):
            if image.crs and mask.crs and image.crs != mask.crs:
                xs, ys = import_extra("rasterio.warp", "geo").transform(image.crs, mask.crs, xs, ys)
        across, down, _ = np.linalg.solve(mask.matrix, [xs, ys, ones])
        return np.stack([down, across], axis=-1).reshape(*rows.shape, 2)


def needs_placing(volume: ImageSource, image: ImageSource) -> bool:
    """Whether the headers of both say where they lie, and put them on different grids."""
    own, scan = volume.geometry, image.geometry
    if not (isinstance(own, VolumeGeometry) and isinstance(scan, VolumeGeometry)):
        return False
    if not (own.oriented and scan.oriented) or _same_grid(volume, image):
        return False
    return own.placed or is_reordered(volume, image)


def _same_grid(mask: ImageSource, image: ImageSource) -> bool:
    return mask.shape == image.shape and image.geometry.matches(mask.geometry, mask.shape)


def is_reordered(volume: ImageSource, image: ImageSource) -> bool:
    """Whether it has the very voxels of the scan, in whatever order and direction of the axes."""
    to_scan = np.linalg.pinv(image.geometry.placement) @ volume.geometry.placement_beside(image.geometry)
    steps = to_scan[:3, :3]
    ends = np.c_[np.full(3, -0.5), np.subtract(volume.shape, 0.5)]
    ends = np.sort(steps @ ends + to_scan[:3, 3:], axis=1) + 0.5
    drift = np.abs(steps - steps.round()) @ volume.shape
    return bool(
        (np.abs(steps.round()).sum(axis=1) == 1).all()
        and max(drift.max(), np.abs(ends - np.c_[np.zeros(3), image.shape]).max()) <= SLACK
    )
