"""The command `export`."""

from pathlib import Path

from pydantic import field_validator

from seg_uncertainty.commands.command import command, loading_libraries
from seg_uncertainty.core.options.base import option
from seg_uncertainty.core.options.data import ClassMapOptions
from seg_uncertainty.core.options.run import GivenCalibration
from seg_uncertainty.core.options.sampling import (
    OutputOptions,
)
from seg_uncertainty.core.options.sources import (
    ONE_CHECKPOINT_HELP,
    ArchitectureOptions,
    Checkpoints,
    InputOptions,
    Network,
)
from seg_uncertainty.core.options.values import File


class ExportOptions(OutputOptions, InputOptions, ArchitectureOptions, ClassMapOptions):
    checkpoint: Checkpoints = option(ONE_CHECKPOINT_HELP, default=(), max_length=1, identity=False)
    calibration: GivenCalibration = option(
        "A file from `calibrate`, with --one-pass or a distilled network. It adds error_probability.",
        default=None,
    )
    out: File = option("The file to write, such as model.onnx. It replaces an earlier export, and no other.")

    @field_validator("out")
    @classmethod
    def _named_as_onnx(cls, out: Path) -> Path:
        if out.suffix.lower() != ".onnx":
            raise ValueError("a file that ends in .onnx")
        return out


@command(ExportOptions, "Write one ONNX file that gives the labels and the maps.", one_of=("checkpoint",))
def export(options: ExportOptions) -> Path:
    """Write one ONNX file that gives the labels and the maps from one pass, check it, and return its path.

    >>> path = su.export(model=network, classes=["sky", "road"], normalization="unit", out="model.onnx")
    >>> su.predict(checkpoint=path, images="images", out="from_onnx").map("0", "entropy").shape
    (16, 16)
    """
    with loading_libraries():
        from seg_uncertainty.exporting.export import export_network

    export_network(options.group(Network), options.calibration, options.out)
    return options.out
