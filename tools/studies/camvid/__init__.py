"""Train the CamVid networks, score every method, and write the tables and the plot of docs/results.md.

DATA holds train, trainannot, val, valannot, test and testannot. Networks and figures are kept in WORK, and
the same command goes on from what is there. A network's rows in a table are written once WORK holds all
their figures, and other rows stay. The costs are timings, so leave the machine idle for them.
"""

import argparse
import fnmatch
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.hardware import resolve_device
from tools.studies.camvid import experiments, tables
from tools.studies.camvid.experiments import Figures
from tools.studies.camvid.groups import GROUPS, SEGNET, UNET, Group
from tools.studies.camvid.study import Study

PAGE = Path(__file__).resolve().parents[3] / "docs" / "results.md"


def measurements(study: Study, group: Group) -> dict[str, Callable[[], Figures]]:
    def job(measure: Callable[..., Figures], *arguments: object) -> Callable[[], Figures]:
        return partial(measure, study, group, *arguments)

    return {
        **{name: job(experiments.score_method, name) for name in group.methods | group.best},
        **{name: job(experiments.score_count, *run) for name, run in group.counts.items()},
        **{name: job(experiments.score_shift, *run) for name, run in group.shifts.items()},
        **({group.costs: job(experiments.time_methods)} if group.methods else {}),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    parser.add_argument(
        "--only", nargs="+", metavar="NAME", help="measure only these; 'basic-*' is SegNet-Basic"
    )


def run(options: argparse.Namespace) -> None:
    for split in ("train", "trainannot", "val", "valannot", "test", "testannot"):
        if not (options.data / split).is_dir():
            raise SystemExit(f"there is no folder {options.data / split}")
    device, flags = resolve_device(options.device), options.segnet
    study = Study(options.data, options.work, options.seed, device, tuple(flags or ()))
    groups = [group for group in GROUPS if group is not SEGNET or flags is not None]
    jobs = {name: job for group in groups for name, job in measurements(study, group).items()}
    chosen: list[str] = []
    for pattern in options.only or ["*"]:
        if not (matches := fnmatch.filter(jobs, pattern)):
            raise SystemExit(f"--only takes {', '.join(jobs)}; not {pattern}")
        chosen += matches
    now = {"seed": study.seed, "hardware": study.hardware(), "torch": torch.__version__.split("+")[0]}
    setting = study.stored("setting", lambda: now)
    if setting["seed"] != study.seed:
        raise SystemExit(f"{study.folder} holds a study with the seed {setting['seed']}; choose another WORK")
    if (
        flags is not None
        and (held := study.stored("segnet-flags", lambda: {"flags": flags})["flags"]) != flags
    ):
        raise SystemExit(f"{study.folder} holds a SegNet with the flags {held}; choose another WORK")

    for name in chosen:
        study.stored(name, jobs[name])
    results = {name: study.stored(name, job) for name, job in jobs.items() if study.holds(name)}
    line = "seed {seed}, on {hardware}, with torch {torch}.".format(**setting)
    write_text(PAGE, tables.fill(PAGE.read_text(encoding="utf-8"), results, line))
    for group in groups:
        if complete := tables.complete(results, group):
            print(f"wrote {group.title} in {', '.join(table.__name__ for table in complete)} of {PAGE}")
    if tables.counts in tables.complete(results, UNET):
        tables.plot_counts(results, PAGE.parent / "images" / "samples.png")
