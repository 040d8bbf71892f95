"""The resampling and the tables behind docs/results.md."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, jaccard_score, log_loss, roc_auc_score

from seg_uncertainty.core.prediction import derive_prediction
from seg_uncertainty.metrics.metric import ScoredBatch
from tools.studies.camvid import bootstrap, groups, tables


def test_a_resample_equals_scikit_learn_on_the_images_repeated(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 3)
    torch.manual_seed(0)
    probs = (2 * torch.randn(5, 3, 16, 16)).softmax(1)
    targets = torch.distributions.Categorical(probs.movedim(1, -1)).sample()
    targets[0, :4] = -1
    scores = bootstrap.Scores(("confidence",))
    for p, target in zip(probs[:, None], targets[:, None], strict=True):
        prediction = derive_prediction(p, torch.zeros_like(p), mutual_information=torch.zeros_like(p[:, 0]))
        scores.add(ScoredBatch(prediction, target))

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
    rows = tables.full(
        {"full-one-pass": figures, "full": figures | {"miou": np.add(base, 0.07)}}, groups.UNET
    )
    assert rows[2][1:3] == ["57.0 (19.0 to 95.0)", "+7.0 (+7.0 to +7.0)"]


def test_only_complete_tables_are_rewritten():
    figures = dict.fromkeys(["miou", "class_accuracy", "pixel_accuracy"], (0.5, 0.4, 0.6))
    page = "<!-- counts -->kept<!-- end -->\n<!-- full -->stale<!-- end -->\nAdvice."
    assert tables.fill(page, {"full-one-pass": figures}, "seed 0.") == page

    filled = tables.fill(page, {"full-one-pass": figures, "full": figures}, "seed 0.")

    assert filled.startswith("<!-- counts -->kept<!-- end -->\n<!-- full -->\n\n| Method |")
    assert filled.endswith(" |\n\nU-Net: seed 0.\n\n<!-- end -->\nAdvice.")


def measured(group, value):
    names = [*group.methods, *group.best, *group.counts, *group.shifts, group.costs]
    return {name: defaultdict(lambda: [value] * 3) for name in names}


@pytest.mark.parametrize("group", groups.GROUPS, ids=lambda group: group.title)
def test_a_group_rewrites_its_own_rows_and_hardware_alone(group):
    page = (Path(__file__).parents[3] / "docs" / "results.md").read_text(encoding="utf-8")
    others = {
        name: found for g in groups.GROUPS if g is not group for name, found in measured(g, 0.25).items()
    }
    old = tables.fill(page, others | measured(group, 0.25), "on one machine.")

    new = tables.fill(old, measured(group, 0.75), "on another.")

    assert new == tables.fill(new, others, "on one machine.") != old
    assert tables.fill(new, measured(group, 0.25), "on one machine.") == old
    count = 1 if group is groups.SEGNET else 5
    assert new.count("on another.") == new.count(f"\n{group.title}: on another.\n") == count


def test_a_cost_that_was_not_timed_says_so():
    results = measured(groups.SEGNET_BASIC, 0.5)
    del results["basic-costs"]
    assert [row[-1] for row in tables.methods(results, groups.SEGNET_BASIC)[1:]] == ["1", *["not timed"] * 2]
