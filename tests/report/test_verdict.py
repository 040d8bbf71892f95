import pytest
import torch

from seg_uncertainty.metrics.suite import MetricSuite
from seg_uncertainty.report.verdict import best_map, verdict
from tests.report.pages import fields


def metrics_of(**scores):
    curve = {"coverage": [0.5, 1.0], "risk": [0.0, 0.25]}
    figures = {
        name: {"ap": ap, "auroc": auroc, "risk_coverage": curve} for name, (ap, auroc) in scores.items()
    }
    return {"pixels": 100, "pixel_accuracy": 0.75, "error_detection": figures}


@pytest.mark.parametrize(
    ("ours", "ending"),
    [
        ((0.64, 0.875), "finds errors best, and it beats one pass."),
        ((0.512, 0.858), "finds errors best, but it is no better than one pass."),
        ((0.42, 0.834), "finds errors best, but one pass does better."),
        ((0.51, 0.834), "finds errors best, but one pass does better."),
        ((0.55, 0.834), "It beats one pass on AP, but loses on AUROC."),
        ((0.51, 0.875), "It beats one pass on AUROC, but is level on AP."),
    ],
)
def test_the_headline_claims_a_win_only_on_both_figures(ours, ending):
    headline = verdict(metrics_of(variance=(0.3, 0.9), mutual_information=ours, single_pass=(0.51, 0.856)))[0]
    assert headline.startswith("Of the maps, mutual information ") and headline.endswith(ending)


def test_an_explained_headline_uses_no_abbreviation():
    metrics = metrics_of(variance=(0.55, 0.834), single_pass=(0.51, 0.856))
    assert verdict(metrics, explained=True)[0].endswith(
        "on the precision of its flags, but loses on telling wrong pixels from right ones."
    )


def test_the_baseline_is_never_the_best_map_and_a_poor_best_is_called_poor():
    metrics = metrics_of(variance=(0.26, 0.52), single_pass=(0.9, 0.9))
    assert best_map(metrics) == "variance"
    assert verdict(metrics)[0].startswith("The maps are poor")


def test_the_sentences_give_the_figures():
    text = " ".join(verdict(metrics_of(variance=(0.42, 0.834), single_pass=(0.51, 0.856))))
    for part in ("AP 0.420 and AUROC 0.834", "AP 0.510 and AUROC 0.856", "AP 0.250 and AUROC 0.500"):
        assert part in text
    assert "wrong on 25.0% of the scored pixels, and on 15.0% of those" in text
    assert "calibrate" in text
    assert "calibrate" not in " ".join(verdict(metrics_of(error_probability=(0.6, 0.9))))


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (lambda labels: labels, "no errors"),
        (lambda labels: labels + 1, "Every scored pixel is wrong"),
        (lambda labels: torch.full_like(labels, -1), "The masks are all void"),
    ],
)
def test_runs_that_cannot_judge_the_maps_say_why(target, words):
    prediction, suite = fields(0.1)[0], MetricSuite(3)
    suite.update(prediction, target(prediction.labels), prediction.probs)
    assert words in verdict(suite.compute())[0]
