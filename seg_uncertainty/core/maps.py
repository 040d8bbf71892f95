"""The table of maps. The files, the metrics, the overlays and the page all loop over it."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

from seg_uncertainty.core.errors import InputError


@dataclass(frozen=True)
class Map:
    """All that the package knows of one kind of map.

    Attributes:
        title: Labels its colour bar.
        meaning: One sentence, for the page.
        limits: The ends of its fixed colour scale, which is logarithmic with `log`.
        guess: From the number of classes, its value where all are equally probable.
        low_is_doubtful: Whether doubt rises as the value falls.
        bounds: From the number of classes, the least and the greatest value, if it has both.
        floor: The doubt below which a region is not worth a look, where this map ranks them.
            Without one, it is a sixteenth of the input's peak.
        needs: What a run must have to give it.
    """

    title: str
    meaning: str
    limits: tuple[float, float]
    log: bool = False
    guess: Callable[[int], float] | None = None
    low_is_doubtful: bool = False
    bounds: Callable[[int], tuple[float, float]] | None = None
    floor: float = 0.0
    needs: str = "a source that gives it"

    def limits_for(self, classes: int | None) -> tuple[float, float]:
        """With few classes the scale is shorter, so that a pure guess reaches its doubtful end."""
        low, high = self.limits
        if self.guess is None or classes is None or classes < 2:
            return low, high
        guess = self.guess(classes)
        return (max(low, guess), high) if self.low_is_doubtful else (low, min(high, guess))

    def doubt(self, values: Any) -> Any:
        """Values, as a number or an array, turned so that they rise with doubt."""
        return self.limits[1] - values if self.low_is_doubtful else values


# Of an overlay where the doubt is greatest, unless another is asked for.
DEFAULT_OPACITY = 0.5
# How maps are stored: as they are, as float32 with fewer digits, or as float16.
MapPrecision = Literal["full", "rounded", "half"]
# What may rank images in place of a map. Their regions are then ranked by the usual one.
BY_DICE, BY_SOFT_DICE = DICE_ORDERS = "predicted_dice", "soft_dice"
# Labels alone give no map. Their overlays show the labels, and only masks can rank their images.
LABELS, BY_ERRORS = "labels", "error_rate"

MAPS = {
    "variance": Map("variance", "How far the samples disagree.", (1e-4, 0.3), log=True, floor=1e-3),
    "entropy": Map(
        "entropy, nats",
        "How evenly the probability is spread over the classes.",
        (0.0, 1.5),
        guess=math.log,
        bounds=lambda classes: (0, math.log(classes)),
        floor=0.3,
    ),
    "mutual_information": Map(
        "mutual information, nats",
        "The part of the entropy that is disagreement.",
        (1e-3, 0.5),
        log=True,
        floor=5e-3,
    ),
    "confidence": Map(
        "confidence",
        "The probability of the predicted class.",
        (0.3, 1.0),
        guess=lambda classes: 1 / classes,
        low_is_doubtful=True,
        bounds=lambda classes: (1 / classes, 1),
        floor=0.1,
    ),
    "aleatoric": Map(
        "aleatoric variance of the logits",
        "The noise that the network has learnt to expect in the data.",
        (1e-2, 10.0),
        log=True,
        needs="a network with a data-noise head",
    ),
    "error_probability": Map(
        "probability of error",
        "The calibrated chance that the predicted class is wrong.",
        (0.0, 1.0),
        guess=lambda classes: 1 - 1 / classes,
        bounds=lambda _: (0, 1),
        floor=0.2,
        needs="a --calibration, or --answers",
    ),
    "disagreement": Map(
        "disagreement",
        "How far a second opinion doubts the predicted class. It is a ranking, and not a probability.",
        (0.0, 1.0),
        bounds=lambda _: (0, 1),
        floor=0.25,
        needs="--second-opinion",
    ),
    "set_size": Map(
        "classes in the label set",
        "How many classes the calibration cannot rule out.",
        (1.0, 5.0),
        guess=float,
        floor=1.2,
        needs="a calibration with a --risk",
    ),
    "novelty": Map(
        "novelty",
        "How unlike anything in the reference images a place looks.",
        (0.2, 0.7),
        bounds=lambda _: (0, 2),
        needs="a calibration with a --second-opinion",
    ),
}


def map_named(name: str, present: Collection[str] = MAPS) -> Map:
    """A map's record. It must be among the `present` ones."""
    if name not in MAPS:
        raise InputError(f"there is no map {name!r}; choose from {', '.join(MAPS)}")
    if not present:
        raise InputError(
            f"labels alone show no doubt, so there is no {name} map; for maps, give --labels together with "
            "--second-opinion or a --calibration"
        )
    if name not in present:
        raise InputError(
            f"these results have no {name} map, which needs {MAPS[name].needs}, or --keep-maps left it out; "
            f"choose from {', '.join(other for other in MAPS if other in present)}"
        )
    return MAPS[name]
