"""Holding a written file to the package's own maps, before it is kept."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from seg_uncertainty.checkpoints.onnx_file import OnnxFile
from seg_uncertainty.checkpoints.onnx_session import OnnxSession
from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.exporting.graph import outputs_of
from seg_uncertainty.sampling.network import first_accepted

TOLERANCE = 1e-3
# Batches and sizes, by the number of spatial axes. None of them is the traced one.
SHAPES: dict[int, list[tuple[int, ...]]] = {
    2: [(1, 64, 96), (3, 45, 37), (1, 131, 70)],
    3: [(1, 32, 32, 32), (3, 9, 21, 13), (1, 37, 18, 35)],
}
# Where two classes tie, rounding picks the label or the runner-up.
_TIES = 1e-3
# Rounding can also pick another winner of a pooling. That strikes some inputs, and a real fault all.
_TRIES = 4


def noise(batch: int, channels: int, *spatial: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(batch, channels, *spatial, generator=generator, dtype=torch.float32, device="cpu")


def check_export(path: Path, predict: Callable[[Tensor], Prediction]) -> None:
    session = OnnxSession(OnnxFile.read(path, whole=True), None, None)
    for batch, *spatial in SHAPES[len(session.sides)]:
        images = (noise(batch, session.channels, *spatial, seed=seed) for seed in range(_TRIES))
        if all(fault := _fault(session, each, outputs_of(predict(each))) for each in images):
            raise ModelError(
                f"on images of {' by '.join(map(str, spatial))} in batches of {batch}, the ONNX model's "
                f"{fault}; the network may branch on its input's size, which --resize would fix"
            )


def _fault(session: OnnxSession, images: Tensor, expected: dict[str, Tensor]) -> str | None:
    size = tuple(images.shape[2:])
    found = first_accepted(lambda _: session.run(images, list(expected)), [size], size, images)
    for name, values in expected.items():
        if found[name].shape != values.shape:
            return f"{name} has the shape {tuple(found[name].shape)}"
        apart = ~torch.isclose(found[name].double(), values.double(), TOLERANCE, TOLERANCE)
        if (share := float(apart.double().mean())) > _TIES:
            return f"{name} is more than {TOLERANCE} from ours in {share:.1%} of its values"
    return None
