"""A fitted calibration: its file, and how it is applied.

The file is safetensors. Its metadata key `seg_uncertainty_calibration` holds JSON with `format_version`,
`binding`, `temperature`, `risk`, `threshold`, any `second_opinion` and a `sha256` of all the rest. Its
tensors are those of each part, such as `error_model.*`. Where classes overlap, `classes` lists such a record
for each, and the names of its tensors start with its index and a slash.
"""

import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seg_uncertainty.calibration.conformal import label_sets
from seg_uncertainty.calibration.error_model import ErrorModel
from seg_uncertainty.calibration.expected import chances_of
from seg_uncertainty.calibration.familiarity import Familiarity, ImageSummary
from seg_uncertainty.calibration.features import pixel_features
from seg_uncertainty.calibration.held_out import HeldOut
from seg_uncertainty.calibration.temperature import apply_temperature
from seg_uncertainty.core.atomic import check_writable, write_bytes
from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError, NewerFormatError, check_format_version
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.core.tensor_bytes import parse_safetensors
from seg_uncertainty.second_opinion.opinion import SecondOpinion
from seg_uncertainty.second_opinion.probe import Probe

FORMAT_VERSION = 2
_KEY = "seg_uncertainty_calibration"
_REMEDY = "write one with `seg-uncertainty calibrate`"
_PARTS = ("error_model", "familiarity", "held_out", "probe", "bank")
# On a GPU, small images share their launches. The features take a few hundred bytes for each pixel.
_PIXELS_TOGETHER = 2**21


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """What `calibrate` learnt about one network and one way of sampling it.

    Get one from `EpistemicEvaluator.calibrate` or `load_calibration`; the constructor is private.

    Attributes:
        temperature: Divides the logarithm of the mean probabilities. NaN where classes overlap, since each
            then has its own.
        risk: The bound α of the label sets; None where it was fitted without one, and gives no sets.

    >>> batch = torch.randn(2, 3, 16, 16), torch.randint(2, (2, 16, 16))
    >>> su.EpistemicEvaluator(network, samples=4).calibrate([batch]).temperature > 0
    True
    """

    temperature: float
    risk: float | None
    _threshold: float | None
    _binding: Binding
    _error_model: ErrorModel
    _familiarity: Familiarity
    _held_out: HeldOut | None = None  # release 0.1 fitted none
    _opinion: SecondOpinion | None = None
    _classes: tuple["Calibration", ...] = ()  # one for each overlapping class

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An earlier file survives a save that is cut off."""
        write_bytes(Path(path).expanduser(), serialize(self))

    def __repr__(self) -> str:
        return f"Calibration(temperature={self.temperature:.4g}, risk={self.risk})"


def of_parts(parts: Sequence[Calibration]) -> Calibration:
    """One calibration that holds those of all `Predictor.parts`. They share their binding and risk."""
    first, *others = parts
    return replace(first, temperature=math.nan, _classes=tuple(parts)) if others else first


def parts_of(calibration: Calibration) -> tuple[Calibration, ...]:
    return calibration._classes or (calibration,)


def serialize(calibration: Calibration) -> bytes:
    """The file's bytes. Equal calibrations give equal bytes."""
    import safetensors.torch  # `EpistemicEvaluator.predict` must work without it

    record, tensors = _contents(calibration)
    return safetensors.torch.save(tensors, {_KEY: json.dumps(record)})


def _contents(calibration: Calibration) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if calibration._classes:
        records, own = zip(*map(_contents, calibration._classes), strict=True)
        named = {f"{index}/{name}": each[name] for index, each in enumerate(own) for name in each}
        return {"format_version": 2, "classes": list(records)}, named
    binding = calibration._binding
    record = {
        # The earliest version that can say it, so that earlier releases read all that they can.
        "format_version": 2 if binding.resize or binding.output_key or calibration._held_out else 1,
        "binding": {name: value for name, value in asdict(binding).items() if value is not None},
        "temperature": calibration.temperature,
        "risk": calibration.risk,
        "threshold": calibration._threshold,
    }
    parts = {"error_model": calibration._error_model, "familiarity": calibration._familiarity}
    parts |= {"held_out": calibration._held_out, "probe": (opinion := calibration._opinion) and opinion.probe}
    tensors = {
        f"{part}.{name}": value.contiguous()
        for part in filter(parts.get, parts)
        for name, value in vars(parts[part]).items()
        if value is not None
    }
    if opinion:
        record["second_opinion"], tensors["bank.patches"] = opinion.to_json(), opinion.bank
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return record | {"sha256": digest.hexdigest()}, tensors


def load_calibration(path: str | os.PathLike[str]) -> Calibration:
    """Read a file that `calibrate` or `Calibration.save` wrote. Loading never runs code.

    >>> fitted = su.calibrate(checkpoint="run", images="images", masks="masks", out="fit.safetensors")
    >>> su.load_calibration("fit.safetensors").temperature == fitted.temperature
    True
    """
    return read_calibration(path)[0]


def read_calibration(path: str | os.PathLike[str] | Calibration) -> tuple[Calibration, str]:
    """With the SHA-256 of the bytes that it was made from, whatever has since become of the file."""
    if isinstance(path, Calibration):
        return path, hashlib.sha256(serialize(path)).hexdigest()
    if not (path := Path(path).expanduser()).is_file():
        raise InputError(f"there is no calibration file {path}; {_REMEDY}")
    return deserialize(content := path.read_bytes(), path), hashlib.sha256(content).hexdigest()


def deserialize(content: bytes, path: Path) -> Calibration:
    try:
        tensors, metadata = parse_safetensors(content)
        record = json.loads(metadata[_KEY])
        check_format_version(record["format_version"], FORMAT_VERSION, path)
        calibration = _from_contents(record, tensors)
        if _contents(calibration)[0] != record:
            raise ValueError("the checksum differs")
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or is not a calibration file; {_REMEDY}") from error
    return calibration


def _from_contents(record: dict[str, Any], tensors: dict[str, Tensor]) -> Calibration:
    if "classes" in record:
        own: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            index, name = key.split("/")
            own[index][name] = tensor
        return of_parts([_from_contents(each, own[str(at)]) for at, each in enumerate(record["classes"])])
    parts: dict[str, dict[str, Tensor]] = {name: {} for name in _PARTS}
    for key, tensor in tensors.items():
        part, name = key.split(".")
        parts[part][name] = tensor
    return Calibration(
        record["temperature"],
        record["risk"],
        record["threshold"],
        Binding(**record["binding"]),
        ErrorModel(**parts["error_model"]),
        Familiarity(**parts["familiarity"]),
        HeldOut(**parts["held_out"]) if parts["held_out"] else None,
        SecondOpinion.from_json(record["second_opinion"], Probe(**parts["probe"]), parts["bank"]["patches"])
        if "second_opinion" in record
        else None,
    )


def check_parts(calibration: Calibration, parts: int) -> None:
    if (count := len(parts_of(calibration))) != parts:
        kinds = [f"{n} overlapping classes" if n > 1 else "one class for each pixel" for n in (count, parts)]
        raise InputError(
            f"the calibration is for {kinds[0]}, and this run has {kinds[1]}; check --multilabel, or "
            "calibrate again"
        )


def check_binding(calibration: Calibration, binding: Binding, num_classes: int, parts: int = 1) -> None:
    """Refuse a calibration that was fitted on maps of another distribution."""
    check_parts(calibration, parts)
    fitted = asdict(calibration._binding) | {"classes": calibration._error_model.embedding.shape[1]}
    given = asdict(binding) | {"classes": num_classes}
    unreadable = {"weights": "other weights", "dropout": "other dropout layers or rates"}
    if calibration._binding.of_saved_outputs:
        unreadable["weights"] = calibration._binding.weights
    elif binding.of_saved_outputs:
        unreadable["weights"] = "a network"
    unchecked = ("mpp", "output_key") if fitted["output_key"] is None else ("mpp",)
    differences = [
        unreadable.get(name, f"{name}={fitted[name]} (this run has {given[name]})")
        for name in fitted
        if fitted[name] != given[name] and name not in unchecked
    ]
    if differences:
        raise InputError(
            f"the calibration was fitted with {' and '.join(differences)}; "
            "use the network and settings that it was fitted with, or calibrate again"
        )


def apply_calibration(calibration: Calibration, prediction: Prediction) -> Prediction:
    """Add the calibrated fields. Each pixel's depend on those with data within `features.HALO` of it."""
    with torch.autocast(prediction.probs.device.type, enabled=False):
        probs = apply_temperature(prediction.probs, calibration.temperature)
        errors = torch.empty_like(prediction.confidence, memory_format=torch.contiguous_format)
        step = max(1, _PIXELS_TOGETHER // errors.shape[1:].numel()) if errors.is_cuda else 1
        for start in range(0, len(errors), step):
            some = slice(start, start + step)
            features = pixel_features(prediction, some)
            errors[some] = calibration._error_model.probability(features).view_as(errors[some])
    threshold = calibration._threshold
    sets = None if threshold is None else label_sets(probs, prediction.labels, threshold)
    prediction = replace(prediction, calibrated_probs=probs, error_probability=errors, label_sets=sets)
    if prediction._opinion is None:
        return prediction
    return replace(
        prediction,
        _suggested=chances_of(prediction).max(dim=1).indices.masked_fill_(prediction.labels == VOID, VOID),
    )


def image_score(calibration: Calibration, summary: ImageSummary) -> tuple[float, bool]:
    """An image's score, higher the less familiar it is, and whether to flag the image."""
    score = calibration._familiarity.score(summary)
    return score, calibration._familiarity.is_unfamiliar(score)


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
