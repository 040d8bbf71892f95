"""How far a predicted structure's surface lies from the true one."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage


def hd95(
    labels: np.ndarray, target: np.ndarray, classes: int, spacing: Sequence[float]
) -> list[float | None]:
    """For each class, the greater of the two 95th percentiles of the distance from one surface to the other.

    A surface is the voxels with a face on another class. It is None for a class that either side lacks.
    """
    boxes = zip(*(ndimage.find_objects(each + 1, classes) for each in (labels, target)), strict=True)
    distances: list[float | None] = []
    for channel, (first, second) in enumerate(boxes):
        if first is None or second is None:
            distances.append(None)
            continue
        box = tuple(
            slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
        )
        ours, theirs = (_surface(each[box] == channel) * spacing for each in (labels, target))
        distances.append(max(_far(ours, theirs), _far(theirs, ours)))
    return distances


def _surface(inside: np.ndarray) -> np.ndarray:
    return np.argwhere(inside & ~ndimage.binary_erosion(inside))


def _far(points: np.ndarray, surface: np.ndarray) -> float:
    from scipy.spatial import KDTree

    return float(np.percentile(KDTree(surface, balanced_tree=False).query(points)[0], 95))
