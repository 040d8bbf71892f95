"""A fitted calibration: its file, and how it is applied.

The file is safetensors. Its metadata key `seg_uncertainty_calibration` holds JSON with `format_version`,
`binding`, `temperature`, `risk`, `threshold`, any `second_opinion` and a `sha256` of all the rest. Its
tensors are those of each component, such as `error_model.*`. Where classes overlap, `classes` lists such a
record for each, and the names of its tensors start with its index and a slash.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from seg_uncertainty.calibration import migrations
from seg_uncertainty.calibration.error_model import ErrorModel, pixel_features
from seg_uncertainty.calibration.expected import chances_of
from seg_uncertainty.calibration.familiarity import Familiarity, ImageSummary
from seg_uncertainty.calibration.held_out import HeldOut
from seg_uncertainty.calibration.migrations import Record, Tensors
from seg_uncertainty.calibration.objects import ObjectModel
from seg_uncertainty.calibration.probabilities import apply_temperature, label_sets
from seg_uncertainty.core.atomic import check_writable, parse_safetensors, write_bytes
from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError, NewerFormatError, check_format_version
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.prediction import Prediction, most_probable
from seg_uncertainty.second_opinion.opinion import SecondOpinion
from seg_uncertainty.second_opinion.probe import PatchProbe

FORMAT_VERSION = 3
_KEY = "seg_uncertainty_calibration"
_REMEDY = "write one with `seg-uncertainty calibrate`"
# On a GPU, small images share their launches. The features take a few hundred bytes for each pixel.
_PIXELS_TOGETHER = 2**21


class _Stored:
    """What is saved as one calibration file."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An earlier file survives a save that is cut off."""
        assert isinstance(self, AnyCalibration)
        write_bytes(Path(path).expanduser(), serialize(self))

    @cached_property
    def sha256(self) -> str:
        """Of the file that it was read from, or else of the file that `save` writes."""
        assert isinstance(self, AnyCalibration)
        return hashlib.sha256(serialize(self)).hexdigest()


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(_Stored):
    """What `calibrate` learnt about one network and one way of sampling it.

    Get one from `EpistemicEvaluator.calibrate` or `load_calibration`. The constructor, and the attributes
    that are not listed here, may change between releases.

    Attributes:
        temperature: Divides the logarithm of the mean probabilities.
        risk: The bound α of the label sets; None where it was fitted without one, and gives no sets.

    >>> batch = torch.randn(2, 3, 16, 16), torch.randint(2, (2, 16, 16))
    >>> su.EpistemicEvaluator(network, samples=4).calibrate([batch]).temperature > 0
    True
    """

    temperature: float
    risk: float | None
    threshold: float | None  # of the label sets
    binding: Binding
    error_model: ErrorModel
    familiarity: Familiarity
    held_out: HeldOut | None = None  # without it, there are no estimates
    second_opinion: SecondOpinion | None = None
    fitted_on: frozenset[str] = frozenset()  # the `content_ids` of the images behind a second opinion
    objects: ObjectModel | None = None  # without it, the doubts of objects are no probabilities

    @property
    def by_class(self) -> tuple["Calibration", ...]:
        """Just itself, so that either kind of calibration can be looped over."""
        return (self,)

    def __repr__(self) -> str:
        return f"Calibration(temperature={self.temperature:.4g}, risk={self.risk})"


@dataclass(frozen=True, eq=False)
class ClassCalibrations(_Stored):
    """For overlapping classes: an ordinary two-class `Calibration` for each. They share binding and risk."""

    by_class: tuple[Calibration, ...]

    @property
    def risk(self) -> float | None:
        return self.by_class[0].risk

    @property
    def binding(self) -> Binding:
        return self.by_class[0].binding


AnyCalibration = Calibration | ClassCalibrations


def combine(by_class: Sequence[Calibration]) -> AnyCalibration:
    """What one file holds: the only calibration, or those of several overlapping classes."""
    return by_class[0] if len(by_class) == 1 else ClassCalibrations(tuple(by_class))


def serialize(calibration: AnyCalibration) -> bytes:
    """The file's bytes, in the newest version. Equal calibrations give equal bytes."""
    import safetensors.torch  # `EpistemicEvaluator.predict` must work without it

    if isinstance(calibration, Calibration):
        record, tensors = _to_contents(calibration)
    else:
        record, tensors = {"classes": []}, {}
        for index, each in enumerate(calibration.by_class):
            own_record, own_tensors = _to_contents(each)
            record["classes"].append(own_record)
            tensors |= {f"{index}/{name}": tensor for name, tensor in own_tensors.items()}
    record = {"format_version": FORMAT_VERSION, **record}
    record["sha256"] = _checksum(record, tensors)
    return safetensors.torch.save(tensors, {_KEY: json.dumps(record)})


def load_calibration(path: str | os.PathLike[str]) -> AnyCalibration:
    """Read a file that `calibrate` or `Calibration.save` wrote. Loading never runs code.

    For overlapping classes, what it returns has a `Calibration` for each of them in `by_class`.

    >>> fitted = su.calibrate(checkpoint="run", images="images", masks="masks", out="fit.safetensors")
    >>> su.load_calibration("fit.safetensors").temperature == fitted.temperature
    True
    """
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"there is no calibration file {file}; {_REMEDY}")
    return deserialize(file.read_bytes(), file)


def as_calibration(given: str | os.PathLike[str] | AnyCalibration) -> AnyCalibration:
    return given if isinstance(given, AnyCalibration) else load_calibration(given)


def deserialize(content: bytes, path: Path) -> AnyCalibration:
    try:
        tensors, metadata = parse_safetensors(content)
        record = json.loads(metadata[_KEY])
        version = record["format_version"]
        check_format_version(version, FORMAT_VERSION, path)
        by_class = _split_by_class(record, tensors)
        for signed in by_class if migrations.has_checksum_by_class(record) else [(record, tensors)]:
            _verify(*signed)
        calibration = combine([_from_contents(*migrations.upgrade(version, *each)) for each in by_class])
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or is not a calibration file; {_REMEDY}") from error
    # Result folders name a calibration by these bytes, which saving it again need not repeat.
    vars(calibration)["sha256"] = hashlib.sha256(content).hexdigest()
    return calibration


def _checksum(record: Record, tensors: Tensors) -> str:
    signed = {key: value for key, value in record.items() if key != "sha256"}
    digest = hashlib.sha256(json.dumps(signed, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()


def _verify(record: Record, tensors: Tensors) -> None:
    if not all(tensor.is_floating_point() for tensor in tensors.values()):
        raise ValueError("a tensor has another type")
    if record["sha256"] != _checksum(record, tensors):
        raise ValueError("the checksum differs")


def _split_by_class(record: Record, tensors: Tensors) -> list[tuple[Record, Tensors]]:
    if "classes" not in record:
        return [(record, tensors)]
    own = _grouped(tensors, "/")
    if len(own) != len(record["classes"]):
        raise ValueError("the tensors are of other classes")
    return [(each, own[str(index)]) for index, each in enumerate(record["classes"])]


def _grouped(tensors: Tensors, separator: str) -> dict[str, Tensors]:
    """By what their names start with."""
    groups: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in tensors.items():
        group, name = key.split(separator)
        groups[group][name] = tensor
    return dict(groups)


def _to_contents(calibration: Calibration) -> tuple[Record, Tensors]:
    record = {
        "binding": vars(calibration.binding) | {"spec": calibration.binding.spec.to_json()},
        "temperature": calibration.temperature,
        "risk": calibration.risk,
        "threshold": calibration.threshold,
    }
    if calibration.fitted_on:
        record["fitted_on"] = sorted(calibration.fitted_on)
    groups = {"error_model": vars(calibration.error_model), "familiarity": vars(calibration.familiarity)}
    if calibration.held_out:
        groups["held_out"] = vars(calibration.held_out)
    if calibration.objects:
        groups["objects"] = vars(calibration.objects)
    if opinion := calibration.second_opinion:
        record["second_opinion"] = opinion.to_json()
        groups |= {"probe": vars(opinion.probe), "bank": {"patches": opinion.bank}}
    tensors = {
        f"{group}.{name}": tensor.contiguous() for group in groups for name, tensor in groups[group].items()
    }
    return record, tensors


def _from_contents(record: Record, tensors: Tensors) -> Calibration:
    groups = _grouped(tensors, ".")
    opinion = None
    if "second_opinion" in record:
        probe = PatchProbe(**groups["probe"])
        opinion = SecondOpinion.from_json(record["second_opinion"], probe, groups["bank"]["patches"])
    return Calibration(
        temperature=record["temperature"],
        risk=record["risk"],
        threshold=record["threshold"],
        binding=Binding(**record["binding"] | {"spec": InputSpec.from_json(record["binding"]["spec"])}),
        error_model=ErrorModel(**groups["error_model"]),
        familiarity=Familiarity(**groups["familiarity"]),
        held_out=HeldOut(**groups["held_out"]) if "held_out" in groups else None,
        second_opinion=opinion,
        fitted_on=frozenset(map(str, record.get("fitted_on", ()))),
        objects=ObjectModel(**groups["objects"]) if "objects" in groups else None,
    )


def check_problems(calibration: AnyCalibration, problems: int) -> None:
    count = len(calibration.by_class)
    if count != problems:
        kinds = [
            f"{n} overlapping classes" if n > 1 else "one class for each pixel" for n in (count, problems)
        ]
        raise InputError(
            f"the calibration is for {kinds[0]}, and this run has {kinds[1]}; check --multilabel, or "
            "calibrate again"
        )


def class_count(calibration: AnyCalibration) -> int:
    return calibration.by_class[0].error_model.embedding.shape[1]


def check_binding(calibration: AnyCalibration, binding: Binding, num_classes: int) -> None:
    """Refuse a calibration that was fitted on maps of another distribution."""
    fitted = vars(calibration.binding) | {"classes": class_count(calibration)}
    given = vars(binding) | {"classes": num_classes}
    unreadable = {"weights": "other weights", "dropout": "other dropout layers or rates"}
    if calibration.binding.of_saved_outputs:
        unreadable["weights"] = calibration.binding.weights
    elif binding.of_saved_outputs:
        unreadable["weights"] = "a network"
    differences = [
        unreadable.get(name, f"{name}={fitted[name]} (this run has {given[name]})")
        for name in fitted
        if fitted[name] != given[name] and name != "spec"
    ]
    differences += calibration.binding.spec.differences(binding.spec)
    if differences:
        example = ", such as --one-pass" if binding.dropout and not calibration.binding.dropout else ""
        raise InputError(
            f"the calibration was fitted with {' and '.join(differences)}; "
            f"use the network and settings that it was fitted with{example}, or calibrate again"
        )


def apply_calibration(calibration: Calibration, prediction: Prediction) -> Prediction:
    """Add the calibrated fields. Each pixel's depend on those with data within `error_model.HALO` of it."""
    with torch.autocast(prediction.probs.device.type, enabled=False):
        probs = apply_temperature(prediction.probs, calibration.temperature)
        errors = torch.empty_like(prediction.confidence, memory_format=torch.contiguous_format)
        step = max(1, _PIXELS_TOGETHER // errors.shape[1:].numel()) if errors.is_cuda else 1
        for start in range(0, len(errors), step):
            some = slice(start, start + step)
            features = pixel_features(prediction, some)
            errors[some] = calibration.error_model.probability(features).view_as(errors[some])
    threshold = calibration.threshold
    sets = None if threshold is None else label_sets(probs, prediction.labels, threshold)
    prediction = replace(prediction, calibrated_probs=probs, error_probability=errors, label_sets=sets)
    if prediction.opinion_probs is None:
        return prediction
    suggested = most_probable(chances_of(prediction))[1]
    return replace(prediction, suggested_labels=suggested.masked_fill_(prediction.labels == VOID, VOID))


def image_score(calibration: Calibration, summary: ImageSummary) -> tuple[float, bool]:
    """An image's score, higher the less familiar it is, and whether to flag the image."""
    score = calibration.familiarity.score(summary)
    return score, calibration.familiarity.is_unfamiliar(score)


def check_destination(out: Path) -> None:
    """Refuse, before the work, a place that cannot be written or holds another file, such as the weights."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder; name a file, such as {out / 'calibration.safetensors'}")
    if out.exists() and out.stat().st_size:
        try:
            load_calibration(out)
        except NewerFormatError:
            raise
        except InputError as error:
            raise InputError(f"{out} exists and is not a calibration; remove it or choose another") from error
    check_writable(out)
