import json
import os
import subprocess
import sys

import pytest
import torch
from sklearn.metrics import average_precision_score, jaccard_score
from torch.utils.data import DistributedSampler

import seg_uncertainty as su
from tests.metrics import lightning_loop
from tests.predictions import part, synthetic, with_calibrated_fields


def scenes(count):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(count, 3, 12, 12, generator=generator)
    target = (logits + torch.randn(logits.shape, generator=generator)).argmax(dim=1)
    target[:, 0] = 255
    return logits.softmax(dim=1), target


def test_it_pools_its_batches_as_scikit_learn_does():
    (probs, target), metrics = scenes(5), su.UncertaintyMetrics(classes=["sky", "road", "car"])
    metrics.update(probs[:2], target[:2, None])
    assert metrics(probs[2:], target[2:])["images"] == 3
    figures = metrics.compute()

    rows, truth = probs.movedim(1, -1)[target != 255], target[target != 255]
    labels, entropy = rows.argmax(dim=1), torch.special.entr(rows).sum(dim=1)
    assert figures["images"] == 5 and all(value.shape == () for value in figures.values())
    assert figures["miou"].item() == pytest.approx(jaccard_score(truth, labels, average="macro"))
    assert figures["iou_car"].item() == pytest.approx(jaccard_score(truth == 2, labels == 2))
    expected = average_precision_score(labels != truth, entropy)
    assert figures["entropy_ap"].item() == pytest.approx(expected, abs=2e-3)
    metrics.reset()
    assert metrics(probs[:1], target[:1])["images"] == metrics.compute()["images"] == 1


def test_masks_hold_the_ids_that_the_classes_have():
    probs, target = scenes(2)
    counted = su.UncertaintyMetrics(classes=["sky", "road", "car"])
    with_ids = su.UncertaintyMetrics(classes={1: "sky", 2: "road", 7: "car"}, ignore_index=0)
    ids = torch.tensor([1, 2, 7, 0])[target.clamp(max=3)]
    torch.testing.assert_close(with_ids(probs, ids.numpy()), counted(probs, target), equal_nan=True)
    with pytest.raises(su.SegUncertaintyError, match="hold 255, which is no class's id"):
        with_ids(probs, target)


def test_only_the_maps_that_every_batch_had_are_judged():
    prediction, target, _ = synthetic(images=2)
    metrics = su.UncertaintyMetrics(classes=4, ignore_index=-1)
    metrics.update(with_calibrated_fields(prediction), target)
    assert {"variance_ap", "error_probability_ap", "calibrated_ece"} <= metrics.compute().keys()
    metrics.update(part(prediction, slice(1)).probs, target[:1])
    assert [name for name in metrics.compute() if name.endswith("_ap")] == ["entropy_ap", "confidence_ap"]


@pytest.mark.parametrize("same_masks", [False, True])
@pytest.mark.parametrize("count", [2, 6, 7, 8])
def test_the_images_that_a_sampler_repeats_count_once(count, same_masks, monkeypatch):
    probs, target = scenes(count)
    if same_masks:
        target.zero_()
    whole, *ranks = (su.UncertaintyMetrics(classes=3) for _ in range(5))
    whole.update(probs, target)
    with monkeypatch.context() as patch:
        patch.setattr(torch.distributed, "is_initialized", lambda: True)
        for rank, metrics in enumerate(ranks):
            share = list(DistributedSampler(range(count), len(ranks), rank))
            metrics.update(probs[share], target[share])

    states = iter(zip(*(metrics.metric_state.values() for metrics in ranks), strict=True))
    ranks[0].dist_sync_fn = lambda *_, **__: list(next(states))
    ranks[0].distributed_available_fn = lambda: True
    torch.testing.assert_close(ranks[0].compute(), whole.compute(), equal_nan=True)


@pytest.mark.parametrize(
    ("classes", "change", "message"),
    [
        (3, lambda probs, target: (probs.log(), target), "apply a softmax"),
        (3, lambda probs, target: (probs, target - 1), "means void as ignore_index"),
        (4, lambda probs, target: (probs, target), "count 4 classes"),
        (2, lambda probs, target: (probs[:, :2].softmax(1), 255 * (target == 1)), "divide the masks by 255"),
    ],
)
def test_input_that_would_give_wrong_figures_is_refused(classes, change, message):
    with pytest.raises(su.SegUncertaintyError, match=message):
        su.UncertaintyMetrics(classes)(*change(*scenes(1)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:sampling costs")
def test_a_lightning_loop_on_two_processes_gives_the_figures_of_evaluate(tmp_path):
    command = [sys.executable, lightning_loop.__file__, "6", "5", "1"]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    logged = json.loads(done.stdout.splitlines()[-1])
    evaluator = su.EpistemicEvaluator(lightning_loop.network(), samples=4, plan=False)
    for count in (6, 5, 1):
        expected, found = evaluator.evaluate(lightning_loop.loader(count)), logged[str(count)]
        for name in ("images", "miou", "pixel_accuracy", "nll", "ece"):
            assert found[name] == pytest.approx(expected[name], abs=1e-6), (count, name)
        for name in ("entropy", "variance"):
            assert found[f"{name}_ap"] == pytest.approx(expected["error_detection"][name]["ap"], abs=1e-4)
