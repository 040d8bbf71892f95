"""Time every command on a small and a large input, from the shell and from Python.

    python -m tools.benchmarks commands DATA CAMVID_UNET WORK [--release CHECKOUT] [--jobs JOB ...]

DATA holds camvid, wounds, cells and ultrasound. CAMVID_UNET is the run of configs/camvid_unet.yaml. It needs
the extra `peers`. WORK keeps the figures, so a run that was cut off goes on; --jobs times those again.
A job may read what an earlier one wrote. The times from Python leave out the imports. Speed, from the
shell and from Python, and size are those of the large run, over the release's.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tools import header, row
from tools.benchmarks.jobs import JOBS, Inputs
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

    def from_python(self, name: str) -> list[float]:
        """The seconds for the small and the large input. A call before them loads the libraries."""
        calls = [_call(name, self.small, "first-")]
        calls += [_call(name, inputs, "python-") for inputs in (self.small, self.large)]
        printed = self.python(_HERE / "timed_calls.py", JOBS[name].command, json.dumps(calls, default=str))[1]
        return [float(line) for line in printed.split()[1:]]

    def from_shell(self, name: str, inputs: Inputs) -> float:
        return self.python("-m", "seg_uncertainty", JOBS[name].command, *_as_words(_call(name, inputs)))[0]

    def written_bytes(self, name: str) -> int:
        written = (self.large.outputs / name / JOBS[name].out).rglob("*")
        return sum(path.stat().st_size for path in written if path.is_file())

    def clear(self, name: str) -> None:
        for inputs in (self.small, self.large):
            shutil.rmtree(inputs.outputs / name, ignore_errors=True)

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


def _time_each(yardsticks: dict[str, Yardstick], small: Keywords, large: Keywords) -> dict[str, float]:
    for yardstick in yardsticks.values():
        yardstick(small)()
    return {key: seconds(yardstick(large)) for key, yardstick in yardsticks.items()}


def measure(name: str, ours: Checkout, release: Checkout | None) -> dict[str, float]:
    job = JOBS[name]
    ours.clear(name)
    figures = dict(zip(("python small", "python large"), ours.from_python(name), strict=True))
    figures["imports"] = ours.python("-c", f"import {job.imports}")[0]
    figures["shell small"] = ours.from_shell(name, ours.small)
    figures["shell large"] = ours.from_shell(name, ours.large)
    if release and job.released:
        release.clear(name)
        figures["python release"] = release.from_python(name)[1]
        release.from_shell(name, release.small)  # a later job may read what this writes
        figures["shell release"] = release.from_shell(name, release.large)
        if size := release.written_bytes(name):
            figures["size"] = ours.written_bytes(name) / size
    if yardsticks := {key: each for key, each in (("limit", job.limit), ("peer", job.peer)) if each}:
        figures |= in_new_process(_time_each, yardsticks, job.options(ours.small), job.options(ours.large))
    return figures


def cells_of(figures: dict[str, float]) -> list[str]:
    def shown(key: str, form: str = "{:.1f}") -> str:
        return form.format(figures[key]) if key in figures else ""

    small = "/".join(map(shown, ("imports", "shell small", "python small")))
    large = "/".join(map(shown, ("shell large", "python large")))
    doors = ("shell", "python") if "shell release" in figures else ()
    speed = "/".join(f"{figures[f'{door} release'] / figures[f'{door} large']:.1f}×" for door in doors)
    return [small, large, shown("limit"), shown("peer"), speed, shown("size", "{:.2f}")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("data", "camvid_unet", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--release", type=Path, help="the checkout of an earlier release")
    parser.add_argument("--rounds", type=int, default=1, help="take the least time of so many runs")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, metavar="JOB", help=", ".join(JOBS))


def run(options: argparse.Namespace) -> None:
    ours = Checkout(_HERE.parents[1], "ours", options)
    release = options.release and Checkout(options.release, "release", options)
    header("Job", "Small: imports/shell/Python", "Large: shell/Python", "Bare", "Peer", "Speed", "Size")
    for name in options.jobs or JOBS:
        path = options.work / f"{name}.json"
        if options.jobs or not path.exists():
            rounds = [measure(name, ours, release) for _ in range(options.rounds)]
            path.write_text(json.dumps({key: min(each[key] for each in rounds) for key in rounds[0]}))
        row([name, *cells_of(json.loads(path.read_text()))])
