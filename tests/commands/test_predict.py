import hashlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import seg_uncertainty as su
from tests.commands.runs import Scene, assert_maps_close, fixed, network, reference


@pytest.fixture
def scene(tmp_path):
    return Scene.make(tmp_path, count=2)


def expected(model, images, **options):
    return reference(torch.cat(list(su.EpistemicEvaluator(model, samples=4, **options).sample(images)))[:, 0])


def test_evaluate_writes_the_maps_and_metrics_of_the_definitions(scene, capsys):
    assert scene.run("evaluate", "out", "--seed", 7) == 0
    truth, predicted = [], []
    for name in ("im0", "im1"):
        labels, maps = expected(network(), scene.tensor(name), seed=7)
        assert_maps_close(scene.maps(name), maps)
        np.testing.assert_array_equal(Image.open(scene.root / "out" / "labels" / f"{name}.png"), labels)
        mask = scene.mask(name)
        truth += list(mask[mask != 255])
        predicted += list(labels[mask != 255])
    metrics, record = scene.json("out/metrics.json"), scene.json("out/run.json")
    assert (metrics["images"], metrics["pixels"]) == (2, len(truth))
    assert metrics["miou"] == pytest.approx(jaccard_score(truth, predicted, average="macro"))
    assert record["checkpoint_sha256"] == [
        hashlib.sha256((scene.root / "weights.pt").read_bytes()).hexdigest()
    ]
    assert record["settings"]["seed"] == 7 and record["versions"]["torch"] == torch.__version__
    assert "2" in record["sampling"]["members"][0]["random_layers"]
    printed = capsys.readouterr().out
    assert f"mIoU {metrics['miou']:.3f}" in printed and "single_pass" in printed and "report.html" in printed


def test_repeated_checkpoints_and_flips_are_an_ensemble(tmp_path):
    scene = Scene.make(tmp_path, count=1, factory="fixed")
    members = [fixed(), network(rate=0.0, seed=1)]
    torch.save(members[1].state_dict(), tmp_path / "second.pt")
    more = "--checkpoint", tmp_path / "second.pt", "--flips", "--size-multiple", 1
    assert scene.run("predict", "out", *more) == 0
    image = scene.tensor("im0")
    with torch.no_grad():
        logits = [x for member in members for x in (member(image), member(image.flip(-1)).flip(-1))]
    assert_maps_close(scene.maps("im0"), reference(torch.cat(logits).softmax(dim=1))[1])
    assert not (tmp_path / "out" / "metrics.json").exists()


def test_one_file_in_tiles(tmp_path):
    scene = Scene.make(tmp_path, count=1, factory="pointwise")
    assert scene.run("predict", "out", "--images", tmp_path / "images" / "im0.png", "--tile", 16) == 0
    assert_maps_close(scene.maps("im0"), expected(network(kernel=1), scene.tensor("im0"))[1])


def test_bad_files_are_named_and_the_others_are_done(scene, capsys):
    for name in ("a_cut", "wrong_size", "not_a_mask"):
        scene.add(name, 5)
    cut = scene.root / "images" / "a_cut.png"
    cut.write_bytes(cut.read_bytes()[:900])
    Image.new("L", (9, 9)).save(scene.root / "masks" / "wrong_size.png")
    (scene.root / "masks" / "not_a_mask.png").write_bytes(b"not a picture")
    assert scene.run("evaluate") == 3
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    for name, line in zip(("a_cut", "not_a_mask", "wrong_size", "3 of 5 images failed"), errors, strict=True):
        assert name in line
    assert len(scene.json("out/run.json")["failed"]) == 3
    assert scene.json("out/metrics.json")["images"] == 2
    assert sorted(row["name"] for row in scene.rows("out/images.csv")) == ["im0", "im1"]


def test_a_file_that_has_gone_bad_loses_its_old_results(tmp_path):
    scene = Scene.make(tmp_path, count=1)
    assert scene.run("evaluate") == 0
    (tmp_path / "images" / "im0.png").write_bytes(b"")
    assert scene.run("evaluate") == 3
    assert not [*(tmp_path / "out").rglob("im0*"), *(tmp_path / "out").glob("metrics.json")]


def test_nan_logits_name_the_image(scene, capsys):
    state = network().state_dict()
    state["3.bias"][0] = torch.nan
    torch.save(state, scene.root / "weights.pt")
    assert scene.run("predict") != 0
    assert "NaN" in (printed := capsys.readouterr().err) and "im0.png" in printed


def test_a_network_without_dropout_leaves_no_folder_in_the_way(tmp_path, capsys):
    scene = Scene.make(tmp_path, count=1, factory="fixed")
    assert scene.run("predict") == 1
    assert "add_dropout" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert scene.run("predict", "out", "--add-dropout", 0.2, "--dropout-at", "1") == 0
    assert scene.maps("im0")["variance"].max() > 0


def test_floats_on_the_scale_of_bytes_need_their_range(scene, capsys):
    assert scene.run("predict", "bytes") == 0
    path = scene.root / "images" / "im0.png"
    tifffile.imwrite(path, np.array(Image.open(path), np.float32), photometric="rgb")
    assert "warning" not in capsys.readouterr().err
    assert scene.run("predict", "unscaled") == 1
    assert "--max-value" in capsys.readouterr().err
    assert scene.run("predict", "scaled", "--max-value", 255) == 0
    assert "warning" not in capsys.readouterr().err
    assert_maps_close(scene.maps("im0", "scaled"), scene.maps("im0", "bytes"))


def test_results_inside_the_image_folder_are_not_taken_for_images(scene):
    for out in ("images/out", "images/out", "images/other", "images", "images"):
        assert scene.run("predict", out) == 0
        assert scene.finished(out) == ["im0", "im1"]


@pytest.mark.cuda
def test_cuda_gives_the_maps_of_the_python_interface(scene):
    assert scene.run("evaluate", "out", "--device", "cuda") == 0
    prediction = su.EpistemicEvaluator(network(), samples=4, device="cuda").predict(scene.tensor("im1"))
    np.testing.assert_allclose(scene.maps("im1")["variance"], prediction.variance[0].cpu(), atol=1e-4)


def test_a_noise_head_gives_a_map_that_overlays_can_show(scene):
    model = su.add_noise_head(network())
    su.save_checkpoint(model, scene.root / "weights.pt", classes=3, normalization="unit")
    assert scene.run("predict", "out", "--map", "aleatoric") == 0
    assert "aleatoric" in scene.maps("im0") and (scene.root / "out" / "overlays" / "im0.png").is_file()


def test_an_output_for_the_void_label_is_left_out_of_the_means(tmp_path):
    scene = Scene.make(tmp_path, count=1)
    assert scene.run("evaluate", "out", "--ignore", 2) == 0
    truth, predicted = scene.mask("im0"), np.asarray(Image.open(tmp_path / "out/labels/im0.png"))
    truth, predicted = (labels[truth < 2] for labels in (truth, predicted))
    assert (predicted == 2).any()
    expected = jaccard_score(truth, predicted, labels=[0, 1], average="macro")
    assert scene.json("out/metrics.json")["miou"] == pytest.approx(expected)
