"""What the metrics say, in plain words."""

from collections.abc import Mapping
from typing import Any

import numpy as np

BASELINE = "single_pass"
# A smaller difference of AP or AUROC is not called a win or a loss.
MARGIN = 0.005
_CLEAR_GAIN = 0.05
_USEFUL_AUROC = 0.6
_SET_ASIDE = 0.2
# Chance is what naming the commonest class everywhere gets right, and this share of the rest.
_LUCK = 0.05
_FAR_FEWER_ERRORS = 0.7
_IN_WORDS = {"AP": "the precision of its flags", "AUROC": "telling wrong pixels from right ones"}
_EXPLANATION = (
    "AP is the share of flagged pixels that are wrong, averaged over the errors. "
    "AUROC is the chance that a wrong pixel is doubted more than a right one."
)


def score_title(score: str) -> str:
    return "one pass" if score == BASELINE else score.replace("_", " ").replace("dice", "Dice")


def ranked_scores(metrics: Mapping[str, Any] | None) -> list[str]:
    """The scores that could be judged, the baseline among them, by falling AP and then AUROC."""
    figures = metrics["error_detection"] if metrics else {}
    judged = [score for score in figures if figures[score]["auroc"] is not None]
    return sorted(judged, key=lambda score: (-figures[score]["ap"], -figures[score]["auroc"]))


def best_map(metrics: Mapping[str, Any] | None) -> str | None:
    return next((score for score in ranked_scores(metrics) if score != BASELINE), None)


def better_ranking(metrics: Mapping[str, Any] | None, ranked_by: str) -> str | None:
    """A sentence, where the masks show that another map would give a clearly better order."""
    if not (metrics and (best := best_map(metrics)) and ranked_by in ranked_scores(metrics)):
        return None
    ours, theirs = (metrics["error_detection"][name]["ap"] for name in (ranked_by, best))
    if theirs - ours < _CLEAR_GAIN:
        return None
    return (
        f"The tables are ranked by {score_title(ranked_by)}, which finds errors less well than "
        f"{score_title(best)} (AP {ours:.3f} against {theirs:.3f}). Add --rank-by {best} to change that."
    )


def verdict(metrics: Mapping[str, Any], *, explained: bool = False) -> list[str]:
    """Sentences on which map finds errors best, and whether it beats one pass. The first is the headline.

    `metrics` is the contents of metrics.json. `explained` says what AP and AUROC are before it uses them.
    """
    if not metrics["pixels"]:
        return ["The masks are all void, so the maps cannot be scored.", "Check the masks and --ignore."]
    if mixed_up := mixed_up_classes(metrics):
        return mixed_up
    best = best_map(metrics)
    if best is None:
        if metrics["pixel_accuracy"]:
            return ["Every scored pixel is right, so there are no errors for the maps to find."]
        return [
            "Every scored pixel is wrong, so the maps cannot be scored.",
            "Check that the masks use the network's classes.",
        ]
    ours, theirs = metrics["error_detection"][best], metrics["error_detection"].get(BASELINE)
    error_rate = 1 - metrics["pixel_accuracy"]
    curve = ours["risk_coverage"]
    remaining = float(np.interp(1 - _SET_ASIDE, curve["coverage"], curve["risk"]))
    baseline = f" The confidence of one pass, with no sampling, has {_figures(theirs)}." if theirs else ""
    sentences = [
        _headline(score_title(best), ours, theirs, _IN_WORDS if explained else {}),
        *[_EXPLANATION] * explained,
        f"The {score_title(best)} map has {_figures(ours)}.{baseline} "
        f"Guessing would have {_figures({'ap': error_rate, 'auroc': 0.5})}.",
        f"The network is wrong on {_percent(error_rate)} of the scored pixels, and on {_percent(remaining)} "
        f"of those that are left when the {_SET_ASIDE:.0%} that this map doubts most are set aside.",
    ]
    if "error_probability" not in metrics["error_detection"]:
        sentences.append(
            "For a map that is fitted to find this network's errors, run seg-uncertainty calibrate "
            "on other images with masks."
        )
    return sentences


def labels_verdict(metrics: Mapping[str, Any]) -> list[str]:
    """As `verdict`, for labels that come with no probabilities."""
    advice = "Labels alone show no doubt. For a map of where they are likely wrong, add --second-opinion."
    if not metrics["pixels"]:
        return ["The masks are all void.", "Check the masks and --ignore."]
    if mixed_up := mixed_up_classes(metrics):
        return mixed_up
    wrong = _percent(1 - metrics["pixel_accuracy"])
    return [f"The labels differ from the masks on {wrong} of the scored pixels.", advice]


def mixed_up_classes(metrics: Mapping[str, Any]) -> list[str]:
    """A verdict, where the labels are no better than chance and would be good under other names."""
    if not (metrics["pixels"] and metrics.get("confusion")):
        return []
    shares = np.array(metrics["confusion"]) / metrics["pixels"]
    accuracy, guessing = shares.trace(), shares.sum(axis=1).max()
    if accuracy > guessing + _LUCK * (1 - guessing):
        return []
    from scipy.optimize import linear_sum_assignment

    true, predicted = linear_sum_assignment(shares, maximize=True)
    best = shares[true, predicted].sum()
    if 1 - best >= _FAR_FEWER_ERRORS * (1 - max(accuracy, guessing)):
        return []
    names = [row["name"] for row in metrics["classes"]]
    moved = sorted(zip(true, predicted, strict=True), key=lambda pair: -shares[pair])
    changes = [
        f"{names[said]} as {names[meant]}" for meant, said in moved if meant != said and shares[meant, said]
    ]
    listed = ", ".join(changes[:5]) + (" and more" if changes[5:] else "")
    outcome = "The labels are no better than chance" if accuracy else "Every scored pixel is wrong"
    return [
        f"{outcome}, and the classes seem to be in another order than the masks'.",
        f"{_percent(accuracy)} of the scored pixels are right, and {_percent(best)} would be with another "
        f"assignment of the classes, which reads {listed}.",
        "Say which output is which class with --class-map, or correct the one that you gave.",
    ]


def _headline(
    name: str, ours: Mapping[str, float], theirs: Mapping[str, float] | None, words: Mapping[str, str]
) -> str:
    if ours["auroc"] < _USEFUL_AUROC:
        start = f"The maps are poor at finding this network's errors. The best is {name}"
    else:
        start = f"Of the maps, {name} finds errors best"
    if theirs is None:
        return f"{start}."
    gains = {words.get(key.upper(), key.upper()): ours[key] - theirs[key] for key in ("ap", "auroc")}
    better = [key for key, gain in gains.items() if gain >= MARGIN]
    worse = [key for key, gain in gains.items() if gain <= -MARGIN]
    if len(better) == len(gains):
        return f"{start}, and it beats one pass."
    if better:
        [other] = gains.keys() - better
        outcome = "loses" if worse else "is level"
        return f"{start}. It beats one pass on {better[0]}, but {outcome} on {other}."
    return f"{start}, but one pass does better." if worse else f"{start}, but it is no better than one pass."


def _figures(figures: Mapping[str, float]) -> str:
    return f"AP {figures['ap']:.3f} and AUROC {figures['auroc']:.3f}"


def _percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"
