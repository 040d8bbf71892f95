"""Time every command on a small and a large input, from the shell and from Python.

    python -m tools.benchmarks commands DATA CAMVID_UNET WORK [--release CHECKOUT] [--jobs JOB ...]

DATA holds camvid, wounds, cells and ultrasound. CAMVID_UNET is the run of configs/camvid_unet.yaml. It needs
the extra `peers`. WORK keeps the figures, so a run that was cut off goes on; --jobs times those again.
A job may read what an earlier one wrote. The times from Python leave out the imports.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from tools import header, row
from tools.benchmarks.jobs import JOBS, Inputs, Job
from tools.benchmarks.measure import in_new_process, seconds
from tools.benchmarks.yardsticks import Keywords, Yardstick

_HERE = Path(__file__).resolve().parent
_Call = tuple[list[Path], Keywords]


class Checkout:
    """Runs the package of one release, and keeps what its jobs write apart from any other's."""

    def __init__(self, path: Path, name: str, options: argparse.Namespace) -> None:
        self._path = path.resolve()
        data, unet, work = (each.resolve() for each in (options.data, options.camvid_unet, options.work))
        self.small = Inputs(data, unet, work / "inputs", work / name / "small", large=False)
        self.large = Inputs(data, unet, work / "inputs", work / name / "large", large=True)

    def figures(self, name: str) -> dict[str, float]:
        job = JOBS[name]
        for inputs in (self.small, self.large):
            shutil.rmtree(inputs.outputs / name, ignore_errors=True)
        # The first call loads the libraries, and fills the caches of the disk and of the kernels.
        inputs_of_calls = {"first": self.small, "small": self.small, "large": self.large}
        calls = [_call(name, inputs, f"{key}-") for key, inputs in inputs_of_calls.items()]
        printed = self.python(_HERE / "timed_calls.py", job.command, json.dumps(calls, default=str))[1]
        _, small, large = map(float, printed.split())
        figures = {"python small": small, "python large": large}
        for size, inputs in {"small": self.small, "large": self.large}.items():
            words = _as_words(_call(name, inputs))
            figures[f"shell {size}"] = self.python("-m", "seg_uncertainty", job.command, *words)[0]
        written = (self.large.outputs / name / job.out).rglob("*")
        return figures | {"MB": sum(path.stat().st_size for path in written if path.is_file()) / 1e6}

    def python(self, *arguments: object) -> tuple[float, str]:
        """The seconds of a new interpreter, and what it printed."""
        command = [sys.executable, *map(str, arguments)]
        paths = os.pathsep.join([str(self._path), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"PYTHONPATH": paths}
        start = time.perf_counter()
        done = subprocess.run(command, cwd=self._path, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
        return time.perf_counter() - start, done.stdout


def _call(name: str, inputs: Inputs, prefix: str = "") -> _Call:
    job = JOBS[name]
    keywords = job.options(inputs)
    if job.out:
        keywords["out"] = inputs.outputs / name / f"{prefix}{job.out}"
    return [inputs.outputs / earlier / "out" for earlier in job.reads], keywords


def _as_words(call: _Call) -> list[object]:
    arguments, keywords = call
    words: list[object] = list(arguments)
    for name, value in keywords.items():
        words.append("--" + name.replace("_", "-"))
        if value is not True:
            words.append(value)
    return words


def _time_yardstick(yardstick: Yardstick, small: Keywords, large: Keywords) -> float:
    yardstick(small)()
    return seconds(yardstick(large))


def measure(name: str, ours: Checkout, release: Checkout | None) -> dict[str, Any]:
    job: Job = JOBS[name]
    figures: dict[str, Any] = ours.figures(name)
    figures["imports"] = ours.python("-c", f"import {job.imports}")[0]
    for key, yardstick in {"limit": job.limit, "peer": job.peer}.items():
        if yardstick:
            figures[key] = in_new_process(
                _time_yardstick, yardstick, job.options(ours.small), job.options(ours.large)
            )
    if release and job.released:
        figures["release"] = release.figures(name)
    return figures


def cells_of(figures: dict[str, Any]) -> list[str]:
    def times(*keys: str) -> str:
        return " / ".join(f"{figures[key]:.1f}" for key in keys if key in figures)

    shell, python, release = figures["shell large"], figures["python large"], figures.get("release")
    cells = [
        times("imports", "shell small", "python small"),
        times("shell large", "python large"),
        times("limit"),
    ]
    cells.append(f"{figures['peer'] / python:.1f}×" if "peer" in figures else "")
    if release:
        cells.append(f"{release['shell large'] / shell:.1f}× / {release['python large'] / python:.1f}×")
        cells.append(f"{figures['MB'] / release['MB']:.2f}" if release["MB"] else "")
    return cells


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("data", "camvid_unet", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--release", type=Path, help="the checkout of an earlier release")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, metavar="JOB", help=", ".join(JOBS))


def run(options: argparse.Namespace) -> None:
    ours = Checkout(_HERE.parents[1], "ours", options)
    release = options.release and Checkout(options.release, "release", options)
    header(
        "Job",
        "Small: imports / shell / Python",
        "Large: shell / Python",
        "Limit",
        "Speed over the peer",
        "Speed over the release: shell / Python",
        "Size over the release's",
    )
    for name in options.jobs or JOBS:
        path = options.work / f"{name}.json"
        if options.jobs or not path.exists():
            path.write_text(json.dumps(measure(name, ours, release)))
        row([name, *cells_of(json.loads(path.read_text()))])
