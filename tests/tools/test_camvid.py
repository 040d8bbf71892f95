"""The resampling and the tables behind docs/results.md."""

import numpy as np
import pytest
import torch
from camvid import bootstrap, tables
from sklearn.metrics import average_precision_score, jaccard_score, log_loss, roc_auc_score

from seg_uncertainty.core.prediction import derive_prediction
from seg_uncertainty.metrics.metric import Batch


def test_a_resample_equals_scikit_learn_on_the_images_repeated(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 3)
    torch.manual_seed(0)
    probs = (2 * torch.randn(5, 3, 16, 16)).softmax(1)
    targets = torch.distributions.Categorical(probs.movedim(1, -1)).sample()
    targets[0, :4] = -1
    scores = bootstrap.Scores(("confidence",))
    for p, target in zip(probs[:, None], targets[:, None], strict=True):
        prediction = derive_prediction(p, torch.zeros_like(p), mutual_information=torch.zeros_like(p[:, 0]))
        scores.add(Batch(prediction, target))

    figures = scores.figures()

    for row, counts in enumerate(bootstrap.resamples(5)):
        chosen = np.repeat(range(5), counts.astype(int))
        labelled = targets[chosen] >= 0
        p, truth = probs[chosen].movedim(1, -1)[labelled].numpy(), targets[chosen][labelled].numpy()
        wrong, doubt = p.argmax(1) != truth, -p.max(1)
        assert figures["miou"][row] == pytest.approx(jaccard_score(truth, p.argmax(1), average="macro"))
        assert figures["nll"][row] == pytest.approx(log_loss(truth, p), rel=1e-5)
        assert figures["auroc confidence"][row] == pytest.approx(roc_auc_score(wrong, doubt), abs=2e-3)
        assert figures["ap confidence"][row] == pytest.approx(average_precision_score(wrong, doubt), abs=2e-3)


def test_a_gain_is_paired_over_the_resamples():
    base = [0.5, *np.linspace(0.1, 0.9, 200)]
    figures = {"miou": base, "class_accuracy": base, "pixel_accuracy": base}
    table = tables.full({"full-one-pass": figures, "full": figures | {"miou": np.add(base, 0.07)}})
    assert "| 57.0 (19.0 to 95.0) | +7.0 (+7.0 to +7.0) |" in table


def test_only_complete_tables_are_rewritten():
    figures = dict.fromkeys(["miou", "class_accuracy", "pixel_accuracy"], (0.5, 0.4, 0.6))
    page = "<!-- counts -->kept<!-- end -->\n<!-- full -->stale<!-- end -->\nAdvice."
    assert tables.fill(page, {"full-one-pass": figures}, "Seed 0.") == page

    filled = tables.fill(page, {"full-one-pass": figures, "full": figures}, "Seed 0.")

    assert filled.startswith("<!-- counts -->kept<!-- end -->\n<!-- full -->\n\n| Method |")
    assert filled.endswith(" |\n\nSeed 0.\n\n<!-- end -->\nAdvice.")
