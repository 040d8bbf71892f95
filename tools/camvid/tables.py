"""The figures as Markdown tables. Each is a value, and the middle 95% of its resamples."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from camvid.experiments import (
    COUNT_RUNS,
    COUNTS,
    DRAWS,
    FULL,
    MAPS,
    METHODS,
    SEGNET,
    SHIFT_RUNS,
    SHIFTS,
    Figures,
    Method,
)

Results = Mapping[str, Figures]

SHIFT_TITLES = {"blur": "Blur, σ = {} px", "noise": "Noise, σ = {} of 255", "darkness": "Brightness / {}"}


def interval(values: Sequence[float]) -> tuple[float, float]:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return low, high


def _cell(values: Sequence[float], digits: int = 3, scale: float = 1, sign: str = "") -> str:
    value, low, high = (f"{scale * x:{sign}.{digits}f}" for x in (values[0], *interval(values)))
    return f"{value} ({low} to {high})".replace("-", "−")


def _gain(values: Sequence[float], base: Sequence[float], digits: int = 3, scale: float = 1) -> str:
    return "" if values is base else _cell(np.subtract(values, base), digits, scale, "+")


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (titles, ["---"] * len(titles), *rows))


def methods(results: Results) -> str:
    base, rows = results["one-pass"], []
    for name, method in METHODS.items():
        found = results[name]
        miou = _cell(found["miou"], 1, 100), _gain(found["miou"], base["miou"], 1, 100)
        cost = "1" if method.one_pass else _cell(results["costs"][name], 1)
        rows.append([method.title, *miou, _cell(found["nll"]), _cell(found["ece"]), cost])
    return _table(["Method", "mIoU", "Over one pass", "NLL", "ECE", "Cost in passes"], rows)


def detection(results: Results) -> str:
    base, rows = results["one-pass"], []
    for name, method in METHODS.items():
        for index, score in enumerate(method.maps):
            auroc, ap = (results[name][f"{figure} {score}"] for figure in ("auroc", "ap"))
            gain = _gain(auroc, base["auroc confidence"])
            rows.append(["" if index else method.title, f"`{score}`", _cell(auroc), gain, _cell(ap)])
    return _table(["Method", "Map", "AUROC", "Over one pass's confidence", "AP"], rows)


def counts(results: Results) -> str:
    base, rows = results[f"independent-{COUNTS[-1]}"], []
    for draws in DRAWS:
        for count in COUNTS:
            found = results[f"{draws}-{count}"]
            keys = ("nll", "auroc variance", "auroc mutual_information")
            if found is base:
                cells = [f"**{_cell(found['miou'], 1, 100)}**", *(f"**{_cell(found[key])}**" for key in keys)]
            else:
                cells = [
                    _gain(found["miou"], base["miou"], 2, 100),
                    *(_gain(found[k], base[k], 4) for k in keys),
                ]
            rows.append([draws, count, *cells])
    return _table(["Draws", "T", "mIoU", "NLL", "AUROC of `variance`", "AUROC of `mutual_information`"], rows)


def doubt(found: Figures, score: str) -> np.ndarray:
    """A map's mean over the images, turned to rise with doubt."""
    mean = np.array(found[f"mean {score}"])
    return 1 - mean if score == "confidence" else mean


def shifts(results: Results) -> str:
    clean, scores = results["none-0"], (*MAPS, "error_probability")
    rows = [["None", _cell(clean["pixel_accuracy"], 1, 100), *["1"] * len(scores)]]
    for kind, strengths in SHIFTS.items():
        for strength in strengths:
            found = results[f"{kind}-{strength}"]
            ratios = (_cell(doubt(found, score) / doubt(clean, score), 2) for score in scores)
            rows.append(
                [SHIFT_TITLES[kind].format(strength), _cell(found["pixel_accuracy"], 1, 100), *ratios]
            )
    return _table(["Shift", "Pixel accuracy", "1 − `confidence`", *(f"`{s}`" for s in scores[1:])], rows)


_ACCURACIES = ("Class accuracy", "Pixel accuracy")


def _accuracies(found: Figures, base: Figures) -> list[str]:
    miou = _cell(found["miou"], 1, 100), _gain(found["miou"], base["miou"], 1, 100)
    return [*miou, *(_cell(found[key], 1, 100) for key in ("class_accuracy", "pixel_accuracy"))]


def _one_network(results: Results, runs: Mapping[str, Method]) -> str:
    """The first of `runs` is the network's one pass."""
    base, rows, keys = results[next(iter(runs))], [], ("auroc confidence", "auroc variance")
    for name, method in runs.items():
        found = results[name]
        aurocs = (_cell(found[key]) if key in found else "" for key in keys)
        rows.append([method.title, *_accuracies(found, base), *aurocs])
    titles = ["mIoU", "Over one pass", *_ACCURACIES, "AUROC of `confidence`", "AUROC of `variance`"]
    return _table(["Method", *titles], rows)


def full(results: Results) -> str:
    return _one_network(results, FULL)


def segnet(results: Results) -> str:
    return _one_network(results, SEGNET)


# The measurements that each table needs.
NEEDS = {
    methods: [*METHODS, "costs"],
    detection: [*METHODS],
    counts: [*COUNT_RUNS],
    shifts: [*SHIFT_RUNS],
    full: [*FULL],
    segnet: [*SEGNET],
}


def complete(results: Results) -> list[Callable[[Results], str]]:
    return [table for table, needs in NEEDS.items() if all(name in results for name in needs)]


def fill(page: str, results: Results, setting: str) -> str:
    """Put each complete table, and its setting, between its `<!-- NAME -->` and the next `<!-- end -->`."""
    for table in complete(results):
        before, marker, rest = page.partition(f"<!-- {table.__name__} -->")
        page = f"{before}{marker}\n\n{table(results)}\n\n{setting}\n\n{rest[rest.index('<!-- end -->') :]}"
    return page
