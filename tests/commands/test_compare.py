"""`compare` and `--require`, on the saved probabilities of a good model and a poor one."""

import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

import seg_uncertainty as su
from seg_uncertainty.cli import main
from tests.commands.runs import ROOT, Scene
from tests.promises.examples import STORED

MARKUP = '<img src=x onerror="alert(1)">'
CLASSES = ["Background", f"lesion {MARKUP}"]
NAMES = [*map(str, range(11)), f"=11 {MARKUP}"]


def write_set(root, names, seed):
    """The masks have a void edge. The two models' probabilities are in `good` and `poor`."""
    generator = np.random.default_rng(seed)
    for folder in ("images", "masks", "good", "poor"):
        (root / folder).mkdir(parents=True)
    for name in names:
        inside = generator.uniform(6, 10) - np.hypot(*np.mgrid[-12:12, -16:16])
        mask = np.where(np.arange(32) < 2, 255, inside > 0).astype(np.uint8)
        Image.fromarray(mask).save(root / f"masks/{name}.png")
        Image.fromarray(generator.integers(0, 256, mask.shape, np.uint8)).save(root / f"images/{name}.png")
        for model, noise in (("good", 1), ("poor", 3)):
            chance = 1 / (1 + np.exp(-(inside + generator.normal(0, noise, mask.shape)) / noise))
            np.save(root / f"{model}/{name}.npy", np.stack([1 - chance, chance]).astype(np.float32))


def data(root, model, folder="new"):
    found = {key: root / folder / key for key in ("images", "masks")}
    return found | {"probabilities": root / folder / model, "classes": CLASSES, "ignore": 255}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("compare")
    write_set(root / "fit", range(12), 0)
    write_set(root / "new", NAMES, 1)
    for model in ("good", "poor"):
        su.calibrate(**data(root, model, "fit"), out=root / f"{model}.fit")
        su.evaluate(**data(root, model), calibration=root / f"{model}.fit", out=root / model)
    return root


@pytest.fixture
def here(made, tmp_path, monkeypatch):
    """The folders `good` and `poor`, as a copy that has lost its hidden files."""
    for model in ("good", "poor"):
        shutil.copytree(made / model, tmp_path / model, ignore=shutil.ignore_patterns(".state"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def without_masks(*folders):
    for folder in folders:
        Path(folder, "metrics.json").unlink()


def true_iou(made, model, names):
    truth = np.array([Image.open(made / f"new/masks/{name}.png") for name in names])
    labels = np.array([np.load(made / f"new/{model}/{name}.npy").argmax(axis=0) for name in names])
    return jaccard_score(truth[truth != 255], labels[truth != 255], average=None)


def test_with_masks_the_figures_are_scikit_learns_and_the_reverse_is_the_mirror(made, here, capsys):
    assert main(["compare", "poor", "--out", "out", "good"]) == 0
    assert capsys.readouterr().out.startswith("B is better: the mIoU, measured against masks on 12 paired")
    found, reverse = (
        json.loads(Path("out/comparison.json").read_text()),
        su.compare("good", "poor", out="out"),
    )
    poor, good = (true_iou(made, model, NAMES) for model in ("poor", "good"))
    assert found["miou"]["difference"] == pytest.approx(good.mean() - poor.mean())
    assert [row["id"] for row in found["classes"]] == [1, 0]
    assert [row["difference"] for row in found["classes"]] == pytest.approx((good - poor)[::-1])
    assert (reverse["verdict"], reverse["miou"]["high"]) == ("a", -found["miou"]["low"])
    changes = [row["difference"] for row in found["images"]]
    assert changes == sorted(changes, reverse=True) and found["image_figure"] == "dice"


def test_without_masks_the_figures_are_those_of_each_estimate(here):
    without_masks("poor")
    found = su.compare("poor", su.open_results("good"), out="out")
    assert (found["basis"], found["verdict"], found["trusted"]) == ("estimated", "b", True)
    for name in ("miou", "mean_dice", "pixel_accuracy"):
        a, b = (su.open_results(folder).estimate[name] for folder in ("poor", "good"))
        assert (found[name]["a"], found[name]["b"]) == pytest.approx((a["value"], b["value"]))
        assert found[name]["high"] - found[name]["low"] > max(each["high"] - each["low"] for each in (a, b))
    assert su.compare("poor", "poor", out="out")["miou"]["high"] == 0  # one calibration cancels


def test_an_untrusted_estimate_gives_no_verdict(here, capsys):
    without_masks("poor", "good")
    edit("good/estimate.json", trusted=False, reason="fog")
    found = su.compare("poor", "good", out="out")
    assert (found["verdict"], found["trusted"], found["miou"]["low"]) == ("unclear", False, None)
    assert "cannot be trusted, because in B fog" in capsys.readouterr().out


def test_a_part_is_paired_and_the_rest_is_named(made, here, capsys):
    su.evaluate(**data(made, "good"), image_pattern="1*.png", out="part")
    capsys.readouterr()
    found = su.compare("poor", "part", out="out")
    assert found["miou"]["a"] == pytest.approx(true_iou(made, "poor", ["1", "10"]).mean())
    assert found["a"]["left_out"] == [name for name in NAMES if name not in ("1", "10")]
    assert "Left out of A, as not scored in both folders: 10 images (0, 2, 3" in capsys.readouterr().err
    unpaired = su.compare("poor", "part", out="out", paired=False)
    assert (unpaired["paired"], unpaired["a"]["images"], unpaired["images"]) == (False, 12, [])


def test_one_image_gives_figures_but_no_verdict_and_another_of_its_name_is_noticed(made, here, capsys):
    su.evaluate(**data(made, "good", "fit") | {"classes": 2}, image_pattern="8*.png", out="one")
    assert not su.compare("one", "poor", out="out")["paired"]
    found = su.compare("one", "poor", paired=True, out="out")
    assert (found["verdict"], found["miou"]["low"], found["different_masks"]) == ("unclear", None, 1)
    assert {row["name"] for row in found["classes"]} == {*CLASSES}
    assert "add --no-paired" in capsys.readouterr().err


@pytest.mark.slow
def test_a_hazy_copy_is_paired_and_another_picture_of_its_name_is_refused(made, here):
    shutil.copytree(made / "new", "new")
    options = data(Path(), "good") | {"calibration": made / "good.fit", "overwrite": True}
    del options["masks"]
    Image.open(made / "new/images/3.png").point(lambda value: 0.5 * value + 100).save("new/images/3.png")
    assert su.compare("poor", su.predict(**options, out="hazy"), out="out")["paired"]
    shutil.copy(made / "fit/images/3.png", "new/images/3.png")
    with pytest.raises(su.SegUncertaintyError, match=r"image 3, but they look different.*--no-paired"):
        su.compare("poor", su.predict(**options, out="other"), out="out")


@pytest.mark.parametrize("measured", [True, False])
def test_a_channel_for_the_void_label_is_no_class(made, here, measured):
    shutil.copytree(made / "new", "new")
    for path in Path("new/poor").iterdir():
        void = np.zeros((1, 24, 32), np.float32)
        void[:, :3] = 2
        np.save(path, (both := np.concatenate([np.load(path), void])) / both.sum(axis=0))
    options = data(Path(), "poor") | {"classes": {0: "a", 1: "b", 255: "unlabelled"}}
    fitted = None if measured else su.calibrate(**options, out="fit")
    results = su.evaluate(**options, calibration=fitted, out="void")
    without_masks(*["void"] * (not measured))
    found = su.compare("void", "void", out="out")
    assert sorted(row["id"] for row in found["classes"]) == [0, 1]
    assert found["miou"]["a"] == pytest.approx(
        results.metrics["miou"] if measured else su.open_results("void").estimate["miou"]["value"]
    )


def replace_in(path, old, new):
    Path(path).write_text(Path(path).read_text("utf-8").replace(old, new), "utf-8")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: [without_masks("good"), Path("good/estimate.json").unlink()], "good has neither"),
        (lambda: [without_masks("good"), Path("poor/estimate.json").unlink()], "poor has only measured"),
        (lambda: replace_in("good/run.json", "Background", "sky"), "id 0 is 'Background' in"),
        (lambda: edit("good/run.json", status="running"), "has not finished"),
        (lambda: edit("good/metrics.json", miou=0.1), "do not agree"),
        (lambda: [without_masks("good"), edit("good/estimate.json", miou=None)], "damaged"),
        (lambda: replace_in("good/records.jsonl", '"name": "10"', '"name": "1"'), "damaged"),
        (lambda: replace_in("good/records.jsonl", "[24, 32]", "[48, 64]"), "--no-paired"),
        (lambda: Path("good/records.jsonl").unlink(), "damaged or missing"),
        (lambda: shutil.rmtree("good"), "no run.json"),
        (lambda: Path("out").touch(), "is a file"),
    ],
)
def test_what_cannot_be_compared_is_one_line_and_writes_nothing(here, capsys, change, cause):
    change()
    assert main(["compare", "poor", "good", "--out", "out"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and not Path("out").is_dir()


@pytest.mark.parametrize("name", ["report.html", "comparison.json", "comparison.html"])
def test_the_users_files_in_out_are_left_alone(here, name):
    Path(name).write_text("{}")
    assert main(["compare", "poor", "good", "--out", "."]) == (name != "report.html")
    assert Path(name).read_text() == "{}"


@pytest.mark.parametrize("name", ["comparison.json", "comparison.html"])
def test_a_comparison_that_was_edited_is_replaced_only_with_overwrite(here, name):
    for _ in range(2):
        su.compare("poor", "good", out="out")
    replace_in(f"out/{name}", "0.", "1.")
    edited = Path("out", name).read_bytes()
    with pytest.raises(su.SegUncertaintyError, match=f"{name} has changed since it was written"):
        su.compare("poor", "good", out="out")
    assert Path("out", name).read_bytes() == edited
    su.compare("poor", "good", out="out", overwrite=True)
    assert Path("out", name).read_bytes() != edited


def test_the_page_loads_nothing_and_keeps_text_as_text(here):
    su.compare(shutil.move("poor", MARKUP), "good", out="out")
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attrs: tags.append((tag, dict(attrs))),
        text.append,
    )
    parser.feed(Path("out/comparison.html").read_text("utf-8"))
    sources = [attributes.get("src", "") for tag, attributes in tags if tag in ("img", "script")]
    assert len(sources) == 4 * 8 and all(source.startswith("data:image/jpeg") for source in sources)
    assert CLASSES[1] in text and MARKUP in text and str(here) not in "".join(text)


@pytest.mark.slow
def test_two_seeds_of_one_networks_sampling_do_not_differ(tmp_path):
    scene = Scene.make(tmp_path, count=12)
    assert scene.run("calibrate", "fit", "--samples", 20) == 0
    for seed in "01":
        assert (
            scene.run("predict", seed, "--samples", 20, "--seed", seed, "--calibration", tmp_path / "fit")
            == 0
        )
    found = su.compare(tmp_path / "0", tmp_path / "1", out=tmp_path / "out")
    assert found["miou"]["difference"] != 0 and found["trusted"] and found["verdict"] in ("same", "unclear")


@pytest.mark.slow
def test_the_command_does_not_import_torch(here):
    program = "import sys; from seg_uncertainty.cli import main; exit(main() or 'torch' in sys.modules)"
    words = ["compare", here / "poor", here / "good", "--out", here / "out"]
    assert subprocess.run([sys.executable, "-c", program, *words], cwd=ROOT).returncode == 0


def gate(made, command, *more, out="gated", model="good"):
    options = data(made, model) | {"classes": ",".join(CLASSES), "out": out}
    flags = [f"--{key}={value}" for key, value in options.items() if (key, command) != ("masks", "predict")]
    return main([command, *flags, *map(str, more)])


def test_with_masks_a_gate_takes_the_measured_figure_and_samples_nothing_again(made, here, capsys):
    miou = true_iou(made, "good", NAMES).mean()
    assert gate(made, "evaluate", "--require", f"miou>={miou + 1e-6}", "--require", "ece<=50%") == 4
    *_, first, second = capsys.readouterr().out.splitlines()
    assert "NOT MET" in first and second.startswith("Required ece <= 0.5: met")
    assert float(first.split("it is ")[1].split(",")[0]) < miou + 1e-6 and Path("gated/report.html").exists()
    assert gate(made, "evaluate", "--require", f"miou>={miou - 1e-6}") == 0
    assert "12 of 12 images already done" in capsys.readouterr().err
    with pytest.raises(su.SegUncertaintyError, match="do not meet foreground_dice > 1"):
        su.evaluate(**data(made, "good"), require="Foreground Dice > 100%", out="gated")


def test_without_masks_a_gate_takes_the_cautious_end_of_a_trusted_estimate(made, here, capsys):
    low, high = (su.open_results("good").estimate["miou"][end] for end in ("low", "high"))
    fitted = ("--calibration", made / "good.fit", "--require")
    assert gate(made, "predict", *fitted, f"miou>={low}", f"miou<={high}", f"miou>{low}", f"miou<{high}") == 4
    assert ["NOT MET" in line for line in capsys.readouterr().out.splitlines()[-4:]] == [0, 0, 1, 1]
    assert gate(made, "predict", *fitted, "miou>=0", out="strange", model="poor") == 4
    assert "NOT MET; the estimate cannot be trusted" in capsys.readouterr().out


def test_a_gate_never_passes_on_a_part(made, here, capsys):
    shutil.copytree(made / "new", "new")
    Path("new/good/3.npy").write_bytes(b"cut")
    assert gate(Path(), "evaluate", "--require", "miou>=0") == 3
    assert "NOT MET; the figures lack 1 of 12 images" in capsys.readouterr().out
    Path("new/good/3.npy").unlink()
    for lost in ("good/3.npy", "masks/3.png", "images/3.png"):
        shutil.copy(made / "new/masks/3.png", "new/masks")
        Path("new", lost).unlink(missing_ok=True)
        assert gate(Path(), "evaluate", "--require", "miou>=0") == 4
        assert "NOT MET; the run is not of all the files" in capsys.readouterr().out
    Path("new/masks/3.png").unlink()
    assert gate(Path(), "evaluate", "--require", "miou>=0") == 0


def test_a_figure_that_the_run_cannot_give_is_refused_before_the_work(made, here, capsys):
    assert gate(made, "evaluate", "--require", "miou>=0,5") == 2
    assert gate(made, "predict", "--require", "miou>=0.5") == 2
    assert gate(made, "predict", "--require", "ece<=0.5", "--calibration", made / "good.fit") == 2
    old = STORED / "0.1.0"
    network = ["--checkpoint", old / "dropout.safetensors", "--calibration", old / "calibration.safetensors"]
    network += ["--samples", 4, "--images", old / "data/images", "--out", "gated", "--require"]
    assert main(["predict", *network, "miou>=0"]) == 1
    assert main(["evaluate", *network, "foreground_dice>=0", "--masks", old / "data/masks"]) == 1
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    for line, cause in zip(errors, ["comma", "--calibration", "masks", "0.1", "--background"], strict=True):
        assert cause in line
    assert not Path("gated").exists()
