"""--one-pass, what sampling costs beside it, and the map that the page opens on."""

import re

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score

import seg_uncertainty as su
from seg_uncertainty.metrics.suite import MetricSuite
from tests.commands.runs import Scene, assert_maps_close, fixed, network, reference
from tests.inference.nets import noise
from tests.predictions import synthetic


@pytest.fixture
def scene(tmp_path):
    return Scene.make(tmp_path, count=2)


@pytest.mark.parametrize("build", [network, fixed, lambda: su.make_bayesian(fixed())])
@pytest.mark.parametrize("tile", [None, 64])
def test_one_pass_is_the_networks_own_and_has_no_map_of_samples(build, tile):
    images = noise(3, 3, 32, 64)
    prediction = su.EpistemicEvaluator(build().train(), one_pass=True, tile=tile).predict(images)
    torch.testing.assert_close(prediction.probs, fixed()(images).softmax(dim=1))
    assert list(prediction.maps) == ["entropy", "confidence"] and prediction.class_variance is None


def test_members_and_flips_are_its_samples():
    members, image = [network(), network(rate=0.0, seed=1)], noise(1, 3, 32, 32)
    evaluator = su.EpistemicEvaluator(members, one_pass=True, flips=True)
    with torch.no_grad():
        logits = [x for member in members for x in (member(image), member(image.flip(-1)).flip(-1))]
    maps = {name: values[0] for name, values in evaluator.predict(image).maps.items()}
    assert_maps_close(maps, reference(torch.cat(logits).softmax(dim=1))[1])
    assert len(torch.cat(list(evaluator.sample(image)))) == 4


def test_a_noise_head_needs_no_samples():
    model, image = su.add_noise_head(fixed()), noise(1, 3, 32, 32)
    found = su.EpistemicEvaluator(model, one_pass=True).predict(image)
    torch.testing.assert_close(
        found.aleatoric, su.EpistemicEvaluator([model, model]).predict(image).aleatoric
    )


def test_a_network_with_nothing_random_is_offered_it():
    with pytest.raises(su.SegUncertaintyError, match=r"add_dropout.*--one-pass"):
        su.EpistemicEvaluator(fixed()).predict(noise(1, 3, 8, 8))


def test_the_commands_fall_back_on_the_maps_that_there_are(scene, capsys):
    assert scene.run("evaluate", "plain", "--one-pass") == 0
    run, metrics = scene.json("plain/run.json"), scene.json("plain/metrics.json")
    assert (run["style"]["map"], run["ranked_by"]) == ("entropy", "confidence")
    assert list(scene.maps("im0", "plain")) == list(metrics["error_detection"]) == ["entropy", "confidence"]
    assert su.heatmaps(scene.root / "plain").run["style"]["map"] == "entropy"
    assert (
        scene.run("evaluate", "plain") == scene.run("predict", "out", "--one-pass", "--map", "variance") == 1
    )
    assert re.search(r"one_pass was true(.|\n)*no variance map", capsys.readouterr().err)

    assert scene.run("calibrate", "fit.safetensors", "--one-pass") == 0
    assert "fit.safetensors --one-pass" in capsys.readouterr().out
    flags = "--calibration", scene.root / "fit.safetensors"
    assert scene.run("predict", "out", *flags) == 1
    assert scene.run("predict", "out", *flags, "--one-pass") == 0
    assert scene.json("out/run.json")["style"]["map"] == "error_probability"
    assert np.isfinite(scene.maps("im0")["error_probability"]).all()


def test_evaluate_gives_the_ordinary_passes_miou_beside_the_samples(scene, capsys):
    assert scene.run("evaluate", "sampled") == scene.run("evaluate", "once", "--one-pass") == 0
    sampled, once = (scene.json(f"{out}/metrics.json") for out in ("sampled", "once"))
    assert sampled["single_pass"] == {key: once[key] for key in ("miou", "pixel_accuracy")}
    assert sampled["miou"] != once["miou"] and "single_pass" not in once
    assert f"One ordinary pass has an mIoU of {once['miou']:.3f}" in capsys.readouterr().out


def test_a_loss_of_over_a_point_is_a_warning_and_a_part_is_not_compared():
    prediction, _, single_pass = synthetic()
    target, suite = single_pass.argmax(dim=1), MetricSuite(4)
    suite.update(prediction, target, single_pass)
    loss = 1 - jaccard_score(target.flatten(), prediction.labels.flatten(), average="macro")
    with pytest.warns(su.SegUncertaintyWarning, match=f"sampling costs {100 * loss:.1f} points"):
        assert suite.compute()["single_pass"]["miou"] == 1
    earlier = {key: values for key, values in suite.state().items() if "single_pass_overlap" not in key}
    earlier["header"] = np.r_[1, earlier["header"][1:]]
    suite.add_state(earlier)
    assert "single_pass" not in suite.compute()


def test_the_page_opens_on_the_map_of_the_overlays(scene):
    assert scene.run("evaluate") == 0
    out = scene.root / "out"
    for options, map in (({}, "variance"), ({"map": "entropy"}, "entropy")):
        su.heatmaps(out, **options)
        assert f'<option value="{map}" selected>' in (out / "report.html").read_text("utf-8")
