"""`distill`, and its checkpoint in the other commands."""

import gc
import json
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image, ImageOps

import seg_uncertainty as su
from seg_uncertainty.checkpoints.file import CheckpointFile
from seg_uncertainty.cli import main
from seg_uncertainty.models.distilled import head_of
from seg_uncertainty.training.distillation.fit import HeadFit
from seg_uncertainty.training.distillation.teacher import Teacher
from tests.commands.runs import Scene, network

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:the distilled variance is")]
FACTORY = "tests.commands.runs:network"
BRIEF = {"crops": 3, "steps": 3, "classes": 3, "normalization": "unit"}


def distance(found, expected):
    return float((found - expected).abs().sum() / expected.sum())


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    """Its network drops whole channels, so a head that saw the same few draws in every crop would be off."""
    scene = Scene.make(tmp_path_factory.mktemp("distill"), count=12)
    scene.out = scene.root / "student.safetensors"
    options = BRIEF | {"crops": 60, "steps": 150}
    scene.student = su.distill(model=network(), images=scene.root / "images", out=scene.out, **options)
    scene.flags = {"checkpoint": scene.out, "model_factory": FACTORY, "images": scene.root / "images"}
    return scene


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Scene.make(tmp_path)


def test_the_head_gives_the_maps_of_many_samples_and_says_how_well(distilled):
    image = torch.rand(1, 3, 37, 51, generator=torch.Generator().manual_seed(0))
    found = su.EpistemicEvaluator(distilled.student.model).predict(image)
    many = su.EpistemicEvaluator(network(), samples=1000).predict(image)
    once = su.EpistemicEvaluator(network(), one_pass=True).predict(image)
    torch.testing.assert_close(found.probs, once.probs)
    for name in ("variance", "mutual_information"):
        flat = many.maps[name].mean().expand(1, 37, 51)
        assert distance(found.maps[name], many.maps[name]) < distance(flat, many.maps[name])
        assert float(found.maps[name].mean() / many.maps[name].mean()) == pytest.approx(1, abs=0.15)
    assert (found.mutual_information <= found.entropy).all() and found.class_variance is None
    stated = head_of(distilled.student.model).record.error
    assert stated == pytest.approx(distance(found.variance, many.variance), abs=0.1)
    assert not list(distilled.root.glob(".*"))


def test_every_command_takes_it_and_says_so(distilled, tmp_path, capsys):
    masks = distilled.root / "masks"
    su.calibrate(**distilled.flags, masks=masks, out=tmp_path / "calibration")
    said = capsys.readouterr()
    assert "are distilled" in said.err and "--samples" not in said.out
    more = {"calibration": tmp_path / "calibration", "out": tmp_path / "out"}
    results = su.evaluate(**distilled.flags, masks=masks, **more)
    assert "are distilled" in capsys.readouterr().out
    assert "are distilled" in (su.heatmaps(results).path / "report.html").read_text()
    expected = su.EpistemicEvaluator(distilled.student.model).predict(distilled.tensor("im3"))
    np.testing.assert_allclose(results.map("im3", "variance"), expected.variance[0], rtol=1e-3, atol=1e-6)

    with pytest.raises(su.SegUncertaintyError, match="fitted with other weights"):
        teacher = distilled.flags | {"checkpoint": distilled.root / "weights.pt", "normalization": "unit"}
        su.predict(**teacher, one_pass=True, **more | {"out": tmp_path / "other"})


def test_tiles_batches_sizes_and_void_keep_its_maps(distilled):
    images = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(1))
    images[1, :, 0, 0] = torch.nan
    model = distilled.student.model
    whole = su.EpistemicEvaluator(model).predict(images)
    assert whole.variance.isnan().sum() == 1
    torch.testing.assert_close(su.EpistemicEvaluator(model).predict(images[:1]).variance, whole.variance[:1])
    tiled = su.EpistemicEvaluator(model, tile=64, overlap=32).predict(images)
    assert distance(tiled.variance[0], whole.variance[0]) < 0.01
    assert su.EpistemicEvaluator(model, resize=32).predict(images).mutual_information.shape == (2, 64, 96)
    assert su.EpistemicEvaluator(model).predict(images[:1, :, :1, :1]).variance.isfinite().all()


def test_it_runs_on_a_gpu(distilled, gpu):
    image = distilled.tensor("im0")
    found = su.EpistemicEvaluator(distilled.student.model, device="cuda").predict(image)
    assert found.variance.is_cuda
    expected = su.EpistemicEvaluator(distilled.student.model).predict(image)
    torch.testing.assert_close(found.variance.cpu(), expected.variance)


def test_the_head_is_never_used_for_another_network(distilled, tmp_path):
    loaded, image = su.load_checkpoint(distilled.out, network(seed=1)), distilled.tensor("im0")
    su.save_checkpoint(loaded.model, tmp_path / "again", classes=3, normalization="unit")
    assert CheckpointFile.read(tmp_path / "again").metadata.distilled == head_of(loaded.model).record
    evaluator = su.EpistemicEvaluator(loaded.model)
    evaluator.predict(image)
    with pytest.raises(su.SegUncertaintyError, match="draws no samples"):
        evaluator.sample(image)
    with pytest.raises(su.SegUncertaintyError, match="--flips"):
        su.EpistemicEvaluator(loaded.model, flips=True)
    with pytest.warns(su.SegUncertaintyWarning, match="heads are not used"):
        su.EpistemicEvaluator([loaded.model, network()])
    loaded.model[0].weight.data += 1
    with pytest.raises(su.SegUncertaintyError, match="changed since it was distilled"):
        evaluator.predict(image)

    data = {"images": distilled.root / "images", "masks": distilled.root / "masks", "workers": 0}
    assert not head_of(su.train(model=loaded.model, classes=3, **data, steps=1, out=tmp_path / "run").model)
    assert (
        head_of(su.load_checkpoint(distilled.root / "weights.pt", loaded.model, normalization="unit").model)
        is None
    )
    sampled = su.predict(**distilled.flags, add_dropout=0.1, dropout_at="1", samples=2, out=tmp_path / "out")
    assert "distilled" not in sampled.run["sampling"]


@pytest.mark.parametrize(
    "change",
    [
        lambda head: head["taps"][0].update(layer="gone"),
        lambda head: head["taps"][0].update(channels=10**12),
        lambda head: head["taps"][0].update(stride=[0, 1]),
        lambda head: head.update(classes=-1),
        lambda head: head.update(taps=[]),
        lambda head: head.pop("weights"),
    ],
)
def test_a_damaged_head_is_named(distilled, tmp_path, change):
    file = CheckpointFile.read(distilled.out)
    stored = json.loads(file.metadata.to_entries()["seg_uncertainty"])
    change(stored["distilled"])
    safetensors.torch.save_file(file.tensors, tmp_path / "broken", {"seg_uncertainty": json.dumps(stored)})
    with pytest.raises(su.SegUncertaintyError, match="broken"):
        su.load_checkpoint(tmp_path / "broken", network())


@pytest.mark.parametrize(("owner", "method", "calls"), [(Teacher, "example", 2), (HeadFit, "step", 2)])
def test_it_resumes_to_the_same_file(scene, monkeypatch, owner, method, calls):
    monkeypatch.setattr("seg_uncertainty.training.distillation.distill._SAVE_SECONDS", -1)
    options = BRIEF | {"model": network(), "images": "images"}
    state = torch.get_rng_state()
    su.distill(**options, out="unbroken")
    assert torch.equal(state, torch.get_rng_state())
    original, done = getattr(owner, method), []

    def failing(*arguments):
        done.append(method)
        if len(done) == calls + 1:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, method, failing)
    with pytest.raises(KeyboardInterrupt, match="run the command again"):
        su.distill(**options, out="resumed")
    su.distill(**options, out="resumed")
    assert len(done) == 4
    assert CheckpointFile.read("resumed").sha256 == CheckpointFile.read("unbroken").sha256


CODE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 1), nn.Dropout(0.2), nn.Conv2d(4, 3, 1))

    def forward(self, x):
        return super().forward(x) + 0
"""


def stopped_in_the_fit(monkeypatch, **options):
    def step(fit, original=HeadFit.step):
        if fit.done == 2:
            raise KeyboardInterrupt
        original(fit)

    monkeypatch.setattr("seg_uncertainty.training.distillation.distill._SAVE_SECONDS", -1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(HeadFit, "step", step)
        su.distill(**options)


@pytest.mark.parametrize("change", ["code", "pixels", "damage"])
def test_nothing_outdated_is_resumed_from(scene, monkeypatch, change):
    Path("net.py").write_text(CODE)
    torch.save(runpy.run_path("net.py")["Net"]().state_dict(), "net.pt")
    options = BRIEF | {"checkpoint": "net.pt", "model_factory": "net.py:Net", "images": "images"}
    stopped_in_the_fit(monkeypatch, **options, out="resumed")
    if change == "code":
        Path("net.py").write_text(CODE.replace("+ 0", "* 5"))
    elif change == "pixels":
        with Image.open("images/im0.png") as image:
            ImageOps.invert(image).save("images/im0.png")
    else:
        for path in Path(".resumed.work").rglob("*.pt"):
            path.write_bytes(b"")
    su.distill(**options, out="resumed")
    su.distill(**options, out="fresh")
    assert Path("resumed").read_bytes() == Path("fresh").read_bytes()


def test_moved_images_are_not_sampled_again(scene, monkeypatch):
    stopped_in_the_fit(monkeypatch, **BRIEF, model=network(), images="images", out="out")
    shutil.copytree("images", "moved", copy_function=shutil.copy)
    monkeypatch.setattr(Teacher, "example", lambda *_: pytest.fail("sampled again"))
    su.distill(**BRIEF, model=network(), images="moved", out="out")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mapped files")
def test_a_resumed_run_replaces_and_removes_no_file_that_it_has_mapped(scene, monkeypatch):
    """Windows forbids both."""
    touched = []

    def watching(function, position):
        def watched(*arguments, **options):
            path = str(Path(arguments[position]).resolve())
            touched.append((Path(path).name, path in Path("/proc/self/maps").read_text()))
            return function(*arguments, **options)

        return watched

    options = BRIEF | {"model": network(), "images": "images", "out": "out"}
    stopped_in_the_fit(monkeypatch, **options)
    gc.collect()
    monkeypatch.setattr(Path, "replace", watching(Path.replace, 1))
    monkeypatch.setattr(shutil, "rmtree", watching(shutil.rmtree, 0))
    su.distill(**options)
    assert any(name.startswith("fit") for name, _ in touched)
    assert not [name for name, is_mapped in touched if is_mapped]


def test_an_ensemble_of_fixed_networks_and_a_bad_file(scene, capsys):
    torch.save(network(seed=1).state_dict(), "second.pt")
    (scene.root / "images/im0.png").write_bytes((scene.root / "images/im0.png").read_bytes()[:200])
    words = "distill --checkpoint weights.pt --checkpoint second.pt --model-factory tests.commands.runs:fixed"
    assert (
        main([*words.split(), *["--classes", "3", "--images", "images", "--steps", "2", "--out"], "my file"])
        == 3
    )
    printed = capsys.readouterr()
    assert "im0.png" in printed.err and "against 2 samples" in printed.out
    flags = shlex.split(printed.out.splitlines()[-1])[5:]
    assert main(["predict", *flags, "--images", "images/im1.png", "--out", "mapped"]) == 0
    assert su.open_results("mapped").map("im1", "variance").max() > 0


@pytest.mark.parametrize("dims", [2, 3])
def test_one_volume_is_split_to_test_the_head(scene, dims):
    nibabel = pytest.importorskip("nibabel")
    voxels = np.random.default_rng(0).random((19, 12, 33), np.float32)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), "scan.nii")
    options = BRIEF | {"model": network(channels=1, dims=dims), "size_multiple": 1, "tile": 11}
    student = su.distill(**options, images="scan.nii", out="student")
    results = su.predict(checkpoint=student, images="scan.nii", out="mapped")
    assert results.map("scan", "variance").shape == voxels.shape and results.run["sampling"]["distilled"]


def test_what_cannot_be_distilled_is_refused(scene):
    options = BRIEF | {"images": "images", "out": "student"}
    with pytest.raises(su.SegUncertaintyError, match="nothing random"):
        su.distill(model=network(rate=0), **options)
    with pytest.raises(su.SegUncertaintyError, match="never replaced"):
        su.distill(model=network(), **options | {"out": "weights.pt"})
    with pytest.raises(su.SegUncertaintyError, match=r"no image is left"):
        su.distill(model=network(), **options | {"images": "images/im0.png"})
    assert not list(scene.root.glob("*student*"))


def test_a_head_that_learnt_too_little_says_so(scene):
    with pytest.warns(su.SegUncertaintyWarning, match="the distilled variance is"):
        su.distill(model=network(rate=0.02), **BRIEF | {"steps": 1, "samples": 2}, images="images", out="out")
