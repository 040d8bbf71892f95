"""New statistics are kept only on evidence, for a network that calls bright pixels objects."""

import numpy as np
import pytest
import torch
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.adaptation.adapt import _load, _may_renew
from seg_uncertainty.adaptation.folder import AdaptFolder
from seg_uncertainty.adaptation.inputs import AdaptInputs
from seg_uncertainty.adaptation.renewal import Renewal
from seg_uncertainty.adaptation.suggestions import Teacher
from seg_uncertainty.checkpoints.checkpoint import write_checkpoint
from seg_uncertainty.core.options.adaptation import AdaptOptions
from seg_uncertainty.data.answers import Answer
from seg_uncertainty.data.pairing import find_items
from tests.training.toy import save_pair

SIDE = 32
CLASSES = ["ground", "object"]


def network():
    """It was trained where half of the pixels are objects, and it looks a little to one side."""
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 2, (1, 3), padding="same", bias=False))
    model[0].running_mean += 0.5
    model[0].running_var *= 0.1
    model[1].weight.data.zero_()
    model[1].weight.data[1, :, 0] = torch.tensor([0.0, 1.0, 0.9])
    return model.eval()


def scene(look):
    """New statistics mend `fog`. Where objects are `rare`, they make objects of the ground's noise."""
    truth = np.zeros((SIDE, SIDE), np.uint8)
    truth[: 1 if look == "rare" else SIDE // 2] = 1
    noise = np.random.default_rng(0).normal(0, 20, (SIDE, SIDE, 1))
    pixels = (50 + 155.0 * truth[..., None] + noise).clip(0, 255).repeat(3, axis=-1)
    return (0.2 * pixels + 180 if look == "fog" else pixels).astype(np.uint8), truth


def answers_from(mask, count=200):
    points = np.random.default_rng(0).integers(SIDE, size=(count, 2)).tolist()
    return [Answer(f"a-{n}", "one", (y, x), 0.1, int(mask[y, x])) for n, (y, x) in enumerate(points)]


def options_for(root, look):
    save_pair(root, "one", *scene(look))
    torch.save(network().state_dict(), root / "mine.pt")
    given = {"checkpoint": root / "mine.pt", "model_factory": f"{__name__}:network", "normalization": "unit"}
    return AdaptOptions(**given, classes=CLASSES, images=root / "images", device="cpu", out=root / "run")


def is_renewed(root, look, teaching=(), scoring=(), teacher=None):
    options = options_for(root, look)
    pipeline = _load(options)
    items = pipeline.inputs(find_items(options))
    pipeline.try_out(items)
    folder = AdaptFolder(options.out)
    (folder.trial / "left by a killed run").mkdir(parents=True)
    write_checkpoint(pipeline.source.members[0], folder.original)
    inputs = AdaptInputs(items, None, list(teaching), list(scoring))
    Renewal(options, pipeline, inputs, folder, teacher).try_on(pipeline.source.members[0])
    assert not folder.trial.exists()
    return folder.renewed.exists()


@pytest.mark.parametrize(("look", "helps"), [("fog", True), ("rare", False)])
def test_with_no_labels_the_mirror_decides(tmp_path, capsys, look, helps):
    assert is_renewed(tmp_path, look) == helps
    assert "mirrored" in capsys.readouterr().err


@pytest.mark.parametrize(("look", "helps"), [("fog", True), ("rare", False)])
def test_answers_that_teach_decide(tmp_path, capsys, look, helps):
    assert is_renewed(tmp_path, look, teaching=answers_from(scene(look)[1])) == helps
    assert "on the answers" in capsys.readouterr().err


def test_answers_overrule_the_mirror_unless_they_score_or_are_too_few(tmp_path):
    all_objects = answers_from(np.ones((SIDE, SIDE)))
    assert not is_renewed(tmp_path / "teaching", "fog", teaching=all_objects)
    assert is_renewed(tmp_path / "scoring", "fog", scoring=all_objects)
    assert is_renewed(tmp_path / "few", "fog", teaching=all_objects[:1])


class OwnLabels(Teacher):
    """Teaches the labels of a plain result folder."""

    def labels(self, record):
        return self._saved(record)


@pytest.mark.parametrize(("seen", "helps"), [("clear", True), ("fog", False)])
def test_a_calibrations_teacher_decides(tmp_path, seen, helps):
    save_pair(tmp_path / "seen", "one", *scene(seen))
    given = {"model": network(), "normalization": "unit", "classes": CLASSES, "one_pass": True}
    results = su.predict(**given, images=tmp_path / "seen/images", out=tmp_path / "teacher")
    assert is_renewed(tmp_path, "fog", teacher=OwnLabels(results)) == helps


def test_a_resumed_run_keeps_its_choice_once_work_rests_on_it(tmp_path):
    options = options_for(tmp_path, "fog")
    calibrated = options.replace(calibration=tmp_path / "mine.pt")
    folder = AdaptFolder(options.out)
    folder.teacher.mkdir(parents=True)
    assert _may_renew(calibrated, folder) and not _may_renew(options, folder)
    folder.training.table.touch()
    assert not _may_renew(calibrated, folder)
