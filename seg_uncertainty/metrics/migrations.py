"""Upgrading a stored metric state, in memory, to the version that `MetricSuite.state` gives."""

from collections.abc import Mapping

import numpy as np

from seg_uncertainty.core.errors import check_format_version

STATE_VERSION = 2


def upgraded(state: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    version, classes, _ = state["header"].tolist()
    check_format_version(version, STATE_VERSION, "the stored metric state")
    return _from_1(state, classes) if version == 1 else state


def _from_1(state: Mapping[str, np.ndarray], classes: int) -> dict[str, np.ndarray]:
    """It had no confusion matrix, and pixels without a prediction were void.

    Release 0.1 did not count the ordinary pass's labels either.
    """
    names = [f"{overlap}.unpredicted" for overlap in ("overlap", "single_pass_overlap", "suggestions")]
    names += [f"single_pass_overlap.{sum}" for sum in ("hits", "true", "predicted", "variance")]
    missing = {name: np.zeros(classes, np.int64) for name in names}
    missing["confusion.cells"] = np.zeros((2, 0), np.int64)
    return missing | dict(state)
