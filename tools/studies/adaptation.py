"""What `adapt` gains on images that it did not adapt to, beside its baselines. It goes on after a stop.

python -m tools.studies adaptation DATA CAMVID_UNET WORK
python -m tools.studies adaptation DATA CAMVID_UNET WORK --cases fog --methods adapt --seeds 0

DATA holds camvid, wounds and ultrasound. CAMVID_UNET is the run of configs/camvid_unet.yaml. Each teacher is
made once, by `adapt` itself, and serves all seeds.
"""

import argparse
import json
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import seg_uncertainty as su
from seg_uncertainty.adaptation.adapt import training_options
from seg_uncertainty.adaptation.folder import AdaptFolder
from seg_uncertainty.adaptation.statistics import renew_batch_norm
from seg_uncertainty.adaptation.suggestions import LEAST_KEPT, Teacher, training_set
from seg_uncertainty.checkpoints.checkpoint import write_checkpoint
from seg_uncertainty.core.options.adaptation import AdaptOptions
from seg_uncertainty.core.options.run import PredictOptions
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.metrics.counts import folder_figures
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.training import train
from seg_uncertainty.training.class_bias import match_areas
from tools import header, row
from tools.studies.data import CAMVID_VOID, frames, linked, read
from tools.studies.runs import Runs, remembered_features

# The methods that each case is run with.
CASES = {
    "fog": ("adapt", "answers", "self-training", "batch-norm"),
    "wounds": ("adapt", "answers", "self-training", "batch-norm"),
    "wounds-matched": ("adapt",),
    "camvid": ("calibration", "plain-training"),
    "ultrasound": ("adapt", "batch-norm"),
}
POOL, ANSWERS, TRAINING_STEPS = 60, 300, 400


@dataclass(frozen=True)
class Case:
    """A network, the `pool` that it adapts to, and the parts that it is `scored` on.

    The defaults of `adapt` were chosen on the part `tuning`.
    """

    checkpoint: Path
    pool: Path
    masks: Path
    scored: dict[str, list[Path]]
    work: Path

    def miou(self, checkpoint: su.Checkpoint, part: str) -> float:
        """Of one pass, pooled over the labelled pixels."""
        evaluator = su.EpistemicEvaluator(checkpoint.model, one_pass=True)
        classes = len(checkpoint.classes)
        counts = np.zeros((3, classes))
        for path in self.scored[part]:
            mask = read(self.masks / f"{path.stem}.png")
            labels = evaluator.predict(checkpoint.preprocess(read(path))).labels[0].numpy()
            said, true = labels[mask != CAMVID_VOID], mask[mask != CAMVID_VOID]
            counts += [np.bincount(each, minlength=classes) for each in (said, true[said == true], true)]
        return 100 * float(folder_figures(counts)[1])


@dataclass(frozen=True)
class Study:
    data: Path
    camvid_unet: Path
    work: Path

    def case(self, name: str) -> Case:
        if name in ("fog", "camvid"):
            return self._roads(name)
        folder = self.data / name.removesuffix("-matched")
        images = sorted((folder / "test/images").iterdir())
        pool = linked(self.work / "images" / folder.name, images[:POOL])
        checkpoint = self._network(folder) / ("model" if name.endswith("-matched") else "unmatched")
        scored = {"tuning": images[POOL:100], "test": images[100:]}
        return Case(
            checkpoint.with_suffix(".safetensors"), pool, folder / "test/masks", scored, self.work / name
        )

    def _roads(self, name: str) -> Case:
        """The pool is the start of the one drive that no training frame is from, and `test` is its end."""
        test = frames(self._runs.camvid, "test")
        drive = [path for path in test if path.name.startswith("Seq05VD")]
        dusk = [path for path in test if path not in drive]
        parts = {
            "pool": drive[:POOL],
            "tuning": drive[65:100:3],
            "test": drive[105::2],
            "other drive": dusk[::4],
        }
        shifts = dict.fromkeys(test, "fog") if name == "fog" else {}
        folders = {part: self._runs.folder(f"{name}/{part}", paths, shifts) for part, paths in parts.items()}
        pool = folders.pop("pool")
        scored = {part: sorted(folder.iterdir()) for part, folder in folders.items()}
        return Case(self.camvid_unet, pool, self._runs.camvid / "testannot", scored, self.work / name)

    @cached_property
    def _runs(self) -> Runs:
        return Runs(self.data / "camvid", self.camvid_unet, self.work)

    def _network(self, folder: Path) -> Path:
        """One training gives two networks: before its areas are matched, as in release 0.2, and after."""
        out = self.work / "networks" / folder.name
        if (out / "unmatched.safetensors").exists():
            return out

        def keeping_bias(bias: Any, *arguments: Any) -> None:
            np.save(out.with_suffix(".npy"), bias.parameter.detach().cpu().numpy())
            match_areas(bias, *arguments)

        pairs = {"images": folder / "train/images", "masks": folder / "train/masks"}
        with patch.object(train, "match_areas", keeping_bias):
            trained = su.train(**pairs, classes=2, dropout=0, steps=TRAINING_STEPS, save_every=50, out=out)
        bias = torch.from_numpy(np.load(out.with_suffix(".npy")))
        trained.model.get_parameter("segmentation_head.0.bias").data = bias
        write_checkpoint(trained, out / "unmatched.safetensors")
        return out

    def teacher(self, case: Case, method: str) -> AdaptFolder:
        """That of a run of one step."""
        folder = AdaptFolder(case.work / f"teacher-{method}")
        if not folder.training.model.exists():
            given: dict[str, Any] = {}
            if method == "answers":
                given["answers"] = self._answers(case)
            elif method == "calibration":
                given["calibration"] = self._calibration()
            su.adapt(checkpoint=case.checkpoint, images=case.pool, **given, steps=1, out=folder.path)
        return folder

    def _answers(self, case: Case) -> Path:
        """The masks give them."""
        check = case.work / "check"
        if not (check / "answers.csv").exists():
            shutil.rmtree(check, ignore_errors=True)
            su.ask(self.teacher(case, "adapt").teacher, count=ANSWERS, out=check)
            su.assess(check, masks=case.masks)
        return check / "answers.csv"

    def _calibration(self) -> Path:
        camvid = self._runs.camvid
        if not (path := self.work / "calibration.safetensors").exists():
            su.calibrate(
                checkpoint=self.camvid_unet,
                one_pass=True,
                images=self._runs.folder("calibration", frames(camvid, "val")[::5]),
                masks=camvid / "valannot",
                second_opinion=True,
                reference_images=self._runs.folder("references", frames(camvid, "train")[::3]),
                reference_masks=camvid / "trainannot",
                out=path,
            )
        return path

    def network(self, case: Case, method: str, seed: int, **changes: Any) -> su.Checkpoint:
        """All methods that train do so as `adapt` does, but for these `changes` to the options of `train`."""
        original = su.load_checkpoint(case.checkpoint)
        if method == "none":
            return original
        if method == "batch-norm":
            run = PredictOptions(checkpoint=case.checkpoint, one_pass=True, images=case.pool, out=case.work)
            pipeline = Pipeline(run, torch.device("cpu"))
            shift = renew_batch_norm(pipeline, find_items(run), (), seed)
            print(f"batch norm's statistics moved by {shift:.2f}")
            return pipeline.source.members[0]
        options = AdaptOptions(images=case.pool, seed=seed, out=case.work / "student")
        recipe = training_options(options, original, case.checkpoint)
        recipe = recipe.replace(overwrite=True, save_every=10**6, keep_init=LEAST_KEPT, **changes)
        if method == "plain-training":
            camvid = self._runs.camvid
            train.train_network(recipe.replace(images=camvid / "train", masks=camvid / "trainannot"))
        elif method == "self-training":
            given = {"checkpoint": case.checkpoint, "images": case.pool, "keep_maps": "entropy"}
            own = su.predict(**given, one_pass=True, out=case.work / "own")
            train.train_network(recipe.replace(masks=own.path / "labels"))
        else:
            folder = self.teacher(case, method)
            teacher = Teacher(su.open_results(folder.teacher))
            labelled = training_set(teacher, teacher.results.stored_names(), original.ignore_index)
            start = folder.renewed if folder.renewed.exists() else folder.original
            train.train_network(recipe.replace(init=start, keep_init=teacher.share_to_keep()), labelled)
        return su.load_checkpoint(options.out)

    def scores(self, name: str, method: str, seed: int) -> dict[str, float]:
        """The mIoU on each part that is reported."""
        if not (path := self.work / name / "scores" / f"{method}-{seed}.json").exists():
            case = self.case(name)
            network = self.network(case, method, seed)
            figures = {part: case.miou(network, part) for part in case.scored if part != "tuning"}
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(figures))
        return json.loads(path.read_text())


def report(study: Study, cases: Sequence[str], methods: Sequence[str], seeds: Sequence[int]) -> None:
    rows = []
    for name in cases:
        before = study.scores(name, "none", 0)
        for method in filter(methods.__contains__, CASES[name]):
            after = [study.scores(name, method, seed) for seed in seeds]
            for part, start in before.items():
                gains = [figures[part] - start for figures in after]
                each = ", ".join(f"{gain:+.2f}" for gain in gains)
                rows.append([name, part, method, f"{start:.1f}", f"{np.mean(gains):+.2f}", each])
    header("case", "scored on", "method", "mIoU before", "mean gain", "by seed")
    for cells in rows:
        row(cells)


def time_whole_run(study: Study) -> None:
    """The command as a user runs it, on 100 foggy frames, with nothing kept from earlier runs."""
    chosen = frames(study.data / "camvid", "test")[:100]
    runs = Runs(study.data / "camvid", study.camvid_unet, study.work / "timed")
    images = runs.folder("fog", chosen, dict.fromkeys(chosen, "fog"))
    began = time.perf_counter(), time.process_time()
    su.adapt(checkpoint=study.camvid_unet, images=images, out=runs.work / "run", overwrite=True)
    print(f"{time.perf_counter() - began[0]:.0f} s, and {time.process_time() - began[1]:.0f} s of CPU time")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    methods = list(dict.fromkeys(method for own in CASES.values() for method in own))
    parser.add_argument("data", type=Path)
    parser.add_argument("camvid_unet", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--time", action="store_true", help="only time one whole run")


def run(options: argparse.Namespace) -> None:
    study = Study(options.data, options.camvid_unet, options.work)
    if options.time:
        time_whole_run(study)
        return
    with remembered_features(options.work / "features"):
        report(study, options.cases, options.methods, options.seeds)
