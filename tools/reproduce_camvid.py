#!/usr/bin/env python
"""Train the CamVid networks, score every method, and write the tables and plots of docs/results.md.

DATA holds train, trainannot, val, valannot, test and testannot. Networks and figures are kept in WORK, and
the same command goes on from what is there. A table is written once WORK holds all its figures. The costs
are timings, so leave the machine idle for them.
"""

import argparse
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from camvid import experiments, plots, tables
from camvid.experiments import COUNT_RUNS, FULL, METHODS, SEGNET, SHIFT_RUNS, Figures
from camvid.study import Study

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.hardware import resolve_device

PAGE = Path(__file__).resolve().parents[1] / "docs" / "results.md"


def measurements(study: Study, segnet: bool) -> dict[str, Callable[[], Figures]]:
    methods = METHODS | FULL | (SEGNET if segnet else {})
    return {
        **{name: partial(experiments.score_method, study, name) for name in methods},
        **{name: partial(experiments.score_count, study, *run) for name, run in COUNT_RUNS.items()},
        **{name: partial(experiments.score_shift, study, *run) for name, run in SHIFT_RUNS.items()},
        "costs": partial(experiments.time_methods, study),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="CamVid at 480×360, with 11 classes")
    parser.add_argument("work", type=Path, metavar="WORK", help="the folder for networks and figures")
    parser.add_argument("--seed", type=int, default=0, help="fixes the training and the draws")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument(
        "--segnet",
        nargs="?",
        const=[],
        type=shlex.split,
        metavar="FLAGS",
        help="also run camvid_segnet.yaml, with these flags of train, as in --segnet='--steps 900'",
    )
    parser.add_argument("--only", nargs="+", metavar="NAME", help="measure only these")
    arguments = parser.parse_args()
    for split in ("train", "trainannot", "val", "valannot", "test", "testannot"):
        if not (arguments.data / split).is_dir():
            parser.error(f"there is no folder {arguments.data / split}")
    device, flags = resolve_device(arguments.device), arguments.segnet
    study = Study(arguments.data, arguments.work, arguments.seed, device, tuple(flags or ()))
    jobs = measurements(study, segnet=flags is not None)
    if unknown := set(arguments.only or ()) - set(jobs):
        parser.error(f"--only takes {', '.join(jobs)}; not {', '.join(sorted(unknown))}")
    now = {"seed": study.seed, "hardware": study.hardware(), "torch": torch.__version__.split("+")[0]}
    setting = study.stored("setting", lambda: now)
    if setting["seed"] != study.seed:
        parser.error(f"{study.folder} holds a study with the seed {setting['seed']}; choose another WORK")
    if (
        flags is not None
        and (held := study.stored("segnet-flags", lambda: {"flags": flags})["flags"]) != flags
    ):
        parser.error(f"{study.folder} holds a SegNet with the flags {held}; choose another WORK")

    for name in arguments.only or jobs:
        study.stored(name, jobs[name])
    results = {name: study.stored(name, job) for name, job in jobs.items() if study.holds(name)}
    if complete := tables.complete(results):
        line = "Seed {seed}, on {hardware}, with torch {torch}.".format(**setting)
        write_text(PAGE, tables.fill(PAGE.read_text(encoding="utf-8"), results, line))
        print(f"wrote {', '.join(table.__name__ for table in complete)} to {PAGE}")
    if tables.counts in complete:
        plots.plot_counts(results, PAGE.parent / "images" / "samples.png")
    if tables.shifts in complete:
        plots.plot_shifts(results, PAGE.parent / "images" / "shift.png")


if __name__ == "__main__":
    main()
