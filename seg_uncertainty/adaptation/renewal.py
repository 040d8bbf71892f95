"""Whether training starts from new batch-norm statistics. It does only on evidence that they help."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from seg_uncertainty.adaptation.folder import AdaptFolder
from seg_uncertainty.adaptation.inputs import AdaptInputs
from seg_uncertainty.adaptation.mirror import is_steadier, mirror_agreement
from seg_uncertainty.adaptation.predictions import labels_only, predict_quietly, with_network
from seg_uncertainty.adaptation.statistics import LEAST_SHIFT, crops_of, renew_batch_norm
from seg_uncertainty.adaptation.suggestions import Teacher
from seg_uncertainty.adaptation.verification import on_answers
from seg_uncertainty.checkpoints.checkpoint import Checkpoint, write_checkpoint
from seg_uncertainty.comparison.difference import LEAST_DIFFERENCE
from seg_uncertainty.core.console import note, waiting, without_setup_notes
from seg_uncertainty.core.options.adaptation import AdaptOptions
from seg_uncertainty.core.options.run import PredictOptions
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.results.reader import Results


@dataclass(frozen=True)
class Evidence:
    """A `figure` of the network `before` and `after` it got new statistics."""

    figure: str
    before: float
    after: float
    helps: bool

    def sentence(self) -> str:
        ending = "so they are used" if self.helps else "so the network keeps its own"
        return (
            "these images look unlike those of training; new batch-norm statistics take "
            f"{self.figure} from {self.before:.2f} to {self.after:.2f}, {ending}"
        )


@dataclass(frozen=True)
class Renewal:
    """`teacher` is a calibration's. Any other learns from the network that is chosen here."""

    options: AdaptOptions
    pipeline: Pipeline
    inputs: AdaptInputs
    folder: AdaptFolder
    teacher: Teacher | None

    def try_on(self, network: Checkpoint) -> None:
        """Renew the pipeline's `network`, and save it as the folder's `renewed` if that helps."""
        shift = renew_batch_norm(self.pipeline, self.inputs.images, self.options.tile, self.options.seed)
        if not shift > LEAST_SHIFT:
            return
        # A killed run may have left one.
        shutil.rmtree(self.folder.trial, ignore_errors=True)
        self.folder.trial.mkdir()
        try:
            write_checkpoint(network, self._candidate)
            evidence = self._by_teacher() or self._by_answers() or self._by_mirror()
            note(evidence.sentence())
            if evidence.helps:
                self._candidate.replace(self.folder.renewed)
        finally:
            shutil.rmtree(self.folder.trial, ignore_errors=True)

    @property
    def _candidate(self) -> Path:
        return self.folder.trial / self.folder.renewed.name

    @property
    def _run(self) -> PredictOptions:
        return labels_only(self.options.group(PredictOptions))

    def _by_teacher(self) -> Evidence | None:
        if self.teacher is None:
            return None
        before, after = map(self.teacher.miou_of, self._labels())
        return Evidence("the mIoU on the suggestions", before, after, after - before >= LEAST_DIFFERENCE)

    def _by_answers(self) -> Evidence | None:
        """None where they do not settle it. Those that score the result have no say."""
        if not self.inputs.teaching_answers:
            return None
        outcome = on_answers(*self._labels(), self.inputs.teaching_answers)
        miou = outcome.miou
        is_settled = outcome.verdict in ("better", "worse", "same")
        if not is_settled or miou is None or miou.before is None or miou.after is None:
            return None
        return Evidence("the mIoU on the answers", miou.before, miou.after, outcome.verdict == "better")

    def _by_mirror(self) -> Evidence:
        with waiting("trying the new statistics"), without_setup_notes():
            crops = crops_of(self.pipeline, self.inputs.images, self.options.tile, self.options.seed)
            before = self._mirror_agreement(self.folder.original, crops)
            after = self._mirror_agreement(self._candidate, crops)
        return Evidence("the agreement with mirrored images", before, after, is_steadier(before, after))

    def _mirror_agreement(self, checkpoint: Path, crops: list[Tensor]) -> float:
        pipeline = Pipeline(with_network(self._run, checkpoint), self.pipeline.device)
        return mirror_agreement(pipeline.source.predictor, crops)

    def _labels(self) -> tuple[Results, Results]:
        before = predict_quietly(self._run, self.folder.original, self.folder.trial / "before")
        after = predict_quietly(self._run, self._candidate, self.folder.trial / "after")
        return before, after
