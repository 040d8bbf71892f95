"""The network inside a file that `export` wrote, as a source of one sample."""

from collections.abc import Iterator

from torch import Tensor

from seg_uncertainty.checkpoints.exported import INNER, Exported
from seg_uncertainty.checkpoints.onnx_session import OnnxSession
from seg_uncertainty.sampling.boundary import Boundary
from seg_uncertainty.sampling.network import first_accepted
from seg_uncertainty.sampling.sampler import Chunk


class ExportedMember:
    """Runs an exported network once. Its graph pads and gives logits, so there is nothing to find out."""

    count, output = 1, INNER + "logits"

    def __init__(self, session: OnnxSession, exported: Exported) -> None:
        self.session, self.exported = session, exported
        self.boundary = Boundary(False, len(exported.record.classes))
        self.has_noise = INNER + "aleatoric" in session.endings

    def run(self, images: Tensor) -> dict[str, Tensor]:
        """The `logits`, and each map that does not follow from them."""
        size, names = tuple(images.shape[2:]), list(self.session.endings)
        outputs = first_accepted(lambda _: self.session.run(images, names), [size], size, images)
        return {name.removeprefix(INNER): values.to(images.device) for name, values in outputs.items()}

    def chunks(self, images: Tensor, samples: range) -> Iterator[Chunk]:
        outputs = self.run(images)
        yield Chunk(outputs["logits"], outputs["aleatoric"][:, None] if self.has_noise else None)
