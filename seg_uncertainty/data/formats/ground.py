"""The true area of a map's pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import import_extra
from seg_uncertainty.core.windows import Window

# A projection that is this near to true, as UTM is, counts at its stated pixel size.
_DISTORTION = 0.005
# Sizes are measured at so many points along each side of a window, and interpolated between them.
_POINTS = 17
_EARTH_CENTRED = "EPSG:4978"


@dataclass(frozen=True)
class Ground:
    """The m² that a raster's pixels cover on the WGS 84 ellipsoid. Any `stated` area holds for all."""

    crs: Any
    transform: Any
    stated: float | None = None

    @classmethod
    def of(cls, crs: Any, transform: Any, shape: tuple[int, ...]) -> "Ground | None":
        """None for a raster that is not placed on the Earth, or reaches beyond it."""
        if not crs or transform.is_identity or transform.is_degenerate:
            return None
        try:
            areas = cls(crs, transform)._at(*(np.linspace(0, size - 1, _POINTS) for size in shape))
        except Exception:  # GDAL's errors have no public type
            return None
        stated = abs(transform.determinant) * crs.linear_units_factor[1] ** 2 if crs.is_projected else np.nan
        is_true = (np.abs(areas / stated - 1) < _DISTORTION).all()
        return cls(crs, transform, stated if is_true else None) if np.isfinite(areas).all() else None

    def measured(self, window: Window) -> np.ndarray:
        """For each pixel of a window."""
        from scipy.interpolate import make_interp_spline

        known = [np.unique(np.linspace(part.start, part.stop - 1, _POINTS).round()) for part in window]
        areas = self._at(*known)
        for axis, (part, points) in enumerate(zip(window, known, strict=True)):
            curve = make_interp_spline(points, areas, k=min(3, len(points) - 1), axis=axis)
            areas = curve(np.arange(part.start, part.stop))
        return np.ascontiguousarray(areas)

    def _at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """From two short lines across the middle of each pixel."""
        rows, columns = np.meshgrid(rows, columns, indexing="ij")
        down, across = np.array([[0.25, 0.75, 0.5, 0.5], [0.5, 0.5, 0.25, 0.75]])[..., None, None]
        xs, ys = np.reshape(self.transform, (3, 3))[:2] @ [
            (columns + across).ravel(),
            (rows + down).ravel(),
            np.ones(4 * rows.size),
        ]
        points = import_extra("rasterio.warp", "geo").transform(self.crs, _EARTH_CENTRED, xs, ys, 0 * xs)
        top, bottom, left, right = np.array(points).T.reshape(4, *rows.shape, 3)
        return 4 * np.linalg.norm(np.cross(bottom - top, right - left), axis=-1)
