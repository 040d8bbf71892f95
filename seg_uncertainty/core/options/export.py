"""The settings of `export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.model import NetworkOptions
from seg_uncertainty.core.options.option import option
from seg_uncertainty.core.options.sampling import SamplingOptions


@dataclass(frozen=True, kw_only=True)
class ExportOptions(NetworkOptions):
    checkpoint: Path | None = option(
        "The weights: our model.safetensors, a state dict, a Lightning .ckpt, a safetensors file or an "
        "smp save_pretrained folder.",
        None,
    )
    calibration: Path | None = option(
        "A file from `calibrate`, with --one-pass or a distilled network. It adds error_probability.", None
    )
    out: Path = option("The file to write, such as model.onnx. It replaces an earlier export, and no other.")
    classes: str | None = option("A class table or a count of classes. Default: the checkpoint's.", None)
    ignore: int | None = option("The void label. Default: the checkpoint's.", None)
    output: Literal["auto", "logits", "probabilities"] = option("What the network returns.", "auto")
    size_multiple: int = option("The file pads its input to a multiple of this.", 32)

    # The file draws nothing, so these are no flags here.
    add_dropout: ClassVar[None] = None  # type: ignore[misc]
    dropout_at: ClassVar[tuple[()]] = ()  # type: ignore[misc]
    dropout_kind: ClassVar[str] = "element"  # type: ignore[misc]

    def _check(self) -> None:
        if self.out.suffix.lower() != ".onnx":
            raise InputError(f"--out must name a file that ends in .onnx; got {self.out}")
        self.sampling()

    def sampling(self) -> SamplingOptions:
        return SamplingOptions(
            one_pass=True, plan=False, device="cpu", output=self.output, size_multiple=self.size_multiple
        )
