"""The second opinion of `predict --second-opinion`: fitting it, and keeping it in the result folder."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from seg_uncertainty.core.atomic import parse_safetensors, write_bytes
from seg_uncertainty.core.console import counted, note, waiting
from seg_uncertainty.core.errors import InputError, NewerFormatError, check_format_version
from seg_uncertainty.core.options.run import PredictOptions
from seg_uncertainty.data.answers import Answer, read_answers
from seg_uncertainty.data.items import Item
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.pipeline.second_opinion import gather_references, load_encoder
from seg_uncertainty.pipeline.teachers import answers_by_item, learn_from_answers, lessons_of_network
from seg_uncertainty.results.by_class import result_folders
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.resuming import ANSWERS
from seg_uncertainty.second_opinion.answered import Answered
from seg_uncertainty.second_opinion.encoder import PatchScale
from seg_uncertainty.second_opinion.features import Encode, KeptFeatures, drop_set_aside, set_aside
from seg_uncertainty.second_opinion.judging import SelfTaughtModel, maps_given
from seg_uncertainty.second_opinion.opinion import remembering
from seg_uncertainty.second_opinion.self_taught import SelfTaught, fit_self_taught

# Hidden, so that it is never taken for a class's folder or for inputs.
FOLDER = ".second-opinion"
_PROBE, _FEATURES = "probe.safetensors", "features"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Fitted:
    """Each problem's judges, their scale, how many images taught them, and what any answers added."""

    judges: Sequence[SelfTaught]
    scale: PatchScale
    images: int
    answered: Answered | None = None

    def write(self, path: Path) -> None:
        parts: dict[str, object] = {str(index): judge for index, judge in enumerate(self.judges)}
        if self.answered:
            parts["answered"] = self.answered
        tensors = {
            f"{key}.{name}": tensor.contiguous()
            for key, part in parts.items()
            for name, tensor in vars(part).items()
        }
        record = {
            "format_version": FORMAT_VERSION,
            "problems": len(self.judges),
            "scale": asdict(self.scale),
            "images": self.images,
        }
        write_bytes(path, safetensors.torch.save(tensors, {"record": json.dumps(record)}))

    @classmethod
    def read(cls, path: Path) -> "_Fitted":
        def part(kind: Any, key: object) -> Any:
            return kind(**{name: tensors[f"{key}.{name}"] for name in kind.__dataclass_fields__})

        try:
            tensors, metadata = parse_safetensors(path.read_bytes())
            record = json.loads(metadata["record"])
            check_format_version(record["format_version"], FORMAT_VERSION, path)
            judges = [part(SelfTaught, index) for index in range(record["problems"])]
            answered = part(Answered, "answered") if "answered.weights" in tensors else None
            return cls(judges, PatchScale(**record["scale"]), record["images"], answered)
        except NewerFormatError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{path} is missing or damaged, and the results there were made with it; add --overwrite to "
                "start the folder again"
            ) from error


class SelfTeaching:
    """Gives a pipeline its self-taught second opinion. Its methods are in the order of use.

    It is fitted once, before a folder's first result, so that all results there are judged alike.

    Attributes:
        maps: Those that it adds.
    """

    def __init__(self, options: PredictOptions, pipeline: Pipeline) -> None:
        self._options, self._pipeline = options, pipeline
        self._answers = _read_answers(options.answers, pipeline) if options.answers else []
        self._encoder = load_encoder(options, pipeline.device)
        self._file = options.out / FOLDER / _PROBE
        self._features = options.out / FOLDER / _FEATURES
        self._fitted: _Fitted | None = None
        self.maps = maps_given(answers=bool(self._answers))
        pipeline.identity |= {"second_opinion": self._encoder.id.sha256, "seed": options.seed}
        if self._answers:
            pipeline.identity[ANSWERS] = hashlib.sha256(ascii(self._answers).encode()).hexdigest()

    def fit(self, items: Sequence[Item], *, resumes: bool) -> None:
        """Unless the folder has one. This is for the holder of the folder, before any result is removed."""
        options = self._options
        if resumes and any(ResultFolder(each).names(done=True) for each in result_folders(options.out)):
            images = counted(_Fitted.read(self._file).images, "image")
            note(f"using this folder's second opinion, which learnt from {images}")
            return
        answers = answers_by_item(options.answers, self._answers, items) if options.answers else {}
        if options.overwrite:
            set_aside(self._features)
        features = self._kept_features(writers=1)
        self._fitted = fitted = self._taught_by_network(items, features)
        if answers:
            model = SelfTaughtModel(
                fitted.judges[0], fitted.scale, remembering(features), self._pipeline.device
            )
            self._fitted = replace(fitted, answered=learn_from_answers(self._pipeline, model, answers))

    def save(self) -> None:
        """Once the results of any earlier one are gone."""
        if self._fitted:
            self._fitted.write(self._file)

    def attach(self, writers: int) -> None:
        """For every process, once the first has saved. So many `writers` will keep features at once."""
        fitted = _Fitted.read(self._file)
        features = self._kept_features(writers)
        encode = remembering(features) if len(fitted.judges) > 1 else features
        self._pipeline.self_taught = [
            SelfTaughtModel(each, fitted.scale, encode, self._pipeline.device, fitted.answered)
            for each in fitted.judges
        ]

    def finish(self) -> None:
        """Features tell of their images, so those that an overwritten folder no longer needs are removed."""
        drop_set_aside(self._features)

    def _taught_by_network(self, items: Sequence[Item], features: KeptFeatures) -> _Fitted:
        """No mask is opened, since no decoder is given."""
        pipeline = self._pipeline
        references, _ = gather_references(
            items,
            None,
            self._encoder,
            self._options,
            pipeline,
            teacher=lambda index, tiles: lessons_of_network(pipeline, items[index], tiles),
            encode=features,
        )
        if not references.examples:
            raise InputError(
                "--second-opinion learns from the predictions, and those that it tried are empty"
            )
        with waiting("fitting the second opinion"), torch.inference_mode(False):
            judges = [
                fit_self_taught(
                    references.examples, index, len(problem.classes), references.generator(), pipeline.device
                )
                for index, problem in enumerate(pipeline.problems)
            ]
        return _Fitted(judges, references.scale, references.images)

    def _kept_features(self, writers: int) -> KeptFeatures:
        encoder = self._encoder
        return KeptFeatures(encoder.features, encoder.id.sha256, self._features, encoder.device, writers)


def features_kept_in(out: Path, encoder: str, encode: Encode) -> tuple[PatchScale, KeptFeatures]:
    """Those of a finished folder, and the scale of their tiles. `encode` is called for any that it lacks."""
    scale = _Fitted.read(out / FOLDER / _PROBE).scale
    return scale, KeptFeatures(encode, encoder, out / FOLDER / _FEATURES, torch.device("cpu"))


def forget_second_opinion(out: Path) -> None:
    """Its features tell of the images, so they go when the folder's results do."""
    shutil.rmtree(out / FOLDER, ignore_errors=True)


def _read_answers(path: Path, pipeline: Pipeline) -> list[Answer]:
    if len(pipeline.problems) > 1:
        raise InputError("an answer names one class, so --answers cannot teach overlapping classes")
    return read_answers(path, pipeline.problems[0].classes, pipeline.source.ignore)
