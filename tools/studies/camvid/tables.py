"""The figures as Markdown tables. Each is a value, and the middle 95% of its resamples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tools.studies.camvid.experiments import Figures
from tools.studies.camvid.groups import COUNTS, DRAWS, GROUPS, MAPS, UNET, Group

Results = Mapping[str, Figures]
Rows = list[list[str]]  # the titles, then the rows
Table = Callable[[Results, Group], Rows]

SHIFT_TITLES = {
    "none": "None",
    "blur": "Blur, σ = {} px",
    "noise": "Noise, σ = {} of 255",
    "darkness": "Brightness / {}",
}


def interval(values: Sequence[float]) -> tuple[float, float]:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return low, high


def _cell(values: Sequence[float], digits: int = 3, scale: float = 1, sign: str = "") -> str:
    value, low, high = (f"{scale * x:{sign}.{digits}f}" for x in (values[0], *interval(values)))
    return f"{value} ({low} to {high})".replace("-", "−")


def _gain(values: Sequence[float], base: Sequence[float], digits: int = 3, scale: float = 1) -> str:
    return "" if values is base else _cell(np.subtract(values, base), digits, scale, "+")


def methods(results: Results, group: Group) -> Rows:
    base, rows = results[next(iter(group.methods))], []
    for name, method in group.methods.items():
        found = results[name]
        cost = _cell(results[group.costs][name], 1) if group.costs in results else "not timed"
        scores = *_miou(found, base), _cell(found["nll"]), _cell(found["ece"])
        rows.append([method.title, *scores, "1" if method.one_pass else cost])
    return [["Method", "mIoU", "Over one pass", "NLL", "ECE", "Cost in passes"], *rows]


def _miou(found: Figures, base: Figures) -> tuple[str, str]:
    return _cell(found["miou"], 1, 100), _gain(found["miou"], base["miou"], 1, 100)


def detection(results: Results, group: Group) -> Rows:
    base, rows = results[next(iter(group.methods))], []
    for name, method in group.methods.items():
        for index, score in enumerate(method.maps):
            auroc, ap = (results[name][f"{figure} {score}"] for figure in ("auroc", "ap"))
            gain = _gain(auroc, base["auroc confidence"])
            rows.append(["" if index else method.title, f"`{score}`", _cell(auroc), gain, _cell(ap)])
    return [["Method", "Map", "AUROC", "Over one pass's confidence", "AP"], *rows]


def counts(results: Results, group: Group) -> Rows:
    base, rows = results[max(group.counts, key=lambda name: group.counts[name][0])], []
    keys = ("nll", "auroc variance", "auroc mutual_information")
    for name, (count, draws) in group.counts.items():
        found = results[name]
        if found is base:
            cells = [f"**{_cell(found['miou'], 1, 100)}**", *(f"**{_cell(found[key])}**" for key in keys)]
        else:
            cells = [_gain(found["miou"], base["miou"], 2, 100), *(_gain(found[k], base[k], 4) for k in keys)]
        rows.append([draws, str(count), *cells])
    return [["Draws", "T", "mIoU", "NLL", "AUROC of `variance`", "AUROC of `mutual_information`"], *rows]


def doubt(found: Figures, score: str) -> np.ndarray:
    """A map's mean over the images, turned to rise with doubt."""
    mean = np.array(found[f"mean {score}"])
    return 1 - mean if score == "confidence" else mean


def shifts(results: Results, group: Group) -> Rows:
    clean, scores, rows = results[next(iter(group.shifts))], (*MAPS, "error_probability"), []
    for name, (kind, strength) in group.shifts.items():
        found = results[name]
        ratios = ("1" if found is clean else _cell(doubt(found, s) / doubt(clean, s), 2) for s in scores)
        rows.append([SHIFT_TITLES[kind].format(strength), _cell(found["pixel_accuracy"], 1, 100), *ratios])
    return [["Shift", "Pixel accuracy", "1 − `confidence`", *(f"`{s}`" for s in scores[1:])], *rows]


def full(results: Results, group: Group) -> Rows:
    base, rows = results[next(iter(group.best))], []
    for name, method in group.best.items():
        found = results[name]
        accuracies = (_cell(found[key], 1, 100) for key in ("class_accuracy", "pixel_accuracy"))
        aurocs = (_cell(found[key]) if key in found else "" for key in ("auroc confidence", "auroc variance"))
        rows.append([method.title, *_miou(found, base), *accuracies, *aurocs])
    titles = ["Class accuracy", "Pixel accuracy", "AUROC of `confidence`", "AUROC of `variance`"]
    return [["Method", "mIoU", "Over one pass", *titles], *rows]


def complete(results: Results, group: Group) -> list[Table]:
    """The tables for which `results` hold all of the group's rows."""
    needs: dict[Table, Iterable[str]] = {
        methods: group.methods,
        detection: group.methods,
        counts: group.counts,
        shifts: group.shifts,
        full: group.best,
    }
    return [table for table, names in needs.items() if names and all(name in results for name in names)]


def fill(page: str, results: Results, setting: str) -> str:
    """Rewrite each complete group between a table's `<!-- NAME -->` and the next `<!-- end -->`."""
    for group in GROUPS:
        for table in complete(results, group):
            before, marker, rest = page.partition(f"<!-- {table.__name__} -->")
            end = rest.index("<!-- end -->")
            page = (
                f"{before}{marker}\n\n{_merge(rest[:end], group, table(results, group), setting)}{rest[end:]}"
            )
    return page


def _merge(old: str, group: Group, table: Rows, setting: str) -> str:
    """Other groups keep their rows, and their line that says where those were measured."""
    titles, *new = table
    rows: dict[str, list[str]] = {each.title: [] for each in GROUPS}
    owner = UNET.title
    for line in [line for line in old.splitlines() if line.startswith("|")][2:]:
        # A row without a name continues the one above, and the U-Net's names carry no title.
        if name := line.split("|")[1].strip():
            owner = next((title for title in rows if name.startswith(f"{title}: ")), UNET.title)
        rows[owner].append(line)
    label = "" if group is UNET else f"{group.title}: "
    rows[group.title] = [_line([name and label + name, *cells]) for name, *cells in new]
    settings = {line.partition(":")[0]: line for line in old.splitlines()}
    settings[group.title] = f"{group.title}: {setting}"
    lines = [_line(titles), _line(["---"] * len(titles)), *(line for own in rows.values() for line in own)]
    return "".join(
        f"{part}\n\n" for part in ("\n".join(lines), *(settings[t] for t in rows if t in settings))
    )


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _curve(axes: Axes, x: Sequence[float], values: Sequence[Sequence[float]], **style: object) -> None:
    (line,) = axes.plot(x, [value[0] for value in values], marker="o", markersize=3, **style)
    axes.fill_between(x, *zip(*map(interval, values), strict=True), color=line.get_color(), alpha=0.15, lw=0)
    axes.set_xticks(x, map(str, x))
    axes.minorticks_off()
    axes.grid(alpha=0.3)


def plot_counts(results: Results, path: Path) -> None:
    """The sweep over the number of samples as a picture."""
    titles = {"miou": "mIoU, of 1", "nll": "NLL", "auroc mutual_information": "AUROC of mutual information"}
    figure = Figure((10, 3), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        axes.set(title=title, xlabel="samples T", xscale="log")
        base = results[f"independent-{COUNTS[-1]}"][key]
        for draws in DRAWS:
            _curve(
                axes, COUNTS, [np.subtract(results[f"{draws}-{t}"][key], base) for t in COUNTS], label=draws
            )
    figure.axes[0].set_ylabel(f"change from {COUNTS[-1]} independent draws")
    figure.axes[-1].legend()
    figure.savefig(path, dpi=90)
