"""`export`, against the package's own maps. One export takes many seconds, so the tests share them."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.exporting.conversion import check_export, noise
from tests.commands.graphs import save
from tests.commands.runs import network
from tests.manual import examples, read_page, run_commands
from tests.training.toy import write_pairs

CLASSES = {3: "sky", 5: "road", 9: "car"}
PAGE = examples(read_page("docs/export.md"))


def outputs(path, images):
    session = onnxruntime.InferenceSession(path)
    found = session.run(None, {"image": images.numpy()})
    return dict(zip((output.name for output in session.get_outputs()), found, strict=True))


def assert_same_maps(one, other):
    assert one.run["maps"] == other.run["maps"]
    for row in one.images:
        np.testing.assert_array_equal(one.labels(row["name"]), other.labels(row["name"]))
        for name in one.run["maps"]:
            np.testing.assert_allclose(one.map(row["name"], name), other.map(row["name"], name), atol=1e-3)


def fitted(model, **options):
    batches = [(images := noise(4, 3, 16, 16), images.argmax(dim=1))]
    return su.EpistemicEvaluator(model, **options).calibrate(batches)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """After the commands of the manual, with label sets."""
    folder = tmp_path_factory.mktemp("export")
    write_pairs(folder, count=6, shape=(37, 50))
    for path in (folder / "masks").iterdir():
        Image.fromarray(np.array([*CLASSES], np.uint8)[np.asarray(Image.open(path))]).save(path)
    stored = {"classes": CLASSES, "normalization": ((0.2, 0.3, 0.4), (0.5, 0.4, 0.3)), "ignore_index": 7}
    su.save_checkpoint(network(), folder / "run/model.safetensors", **stored)
    factory = ["--model-factory", "tests.commands.runs:network"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_commands(PAGE[0][1], {"calibrate": [*factory, "--risk", "0.4"], "export": factory})
    return folder


@pytest.mark.slow
class TestOneFile:
    def ours(self, folder):
        calibration = su.load_calibration(folder / "one_pass.safetensors")
        return su.EpistemicEvaluator(network(), one_pass=True, calibration=calibration)

    @pytest.mark.parametrize("shape", [(1, 1, 1), (2, 32, 64), (5, 101, 7)])
    def test_it_gives_our_maps_at_any_size(self, folder, shape):
        images = noise(shape[0], 3, *shape[1:], seed=7)
        found, ours = outputs(folder / "model.onnx", images), self.ours(folder).predict(images)
        expected = {"probs": ours.calibrated_probs, "labels": ours.labels, **ours.maps}
        assert list(found) == ["probs", "labels", "entropy", "confidence", "error_probability", "set_size"]
        for name, values in found.items():
            np.testing.assert_allclose(values, expected[name].numpy(), atol=1e-3, strict=True, err_msg=name)

    def test_the_manual_s_lines_need_only_the_runtime(self, folder):
        np.save(folder / "picture.npy", np.asarray(Image.open(folder / "images/0.png")))
        code = PAGE[1][1] + "import sys; assert 'torch' not in sys.modules; np.save('errors.npy', errors)"
        done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, check=True)
        assert done.stdout.startswith(b"Mostly")
        expected = su.open_results(folder / "results").map("0", "error_probability")
        np.testing.assert_allclose(np.load(folder / "errors.npy")[0], expected, atol=1e-3)

    def test_it_reads_back_as_its_checkpoint_and_calibration_also_in_tiles(self, folder, tmp_path):
        data = {"images": folder / "images", "tile": 32, "map": "error_probability", "require": "miou>=0"}
        data |= {"masks": folder / "masks"}
        source = {"checkpoint": folder / "run", "model": network(), "one_pass": True}
        ours = su.evaluate(**data, **source, calibration=folder / "one_pass.safetensors", out=tmp_path / "a")
        read = su.evaluate(**data, checkpoint=folder / "model.onnx", out=tmp_path / "b")
        assert_same_maps(ours, read)
        assert read.estimate["miou"] == pytest.approx(ours.estimate["miou"], abs=1e-4)
        assert read.run["classes"] == ours.run["classes"]
        assert read.run["identity"]["masks"] == ours.run["identity"]["masks"]

    def test_it_can_be_calibrated_again_and_flipped(self, folder, tmp_path):
        data = {"checkpoint": folder / "model.onnx", "images": folder / "images", "flips": True}
        with pytest.raises(
            su.SegUncertaintyError, match=r"model\.onnx: the calibration was fitted with flips"
        ):
            su.predict(**data, out=tmp_path / "refused")
        calibration = su.calibrate(**data, masks=folder / "masks", out=tmp_path / "fit.safetensors")
        maps = su.predict(**data, calibration=calibration, out=tmp_path / "out").run["maps"]
        assert "variance" in maps and "set_size" not in maps

    def test_a_changed_graph_loses_its_calibration(self, folder, tmp_path):
        model = onnx.load(folder / "model.onnx")
        tensor = next(each for each in model.graph.initializer if each.name.endswith("0.weight"))
        tensor.raw_data = (onnx.numpy_helper.to_array(tensor) / 2).tobytes()
        onnx.save(model, path := tmp_path / "changed.onnx")
        with pytest.warns(su.SegUncertaintyWarning, match="changed after its export"):
            results = su.predict(checkpoint=path, images=folder / "images/0.png", out=tmp_path / "out")
        assert results.run["maps"] == ["entropy", "confidence"] and set(results.labels("0").flat) <= {
            *CLASSES
        }
        with pytest.raises(su.SegUncertaintyError, match=r"probs is more than 0\.001 from ours"):
            check_export(path, self.ours(folder).predict)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"format_version": 2}, "upgrade"),
            ({"calibration": "?"}, "damaged"),
            ({"calibration": "AAAA"}, "damaged"),
        ],
    )
    def test_newer_or_damaged_metadata_is_refused(self, folder, tmp_path, change, message):
        model = onnx.load(folder / "model.onnx")
        [entry] = (each for each in model.metadata_props if each.key == "seg_uncertainty_export")
        entry.value = json.dumps(json.loads(entry.value) | change)
        onnx.save(model, tmp_path / "other.onnx")
        with pytest.raises(su.SegUncertaintyError, match=message):
            su.predict(checkpoint=tmp_path / "other.onnx", images=folder / "images", out=tmp_path / "out")

    def test_it_holds_no_path_of_the_machine(self, folder):
        assert os.fsencode(os.path.dirname(su.__file__)) not in (folder / "model.onnx").read_bytes()


class Awkward(nn.Module):
    """Functional dropout, unpooling, a least size, and one sigmoid and its noise at half the size."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 2, 2, stride=2)

    def forward(self, images):
        values = F.dropout(self.first(F.pad(images, [0, 40, 0, 0], "reflect")[..., :-40]), 0.5, self.training)
        values = self.last(F.max_unpool2d(*F.max_pool2d(values, 2, return_indices=True), 2))
        return {"out": values[:, :1].sigmoid(), "log_variance": values[:, 1:]}


@pytest.mark.slow
def test_an_awkward_network(tmp_path):
    torch.manual_seed(0)
    model, images = Awkward(), noise(1, 3, 9, 5)
    path = su.export(model=model, classes=2, normalization="unit", out=tmp_path / "model.onnx")
    ours = su.EpistemicEvaluator(model, one_pass=True).predict(images)
    np.testing.assert_allclose(outputs(path, images)["aleatoric"], ours.aleatoric, atol=1e-5)
    assert model.training


class Strided(nn.Module):
    """It gives a distilled head layers at three strides."""

    def __init__(self):
        super().__init__()
        self.fine, self.last, self.dropout = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 3, 1), nn.Dropout(0.3)
        self.down = nn.Sequential(nn.Conv2d(8, 8, 2, 2), nn.Conv2d(8, 8, 2, 2))

    def forward(self, images):
        fine = self.fine(images)
        return self.last(self.dropout(fine + F.interpolate(self.down(fine), fine.shape[2:])))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the distilled variance is")
def test_a_distilled_network_brings_its_maps(tmp_path):
    write_pairs(tmp_path, count=4, shape=(37, 51))
    torch.manual_seed(0)
    data, brief = {"images": tmp_path / "images"}, {"crops": 4, "steps": 5, "samples": 2, "classes": 3}
    student = su.distill(model=Strided(), normalization="unit", **data, **brief, out=tmp_path / "student")
    path = su.export(checkpoint=student, out=tmp_path / "model.onnx")
    read = su.predict(checkpoint=path, **data, out=tmp_path / "a")
    assert_same_maps(read, su.predict(checkpoint=student, **data, out=tmp_path / "b"))
    assert "distilled" in read.run["sampling"]
    images = noise(2, 3, 33, 18)
    ours = su.EpistemicEvaluator(student.model).predict(images)
    for name in ("variance", "mutual_information"):
        np.testing.assert_allclose(outputs(path, images)[name], ours.maps[name], rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_a_resized_network_resizes_in_the_graph_and_once_when_read_back(tmp_path):
    write_pairs(tmp_path, shape=(37, 50))
    options = {
        "model": network(),
        "classes": 3,
        "normalization": "per-image",
        "bgr": True,
        "resize": (24, 32),
    }
    path = su.export(**options, out=tmp_path / "model.onnx")
    ours = su.predict(**options, one_pass=True, images=tmp_path / "images", out=tmp_path / "a")
    assert_same_maps(ours, su.predict(checkpoint=path, images=tmp_path / "images", out=tmp_path / "b"))


class BySize(nn.Conv2d):
    def forward(self, images):
        return super().forward(images) * (1 if images.shape[-1] > 64 else 2)


@pytest.mark.slow
def test_a_file_that_differs_is_not_kept(tmp_path):
    with pytest.raises(su.SegUncertaintyError, match=r"45 by 37 .* from ours"):
        su.export(model=BySize(3, 2, 1), classes=2, normalization="unit", out=tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (lambda: fitted(network(), samples=2), "needs samples"),
        (lambda: fitted(network(), one_pass=True, flips=True), "needs samples"),
        (lambda: fitted([network(), network(seed=1)], one_pass=True), "needs samples"),
        (lambda: fitted(network(seed=1), one_pass=True), "other weights"),
        (lambda: replace(fitted(network(), one_pass=True), second_opinion=object()), "second opinion"),
    ],
)
def test_a_calibration_that_cannot_go_in_is_refused(tmp_path, calibration, message):
    with pytest.raises(su.SegUncertaintyError, match=message):
        su.export(model=network(), classes=3, calibration=calibration(), out=tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_other_files_are_left_alone(tmp_path, capsys):
    before = save(foreign := tmp_path / "foreign.onnx", (1, 3, 8, 8)).read_bytes()
    for checkpoint, out, status, message in [
        ("run", foreign, 1, "not an earlier export"),
        ("run", tmp_path / "model.safetensors", 2, "ends in .onnx"),
        (foreign, tmp_path / "model.onnx", 1, "ONNX model already"),
    ]:
        assert main(["export", "--checkpoint", str(checkpoint), "--out", str(out)]) == status
        assert message in capsys.readouterr().err
    assert foreign.read_bytes() == before


def test_an_onnx_file_without_a_calibration_is_refused_what_needs_one(tmp_path):
    write_pairs(tmp_path)
    data = {"checkpoint": save(tmp_path / "model.onnx", (1, 3, 8, 8)), "images": tmp_path / "images"}
    for asked in ({"require": "miou>=0.5"}, {"rank_by": "predicted_dice"}):
        with pytest.raises(su.SegUncertaintyError, match="needs --calibration"):
            su.predict(**data, **asked, out=tmp_path / "out")
