"""The command `calibrate`."""

from typing import TYPE_CHECKING

from seg_uncertainty.commands.command import SOURCES, command, loading_libraries
from seg_uncertainty.core.options.run import CalibrateOptions

if TYPE_CHECKING:
    from seg_uncertainty.calibration.calibration import AnyCalibration


@command(
    CalibrateOptions,
    "Learn how a network errs, from held-out images with masks.",
    one_of=SOURCES,
    first_only=True,
)
def calibrate(options: CalibrateOptions) -> "AnyCalibration":
    """Learn how a network errs from held-out images with masks, save that calibration, and return it.

    >>> data = {"checkpoint": "run", "images": "images"}
    >>> calibration = su.calibrate(**data, masks="masks", out="calibration.safetensors")
    >>> su.predict(**data, calibration="calibration.safetensors", out="calibrated").run["style"]["map"]
    'error_probability'
    """
    with loading_libraries():
        from seg_uncertainty.pipeline.calibrate import calibrate_folder

    return calibrate_folder(options)
