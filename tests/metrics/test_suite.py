import io
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score

import seg_uncertainty as su
from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.prediction import derive_prediction
from seg_uncertainty.metrics.suite import MetricSuite
from tests.metrics.oracles import assert_same
from tests.predictions import part, synthetic, with_calibrated_fields, without_data


def counted(prediction, target, single_pass=None):
    suite = MetricSuite(prediction.probs.shape[1])
    suite.update(prediction, target, single_pass)
    return suite


def predicting(labels, classes, confidence=0.9):
    probs = torch.full((len(labels), classes, *labels.shape[1:]), (1 - confidence) / (classes - 1))
    probs.scatter_(1, labels[:, None], confidence)
    return derive_prediction(probs, torch.zeros_like(probs), mutual_information=torch.zeros(labels.shape))


def stored(suite):
    file = io.BytesIO()
    np.savez(file, **suite.state())
    return np.load(io.BytesIO(file.getvalue()), allow_pickle=False)


def test_the_result_has_the_promised_keys():
    prediction, target, single_pass = synthetic()
    plain = counted(prediction, target, single_pass).compute()
    keys = "images pixels miou pixel_accuracy class_accuracy iou dice nll brier ece error_detection"
    assert plain.keys() >= set(keys.split())
    maps = {"variance", "entropy", "mutual_information", "confidence", "single_pass"}
    assert plain["error_detection"].keys() == maps
    assert all(row.keys() >= {"auroc", "ap", "aurc", "ause"} for row in plain["error_detection"].values())
    calibrated = counted(with_calibrated_fields(prediction), target, single_pass).compute()
    assert calibrated.keys() - plain.keys() == {"calibrated", "label_sets"}
    assert calibrated["error_detection"].keys() - maps == {"error_probability", "set_size"}
    assert json.loads(json.dumps(calibrated, allow_nan=False)) == calibrated


def restored(state, classes=4):
    suite = MetricSuite(classes)
    suite.add_state(state)
    return suite


def test_stored_states_of_single_images_merge_into_the_whole():
    prediction, target, single_pass = synthetic(images=5)
    prediction = with_calibrated_fields(prediction)
    target[2] = VOID
    merged = restored(stored(MetricSuite(4)))
    for image in (slice(index, index + 1) for index in (3, 0, 4, 2, 1)):
        merged.add_state(stored(counted(part(prediction, image), target[image], single_pass[image])))
    merged.add_state(MetricSuite(4).state())
    assert merged.images == 5
    assert_same(merged.compute(), counted(prediction, target, single_pass).compute())


def test_merging_leaves_the_other_suite_alone():
    other = counted(*synthetic())
    before, merged = other.compute(), MetricSuite(4)
    merged.add_state(other.state())
    merged.update(*synthetic(seed=1))
    assert other.compute() == before


def test_further_blocks_add_no_images():
    prediction, target, _ = synthetic(images=2)
    prediction, suite = with_calibrated_fields(prediction), MetricSuite(4)
    for rows, images in ((slice(0, 7), 2), (slice(7, None), 0)):
        suite.update(part(prediction, window=(rows, slice(None))), target[:, rows], images=images)
    assert_same(suite.compute(), counted(prediction, target).compute())


def test_an_absent_class_is_marked_and_left_out_of_the_means():
    labels, target = torch.tensor([[[0, 0, 1, 3]]]), torch.tensor([[[0, 1, 1, 1]]])
    classes = ClassTable.of({5: "a", 7: "b", 9: "absent", 20: "only predicted"})
    figures = counted(predicting(labels, 4), target).compute(classes)
    assert figures["iou"] == {"5": 1 / 2, "7": 1 / 3, "9": None, "20": 0}
    assert [row["absent"] for row in figures["classes"]] == [False, False, True, False]
    assert figures["miou"] == pytest.approx((1 / 2 + 1 / 3 + 0) / 3)
    assert figures["class_accuracy"] == pytest.approx((1 + 1 / 3) / 2)


def test_iou_is_pooled_over_pixels_not_averaged_over_images():
    suite = counted(predicting(torch.ones(1, 10, 10, dtype=torch.long), 2), torch.ones(1, 10, 10))
    suite.update(predicting(torch.zeros(1, 1, 1, dtype=torch.long), 2), torch.ones(1, 1, 1))
    assert suite.compute()["iou"]["1"] == 100 / 101


@pytest.mark.parametrize(
    ("shape", "batches"), [((1000, 1000), 1), pytest.param((2000, 2000), 8, marks=pytest.mark.slow)]
)
def test_calibration_error_keeps_its_precision_over_millions_of_pixels(shape, batches):
    labels = torch.zeros(1, *shape, dtype=torch.long)
    target = (torch.arange(labels.numel()) % 1000 < 39).view(labels.shape)
    prediction, suite = predicting(labels, 2, confidence=0.99), MetricSuite(2)
    for _ in range(batches):
        suite.update(prediction, target)
    assert suite.compute()["ece"] == pytest.approx(0.029, abs=1e-7)


def test_a_true_class_of_probability_zero_gives_a_finite_loss():
    labels = torch.zeros(1, 2, 2, dtype=torch.long)
    figures = counted(predicting(labels, 2, confidence=1.0), labels + 1).compute()
    assert (figures["nll"], figures["brier"], figures["ece"]) == pytest.approx((126 * np.log(2), 2, 1))


def test_a_pixel_with_a_label_and_no_prediction_is_wrong():
    prediction, target, single_pass = synthetic()
    prediction, valid = with_calibrated_fields(prediction), torch.ones_like(target, dtype=torch.bool)
    valid[:, :9] = False
    holed = without_data(prediction, valid)
    rest = counted(prediction, target.where(valid, VOID), single_pass).compute()
    assert counted(holed, target.where(valid, VOID), single_pass).compute() == rest

    found = counted(holed, target, single_pass).compute()
    truth, labels = target[target != VOID].numpy(), holed.labels[target != VOID].numpy()
    assert (found["pixels"], found["unpredicted_pixels"]) == (len(truth), (labels == VOID).sum())
    assert found["pixel_accuracy"] == pytest.approx((truth == labels).mean())
    assert found["miou"] == pytest.approx(jaccard_score(truth, labels, labels=range(4), average="macro"))
    assert found["single_pass"]["miou"] < rest["single_pass"]["miou"]
    assert found["label_sets"]["risk"] > rest["label_sets"]["risk"]
    assert [found[key] for key in ("nll", "ece")] == [rest[key] for key in ("nll", "ece")]
    assert found["classes"][1]["mean_variance"] == rest["classes"][1]["mean_variance"]


def test_a_state_of_version_1_merges():
    suite = counted(*synthetic())
    old = {name: values for name, values in suite.state().items() if "unpredicted" not in name}
    old["header"] = np.array([1, 4, 4])
    assert restored(old).compute() == suite.compute()
    oldest = {name: values for name, values in old.items() if not name.startswith("single_pass_overlap")}
    suite.add_state(oldest)
    assert suite.compute()["images"] == 8 and "single_pass" not in suite.compute()


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1e20])
def test_a_map_is_judged_alike_at_any_scale(scale):
    prediction, target, _ = synthetic(shape=(48, 48))
    figures = counted(replace(prediction, aleatoric=prediction.variance * scale), target).compute()
    for key in ("auroc", "ap", "aurc"):
        found, expected = (figures["error_detection"][score][key] for score in ("aleatoric", "variance"))
        assert found == pytest.approx(expected, abs=1e-3)


def test_hundreds_of_classes():
    prediction, target, _ = synthetic(images=1, classes=300)
    right = (prediction.labels == target).sum() / (target != VOID).sum()
    assert counted(prediction, target).compute()["pixel_accuracy"] == pytest.approx(right.item())


def test_bad_masks_are_refused_and_nothing_is_counted():
    prediction, target, _ = synthetic()
    suite = MetricSuite(4)
    for label in (4, 255, -2):
        with pytest.raises(InputError, match=f"{label}, and the network has 4 classes"):
            suite.update(prediction, target.where(target != 0, label))
    with pytest.raises(InputError, match=r"\(4, 23, 24\) and the images \(4, 24, 24\)"):
        suite.update(prediction, target[:, 1:])
    assert suite.compute() == MetricSuite(4).compute()


def test_runs_with_other_settings_do_not_mix():
    prediction, target, single_pass = synthetic()
    suite = counted(prediction, target, single_pass)
    with pytest.raises(InputError, match="only some of the images have single_pass"):
        suite.add_state(counted(prediction, target).state())
    with pytest.raises(InputError, match="4 classes and were given 3"):
        suite.add_state(MetricSuite(3).state())


def test_a_newer_or_damaged_state_is_refused():
    state = counted(*synthetic()).state()
    with pytest.raises(InputError, match=r"format version 3.*upgrade"):
        restored(state | {"header": np.array([3, 4, 4])})
    for key in state:
        with pytest.raises(InputError, match="damaged"):
            restored({name: values for name, values in state.items() if name != key})


def test_confidences_that_all_round_to_1_are_still_told_apart():
    margins = torch.linspace(18, 60, 400).view(1, 20, 20)
    probs = torch.stack([margins, torch.zeros_like(margins), margins / 100], dim=1).softmax(dim=1)
    prediction, suite = su.Prediction.from_probs(probs), MetricSuite(3)
    assert prediction.confidence.min() == 1
    suite.update(prediction, (margins < 30).long(), probs)
    for score, figures in suite.compute()["error_detection"].items():
        assert (figures["auroc"], figures["ap"]) == (1, 1), score


def test_a_confusion_matrix_of_only_some_images_is_left_out():
    suite = counted(predicting(torch.tensor([[[0, 1, 1, 2]]]), 3), torch.tensor([[[0, 0, VOID, 1]]]))
    assert restored(stored(suite), 3).compute()["confusion"] == [[1, 1, 0], [0, 0, 1], [0, 0, 0]]
    first_version = {key: values for key, values in suite.state().items() if "confusion" not in key}
    first_version["header"][0] = 1
    suite.add_state(first_version)
    figures = suite.compute()
    assert figures["pixels"] == 6 and "confusion" not in figures
