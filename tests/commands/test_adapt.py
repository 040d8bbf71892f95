"""`adapt`, on squares of three colours, with a network that takes some of the green ones for red."""

import json
import shlex
from functools import partialmethod

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.calibration.fitting import CalibrationFitter
from seg_uncertainty.cli import main
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import FilesFailedError, InputError
from seg_uncertainty.data.answers import Answer, read_answers, write_answers
from seg_uncertainty.training.loop import Loop
from tests.second_opinion.encoders import tiny_encoder
from tests.training.toy import save_pair

pytestmark = pytest.mark.slow
COLORS = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200]])
CLASSES = ClassTable.of(["red", "green", "blue"])
NAMES = [f"{number:02}" for number in range(6)]
FACTORY = f"{__name__}:network"


def network():
    """Each colour's channel is its logit, but red has a lead that noise often lets it win with."""
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1))
    model[0].running_mean += 0.34
    model[0].running_var *= 0.1
    model[1].weight.data = 3 * torch.eye(3)[..., None, None]
    model[1].bias.data = torch.tensor([5.0, 0.0, 0.0])
    return model.eval()


def scene(seed):
    generator = np.random.default_rng(seed)
    truth = generator.integers(0, 3, (4, 4)).repeat(14, 0).repeat(14, 1).astype(np.uint8)
    return (COLORS[truth] + generator.normal(0, 35, (*truth.shape, 3))).clip(0, 255).astype(np.uint8), truth


def labels_of(model, image):
    with torch.no_grad():
        return model.eval()(torch.from_numpy(image).permute(2, 0, 1)[None] / 255).argmax(dim=1)[0].numpy()


def record_of(out):
    return json.loads((out / "adapt.json").read_text())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapt")
    tiny_encoder(root / "encoder")
    torch.save({"state_dict": network().state_dict()}, root / "mine.pt")
    for number, name in enumerate(NAMES):
        save_pair(root, name, *scene(number))
        save_pair(root / "val", name, *scene(100 + number))
    generator = np.random.default_rng(0)
    answers = []
    for number in range(1, 151):
        image, y, x = generator.integers([len(NAMES), 56, 56]).tolist()
        chance = generator.choice([0.004, 0.008]).item()
        answers.append(Answer(f"abc-{number}", NAMES[image], (y, x), chance, int(scene(image)[1][y, x])))
    write_answers(root / "answers.csv", answers, CLASSES)
    return root


@pytest.fixture(scope="module")
def usual(root):
    given = {"checkpoint": root / "mine.pt", "model_factory": FACTORY, "normalization": "unit"}
    given |= {"classes": CLASSES.names, "images": root / "images", "opinion_model": root / "encoder"}
    return given | {"steps": 30, "learning_rate": 0.05, "crop": 32, "device": "cpu"}


@pytest.fixture(scope="module")
def val(root):
    return {"val_images": root / "val/images", "val_masks": root / "val/masks"}


@pytest.fixture(scope="module")
def adapted(root, usual, val):
    su.adapt(**usual, **val, out=root / "adapted")
    return root / "adapted"


def flags(options):
    words = ["adapt"]
    for name, value in options.items():
        words += [f"--{name.replace('_', '-')}", ",".join(value) if isinstance(value, tuple) else str(value)]
    return words


def test_the_weights_go_home_and_are_as_much_better_as_it_says(adapted):
    record, mine = record_of(adapted), network()
    mine.load_state_dict(torch.load(adapted / record["weights"])["state_dict"])
    images, masks = zip(*(scene(100 + number) for number in range(len(NAMES))), strict=True)
    before, after = (
        jaccard_score(np.ravel(masks), np.ravel([labels_of(model, each) for each in images]), average="macro")
        for model in (network(), mine)
    )
    assert (record["miou"]["before"], record["miou"]["after"]) == pytest.approx((before, after), abs=1e-3)
    assert 0 < record["miou"]["low"] < after - before < record["miou"]["high"]
    assert (record["verified"], record["verdict"], record["renewed_batch_norm"]) == (True, "better", False)


def test_a_killed_run_resumes_to_the_same_weights_and_then_says_how_to_verify(
    root, usual, adapted, tmp_path, monkeypatch, capsys
):
    step = Loop._step

    def interrupted(loop, number, batch):
        if number == 27:
            raise KeyboardInterrupt
        return step(loop, number, batch)

    command = flags(usual | {"out": tmp_path})
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_step", interrupted)
        assert main(command) == 130
    assert not record_of(tmp_path)["finished"]
    assert main([*command, "--steps", "31"]) == 1
    assert "steps was 30, now 31" in capsys.readouterr().err
    assert main(command) == 0
    said = capsys.readouterr()
    assert "after step 25" in said.err and "unverified" in said.out
    assert said.err.count("running on") == said.err.count("normalisation:") == 1
    assert shlex.join(["ask", str(tmp_path / "teacher")]) in said.out
    assert not record_of(tmp_path)["verified"]
    assert (tmp_path / "model.safetensors").read_bytes() == (adapted / "model.safetensors").read_bytes()

    assert main([*command, "--val-answers", str(root / "answers.csv")]) == 0
    record = record_of(tmp_path)
    assert (record["basis"], record["scored"], record["verified"]) == ("answers", 150, True)
    accuracy = np.mean(
        [labels_of(network(), image) == truth for image, truth in map(scene, range(len(NAMES)))]
    )
    assert record["pixel_accuracy"]["before"] == pytest.approx(accuracy, abs=0.06)  # two standard errors


def test_answers_that_score_are_kept_from_the_teacher(root, usual, tmp_path):
    su.adapt(**usual, answers=root / "answers.csv", out=tmp_path)
    taught = read_answers(tmp_path / "teacher-answers.csv", CLASSES)
    assert taught == read_answers(root / "answers.csv", CLASSES)[50:]
    assert (record_of(tmp_path)["teacher"], record_of(tmp_path)["scored"]) == ("answers", 50)


def test_a_run_that_kept_answers_back_can_be_checked_later(root, usual, val, tmp_path):
    run = usual | {"answers": root / "answers.csv", "out": tmp_path / "run"}
    su.adapt(**run)
    trained = (tmp_path / "run/model.safetensors").read_bytes()
    su.adapt(**run, **val)
    assert record_of(tmp_path / "run")["basis"] == "masks"

    first = read_answers(root / "answers.csv", CLASSES)
    taken = {each.index for each in first}
    free = [place for place in np.ndindex(8, 8) if place not in taken][:40]
    fresh = [
        Answer(f"def-{number}", NAMES[0], place, first[0].chance, int(scene(0)[1][place]))
        for number, place in enumerate(free)
    ]
    write_answers(tmp_path / "second.csv", [*fresh, first[-1]], CLASSES)
    su.adapt(**run, val_answers=tmp_path / "second.csv")
    assert (record_of(tmp_path / "run")["basis"], record_of(tmp_path / "run")["scored"]) == ("answers", 40)
    assert (tmp_path / "run/model.safetensors").read_bytes() == trained


def with_odd_buffers():
    """As converters from ONNX leave them."""
    model = network()
    model.register_buffer("nothing", torch.empty(1).expand(0))
    model.register_buffer("single", torch.ones(()).expand(1))
    return model


def test_buffers_with_no_stride_are_kept(usual, tmp_path):
    torch.save(with_odd_buffers().state_dict(), tmp_path / "odd.pt")
    odd = {"checkpoint": tmp_path / "odd.pt", "model_factory": f"{__name__}:with_odd_buffers", "steps": 2}
    su.adapt(**usual | odd, out=tmp_path / "run")
    weights = torch.load(tmp_path / "run/weights/odd.pt")
    assert (weights["nothing"].tolist(), weights["single"].tolist()) == ([], [1])


def test_a_network_that_got_worse_is_an_error(root, usual, tmp_path, capsys):
    for name in NAMES:
        image, truth = scene(200 + int(name))
        save_pair(tmp_path / "old", name, image, np.full_like(truth, 2))
        # On these the old network is perfect.
        image, _ = scene(300 + int(name))
        save_pair(tmp_path / "val", name, image, labels_of(network(), image).astype(np.uint8))
    val = {"val_images": tmp_path / "val/images", "val_masks": tmp_path / "val/masks"}
    references = {"reference_images": tmp_path / "old/images", "reference_masks": tmp_path / "old/masks"}
    assert main(flags(usual | val | references | {"out": tmp_path / "run"})) == 4
    said = capsys.readouterr().err
    assert "training on 12 images" in said and "error: The new network is worse" in said
    assert record_of(tmp_path / "run")["verdict"] == "worse"


def test_fog_gets_new_statistics_and_a_broken_file_stops_nothing(root, usual, tmp_path, gpu):
    for name in NAMES[:3]:
        image, truth = scene(int(name))
        save_pair(tmp_path, name, foggy := (0.2 * image + 180).astype(np.uint8), truth)
    (tmp_path / "images/broken.png").write_bytes(b"\x89PNG")
    given = {"checkpoint": None, "model_factory": None, "model": (mine := network()), "device": "cuda"}
    with pytest.raises(FilesFailedError, match="1 of 4 images"):
        su.adapt(**usual | given | {"images": tmp_path / "images"}, out=tmp_path / "run")
    assert record_of(tmp_path / "run")["renewed_batch_norm"]
    assert (labels_of(mine, foggy) == truth).mean() < 0.7
    mine.load_state_dict(torch.load(tmp_path / "run/weights/state_dict.pt"))
    assert (labels_of(mine, foggy) == truth).mean() > 0.9


def test_frozen_statistics_are_not_renewed(usual, tmp_path):
    for name in NAMES[:3]:
        image, truth = scene(int(name))
        save_pair(tmp_path, name, (0.2 * image + 180).astype(np.uint8), truth)
    given = {"images": tmp_path / "images", "steps": 2, "freeze_batch_norm": True}
    trained = su.adapt(**usual | given, out=tmp_path / "run").model
    assert not record_of(tmp_path / "run")["renewed_batch_norm"]
    for name, statistic in network().named_buffers():
        torch.testing.assert_close(trained.get_buffer(name), statistic)


def test_a_class_map_leaves_the_network_its_outputs(usual, tmp_path):
    mapped = {"classes": ["red", "cold"], "class_map": {0: "red", 1: "cold", 2: "cold"}}
    trained = su.adapt(**usual | mapped, out=tmp_path).model
    image, truth = scene(100)
    before, after = (((labels_of(each, image) > 0) == (truth > 0)).mean() for each in (network(), trained))
    assert len(trained[1].bias) == 3 and after > before


def test_a_calibration_teaches_and_its_images_cannot_score(root, usual, val, tmp_path, monkeypatch):
    # This network's own doubt is hard to beat, so the second opinion would be left out.
    monkeypatch.setattr(CalibrationFitter, "finish", partialmethod(CalibrationFitter.finish, keep=True))
    same = {name: usual[name] for name in ("checkpoint", "model_factory", "classes", "opinion_model")}
    labelled = {"images": val["val_images"], "masks": val["val_masks"], "normalization": "unit"}
    su.calibrate(**same, **labelled, one_pass=True, second_opinion=True, out=tmp_path / "fit.safetensors")
    given = usual | {
        "normalization": None,
        "calibration": tmp_path / "fit.safetensors",
        "out": tmp_path / "run",
    }
    with pytest.raises(InputError, match="6 of the --val-images taught the calibration"):
        su.adapt(**given, **val)
    save_pair(tmp_path, "copy", *scene(0))
    su.adapt(**given, val_images=tmp_path / "images", val_masks=tmp_path / "masks")
    record = record_of(tmp_path / "run")
    assert (record["teacher"], record["images"]) == ("calibration", 5)
    assert record["miou"]["after"] > record["miou"]["before"] and not record["verified"]


def test_nothing_of_the_users_is_replaced(root, usual, adapted, tmp_path):
    (tmp_path / "teacher").mkdir()
    answers = root / "answers.csv"
    refused = {
        "was not written by adapt": {"out": tmp_path},
        "which it reads": {"checkpoint": adapted, "out": adapted},
        "lies inside --images": {"out": root / "images/run"},
        "what teaches cannot also score": {"answers": answers, "val_answers": answers, "out": adapted},
    }
    for message, changes in refused.items():
        with pytest.raises(InputError, match=message):
            su.adapt(**usual | changes, overwrite=True)
    assert record_of(adapted)["finished"] and (tmp_path / "teacher").exists()
