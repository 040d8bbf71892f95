import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import average_precision_score, jaccard_score
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.core.windows import evenly_spaced
from seg_uncertainty.models.dropout import added_dropout
from seg_uncertainty.training.placement.search import choose, search
from seg_uncertainty.training.placement.trials import Jackknifed, LabelledCrop, PlacementTrial, Site, Trials
from tests.inference.nets import noise, noisy_labels, pointwise

OPTIONS = SamplingOptions(device="cpu", plan=False)


def crops_for(model, count=4):
    images = [noise(1, 2, 32, 32, seed=seed) for seed in range(count)]
    return [LabelledCrop(image, noisy_labels(model, image, seed)) for seed, image in enumerate(images)]


def test_the_figures_are_scikit_learns_and_new_errors_earn_nothing():
    model = pointwise()
    del model[2]
    crops = crops_for(model, 3)
    trial = Trials(model, crops, OPTIONS, 3, None).run((Site("1", 0.9),), range(3), 4)

    evaluator = su.EpistemicEvaluator(model, samples=12)
    probs = [torch.cat(list(evaluator.sample(crop.image)))[4 * i : 4 * i + 4] for i, crop in enumerate(crops)]
    probs, truth = torch.cat(probs, dim=1).double(), torch.cat([crop.target for crop in crops])
    variance, sampled = probs.var(dim=0, correction=0).sum(dim=1), probs.mean(dim=0).argmax(dim=1)
    ordinary = model(torch.cat([crop.image for crop in crops])).argmax(dim=1)

    def loss(rows):
        before, after = (
            jaccard_score(truth[rows].flatten(), labels[rows].flatten(), average="macro")
            for labels in (ordinary, sampled)
        )
        return before - after

    fixed, own = (
        average_precision_score((labels != truth).flatten(), variance.flatten())
        for labels in (ordinary, sampled)
    )
    assert trial.ap.value == pytest.approx(fixed, abs=2e-3) and own > fixed + 0.05
    assert trial.loss.value == pytest.approx(loss([0, 1, 2]))
    assert trial.loss.without == pytest.approx([loss(rows) for rows in ([1, 2], [0, 2], [0, 1])])


@given(st.lists(st.integers(-100, 100), min_size=2, max_size=8))
def test_the_margin_of_a_mean_is_students(values):
    without = (sum(values) - np.array(values)) / (len(values) - 1)
    expected = stats.t.ppf(0.9, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5
    assert Jackknifed(np.mean(values), without).margin == pytest.approx(expected, abs=1e-9)


def trial(ap, loss=0.0, cost=0.5, ap_margin=0.0, loss_margin=0.0):
    wobble = np.array([-1, 1]) / stats.t.ppf(0.9, 1)
    return PlacementTrial(
        (), Jackknifed(ap, ap + ap_margin * wobble), Jackknifed(loss, loss + loss_margin * wobble), cost
    )


@pytest.mark.parametrize(
    ("default", "rivals", "winner"),
    [
        (trial(0.3), [trial(0.4), trial(0.5, cost=0.9)], 2),
        (trial(0.3), [trial(0.497, cost=0.1), trial(0.5)], 1),  # alike, and cheaper
        (trial(0.3), [trial(0.4), trial(0.5, loss=0.006)], 1),
        (trial(0.3), [trial(0.4), trial(0.5, loss=0.004, loss_margin=0.002)], 1),
        (trial(0.3), [trial(0.32, cost=0.1, ap_margin=0.03)], 0),  # may be noise
        (trial(0.3, loss=0.004, loss_margin=0.002), [trial(0.2)], 0),
        (trial(0.3, loss=0.02), [trial(0.2)], 1),
        (trial(0.3, loss=0.02), [trial(0.4, loss=0.01)], None),
    ],
)
def test_the_choice(default, rivals, winner):
    assert choose([default], rivals) is (None if winner is None else [default, *rivals][winner])


def test_being_cheaper_is_not_enough_to_replace_the_default():
    references = [trial(0.3), trial(0.298, cost=0)]
    assert choose(references, [trial(0.299, cost=0.1)]) is references[0]


def test_where_everything_harms_the_rate_is_lowered_and_the_least_harmful_is_taken_with_a_warning():
    # The features are huge and cancel in the logits, so that any dropped one decides the label.
    model = nn.Sequential(nn.Conv2d(2, 16, 1), nn.Conv2d(16, 2, 1, bias=False)).requires_grad_(False)
    model[0].bias.fill_(1000)
    model[1].weight.copy_(torch.tensor([[1.0, -1.0] * 8, [-1.0, 1.0] * 8])[..., None, None])
    rounds = []
    with pytest.warns(su.SegUncertaintyWarning, match="no placement surely costs at most 0.5 points"):
        winner = search(model, crops_for(model), OPTIONS, classes=2, show=rounds.append)
    rates = [each.placement[0].p for each in rounds[-1].trials]
    assert rates == [0.2, *(rates[1] / 2**halvings for halvings in range(4))]
    assert winner is rounds[-1].trials[-1] and added_dropout(model)[0]["p"] == rates[-1]


def test_the_networks_own_dropout_is_a_rival_and_counts_in_the_cost():
    model, rounds = pointwise(), []
    model.insert(0, nn.Dropout(0.01).eval())
    search(model, crops_for(model), OPTIONS, classes=3, show=rounds.append)
    assert list(rounds[0].references.values()) == ["default", "as given"]
    assert all(search_round.trials[1].placement == () for search_round in rounds)
    assert {each.cost for search_round in rounds for each in search_round.trials} == {1.0}


@given(st.integers(1, 500), st.integers(1, 30))
def test_a_subset_is_spread_evenly(size, count):
    chosen = evenly_spaced(range(size), count)
    assert len(set(chosen)) == min(size, count) and chosen == sorted(chosen)
    assert np.diff([-1, *chosen, size]).max() <= size // len(chosen) + 1
