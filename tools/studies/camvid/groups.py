"""The networks that have rows in the tables, and what is run on each. Keys name the stored figures."""

from dataclasses import dataclass, field, replace
from typing import Any

MAPS = ("confidence", "entropy", "variance", "mutual_information")
COUNTS = (2, 5, 10, 20, 50)
DRAWS = ("independent", "stratified")
SHIFTS = {"blur": (1, 2, 4), "noise": (5, 10, 20), "darkness": (2, 4, 8)}


@dataclass(frozen=True)
class Method:
    title: str
    networks: tuple[str, ...]
    dropout: float | None = None  # None keeps the network's own, and 0 removes it
    one_pass: bool = False
    calibrated_every: int = 0  # a calibration is fitted on every so many validation frames
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def maps(self) -> tuple[str, ...]:
        return ("error_probability",) if self.calibrated_every else MAPS[:2] if self.one_pass else MAPS


@dataclass(frozen=True)
class Group:
    """Rows that are measured together. The first of its methods, of `best` and of `shifts` is their base."""

    title: str
    prefix: str = ""
    methods: dict[str, Method] = field(default_factory=dict)
    best: dict[str, Method] = field(default_factory=dict)  # set beside the published figures
    counts: dict[str, tuple[int, str]] = field(default_factory=dict)
    shifts: dict[str, tuple[str, int]] = field(default_factory=dict)
    sweep_every: int = 10  # neighbouring frames are alike, so `counts` and `shifts` skip most

    @property
    def costs(self) -> str:
        return f"{self.prefix}costs"

    @property
    def dropout(self) -> str:
        return f"{self.prefix}dropout"

    @property
    def calibrated(self) -> str:
        return f"{self.prefix}calibrated"


def _once_and_sampled(network: str, once: str, sampled: str, **options: Any) -> dict[str, Method]:
    return {
        once: Method("One pass", (network,), one_pass=True),
        sampled: Method("Monte Carlo dropout", (network,), options=options),
    }


UNET = Group(
    "U-Net",
    methods={
        **_once_and_sampled("recipe", "one-pass", "dropout"),
        "calibrated": Method("Monte Carlo dropout, calibrated", ("recipe",), calibrated_every=1),
        "flips": Method("Flips", ("recipe",), dropout=0, options={"flips": True}),
        "bayes": Method("Bayes by Backprop", ("bayes",)),
        "ensemble": Method("Ensemble of three", ("recipe", "stock", "stock-2"), dropout=0),
        "stock": Method("Trained without dropout: one pass", ("stock",), one_pass=True),
        "added": Method("Trained without dropout: dropout added", ("stock",), dropout=0.2),
    },
    best=_once_and_sampled("full", "full-one-pass", "full"),
    counts={f"{draws}-{count}": (count, draws) for draws in DRAWS for count in COUNTS},
    shifts={"none-0": ("none", 0)} | {f"{kind}-{s}": (kind, s) for kind in SHIFTS for s in SHIFTS[kind]},
)
# A sample of it costs more, so it gets fewer samples, runs and frames.
_BASIC = _once_and_sampled("segnet-basic", "basic-one-pass", "basic-dropout", samples=4)
_CALIBRATED = replace(_BASIC["basic-dropout"], title="Monte Carlo dropout, calibrated", calibrated_every=4)
SEGNET_BASIC = Group(
    "SegNet-Basic",
    "basic-",
    methods=_BASIC | {"basic-calibrated": _CALIBRATED},
    best=_BASIC,
    counts={f"basic-independent-{count}": (count, "independent") for count in (2, 5, 20)},
    shifts={"basic-none-0": ("none", 0)}
    | {f"basic-{kind}-{s[1]}": (kind, s[1]) for kind, s in SHIFTS.items()},
    sweep_every=20,
)
SEGNET = Group("SegNet", "segnet-", best=_once_and_sampled("segnet", "segnet-one-pass", "segnet"))
GROUPS = (UNET, SEGNET_BASIC, SEGNET)
