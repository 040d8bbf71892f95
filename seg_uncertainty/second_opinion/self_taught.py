"""A second opinion whose teacher is the network that it judges.

A flexible probe would learn the network's errors with the rest. So two stiff judges stand in for it, which
can learn only what the network says consistently of things that look alike: a linear probe, and a vote of
the most similar patches in other pictures. The folder itself shows how far each may be trusted.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.second_opinion.probe import CELLS
from seg_uncertainty.second_opinion.products import greatest, linear
from seg_uncertainty.second_opinion.references import Example
from seg_uncertainty.second_opinion.smoothing import smoothed, steps_up_to

# The patches that teach, and the directions of their features that are kept.
_TEACHING, _DIRECTIONS = 2**13, 256
# The judges are tried on so many patches, or on fewer where that would take more logits than this.
_TRIED, _TRIED_LOGITS = 2**14, 2**22
_PENALTY = 0.05
# The judges are fitted again so many times, on so many patches, each by this power of their belief in it.
_ROUNDS, _REVIEWED, _POWER = 2, 2**15, 4
# So many patches vote. One whose cosine is lower by the temperature counts e times less.
_VOTERS, _TEMPERATURE, _AT_ONCE = 20, 0.1, 2**10
# Added to each probability under a logarithm, so that no one opinion can rule a class out.
FLOOR = 0.02
# The longest step, in patches, of the average over a pixel's surroundings.
SURROUNDINGS = 2.3
# Trust rises from 0 to 1 over these ranges of a judge's Brier skill, and of the vote's backing.
_SKILL, _BACKING = (0.15, 0.5), (0.36, 0.5)
# A judge's recall of a class counts as at least this.
_LEAST_RECALL = 0.05


@dataclass(frozen=True, eq=False)
class SelfTaught:
    """The two judges of one problem. Each gives logits for every cell of a patch."""

    center: Tensor  # (F,)
    directions: Tensor  # (F, D)
    weights: Tensor  # (D, K × CELLS²), the probe's
    biases: Tensor  # (K,)
    voters: Tensor  # (N, D), of unit length
    voter_labels: Tensor  # (N, CELLS²)
    voter_pictures: Tensor  # (N,)
    whitening: Tensor  # (D,), which scales the directions for the vote
    gains: Tensor  # (2,), which with the offsets match each judge's logits to the network's labels
    offsets: Tensor  # (2, K)
    recall: Tensor  # (2, K), each judge's mean probability of a class where the network predicts it
    trust: Tensor  # (2,), from 0 to 1
    contrast: Tensor  # (), a typical picture's standard deviation

    def to(self, device: torch.device) -> "SelfTaught":
        return SelfTaught(**{name: value.to(device) for name, value in vars(self).items()})

    def looks(self, features: Tensor) -> Tensor:
        """`(..., F)` features as the `(..., D)` unit vectors by which patches are compared."""
        return F.normalize(linear(features - self.center, self.directions.T) * self.whitening, dim=-1)

    def logits(self, features: Tensor, pictures: Tensor) -> Tensor:
        """`(N, 2, K, CELLS²)`, the probe's and the vote's, for `(N, F)` features and CPU `pictures`."""
        rows = linear(features - self.center, self.directions.T)
        probe = (rows @ self.weights).unflatten(1, (-1, CELLS**2)) + self.biases[:, None]
        unit_rows = F.normalize(rows * self.whitening, dim=1)
        votes = torch.cat(list(map(self._votes, unit_rows.split(_AT_ONCE), pictures.split(_AT_ONCE))))
        logits = torch.stack([probe, floored_log(votes)], dim=1)
        return logits * self.gains[:, None, None] + self.offsets[..., None]

    def _votes(self, rows: Tensor, pictures: Tensor) -> Tensor:
        """A patch of the same picture has no say, since it would share the error."""
        distinct, numbers = pictures.unique_consecutive(return_inverse=True)
        barred = torch.where(distinct.to(rows.device)[:, None] == self.voter_pictures, -torch.inf, 0.0)
        similarity = linear(rows, self.voters).add_(barred if len(distinct) == 1 else barred[numbers])
        nearest, voters = greatest(similarity, min(_VOTERS, len(self.voters)))
        say = (nearest / _TEMPERATURE).softmax(dim=1).nan_to_num_(0.0)
        labels = self.voter_labels[voters].long()
        votes = rows.new_zeros(len(rows), len(self.biases), CELLS**2)
        for rank in range(labels.shape[1]):  # one at a time, so that a GPU adds them in a fixed order
            own = labels[:, rank, None]
            votes.scatter_add_(1, own.clamp_min(0), say[:, rank, None, None] * (own != VOID))
        return votes


class _Patches:
    """The examples' patches, as rows. Their features are worked on at the `device`, and all else on the CPU.

    Attributes:
        labels: `(N, CELLS²)`, the network's.
        certainty: How much each of those labels counts.
        dissent: The share of each label's surroundings that has other labels.
    """

    def __init__(self, examples: Sequence[Example], problem: int, classes: int, device: torch.device) -> None:
        self.device = device
        self.classes, self.contrast = classes, statistics.median(example.contrast for example in examples)
        self._features = [example.features.flatten(0, 1) for example in examples]
        self._sizes = torch.tensor([len(each) for each in self._features])
        self.pictures = torch.tensor([example.picture for example in examples]).repeat_interleave(self._sizes)
        self.labels = torch.cat([_by_patch(example.labels[problem]) for example in examples]).long()
        confidence = torch.cat([_by_patch(example.confidence[problem]) for example in examples]).float()
        self.certainty = (confidence**4 + 1e-6).masked_fill_(self.labels == VOID, 0.0)
        self.dissent = torch.cat([_by_patch(_dissent(each.labels[problem], classes)) for each in examples])

    def features(self, rows: Tensor) -> Tensor:
        """Of these rows, which must be sorted."""
        starts = self._sizes.cumsum(0) - self._sizes
        parts = rows.tensor_split(torch.searchsorted(rows, starts[1:]))
        own = zip(self._features, parts, starts, strict=True)
        return torch.cat([features[part - start] for features, part, start in own]).to(self.device).float()

    def logits(self, judges: SelfTaught, rows: Tensor) -> Tensor:
        """Those of judges that are on the device."""
        return judges.logits(self.features(rows), self.pictures[rows]).cpu()


def fit_self_taught(
    examples: Sequence[Example], problem: int, classes: int, generator: torch.Generator, device: torch.device
) -> SelfTaught:
    """Learn from the examples' labels, which are the network's. Some of them must not be VOID."""
    patches = _Patches(examples, problem, classes, device)
    known = patches.labels.clamp_min(0)
    sizes = torch.bincount(known.flatten(), patches.certainty.flatten(), minlength=classes) / CELLS**2
    # Sure labels count for more, and so do those of rare classes.
    worth = patches.certainty / (sizes[known] + 1).sqrt()
    judges = _fit_judges(patches, worth, generator)
    for _ in range(_ROUNDS):
        judges = _fit_judges(patches, _worth_if_believed(judges, patches, worth, generator), generator)
    return judges


def _worth_if_believed(
    judges: SelfTaught, patches: _Patches, worth: Tensor, generator: torch.Generator
) -> Tensor:
    """Each label's worth, less where the judges doubt it. To save time, only a sample of them keeps any."""
    rows, sampled = _sampled(worth, _REVIEWED, generator)
    labels = patches.labels[rows].clamp_min(0)
    on_device = judges.to(patches.device)
    beliefs = []
    for some, own in zip(rows.split(_AT_ONCE), labels.split(_AT_ONCE), strict=True):
        probs = patches.logits(on_device, some).softmax(dim=2)
        relative = (probs / judges.recall[..., None]).clamp_max(1)
        belief = torch.lerp(torch.ones(()), relative, judges.trust[:, None, None]).mean(dim=1)
        beliefs.append(belief.gather(1, own[:, None])[:, 0])
    believed = sampled * (torch.cat(beliefs) ** _POWER + 1e-6)
    # Each class keeps its total, or the hard ones would fade away.
    before, after = (torch.bincount(labels.flatten(), each.flatten()) for each in (sampled, believed))
    believed *= (before / after.clamp_min(1e-30))[labels]
    return torch.zeros_like(worth).index_copy_(0, rows, believed)


def _fit_judges(patches: _Patches, worth: Tensor, generator: torch.Generator) -> SelfTaught:
    classes = patches.classes
    voters = _drawn(worth.sum(dim=1), _TEACHING, generator)
    features = patches.features(voters)
    center = features.mean(dim=0)
    directions, spreads = _principal_directions(features - center)
    whitening = spreads.rsqrt()

    drawn, shares = _sampled(worth, _TEACHING, generator)
    rows = linear(patches.features(drawn) - center, directions.T)
    weights, biases = _fit_linear(rows, patches.labels[drawn].clamp_min(0), shares, classes)
    judges = SelfTaught(
        center=center,
        directions=directions,
        weights=weights,
        biases=biases,
        voters=F.normalize(linear(features - center, directions.T) * whitening, dim=1),
        voter_labels=patches.labels[voters].short(),
        voter_pictures=patches.pictures[voters],
        whitening=whitening,
        gains=torch.ones(2),
        offsets=torch.zeros(2, classes),
        recall=torch.ones(2, classes),
        trust=torch.zeros(2),
        contrast=torch.tensor(patches.contrast),
    )
    return _matched(judges.to(torch.device("cpu")), patches, generator)


def _matched(judges: SelfTaught, patches: _Patches, generator: torch.Generator) -> SelfTaught:
    """Try the judges on ordinary patches, to find their gains and offsets, and the trust in each."""
    classes = len(judges.biases)
    labelled = (patches.labels != VOID).any(dim=1).float()
    tried = _drawn(labelled, min(_TRIED, _TRIED_LOGITS // classes // CELLS**2), generator)
    known = patches.labels[tried] != VOID
    labels = patches.labels[tried][known]
    logits = patches.logits(judges.to(patches.device), tried).permute(1, 0, 3, 2)[:, known]
    gains, offsets = zip(*(_fit_scale(own, labels) for own in logits), strict=True)
    judges = replace(judges, gains=torch.stack(gains), offsets=torch.stack(offsets))
    probe, vote = (logits * judges.gains[:, None, None] + judges.offsets[:, None]).softmax(dim=2)

    # A vote that sees the network's slips objects to labels that their own surroundings contradict. One
    # that cannot tell the classes apart objects just as much in the midst of large, smooth regions.
    objections = vote.argmax(dim=1) != labels
    backing = float(patches.dissent[tried][known][objections].mean()) if objections.any() else 1.0
    trust = [
        _ramp(_skill(probe, labels), _SKILL),
        _ramp(_skill(vote, labels), _SKILL) * _ramp(backing, _BACKING),
    ]
    recall = torch.stack([_recall(probs, labels) for probs in (probe, vote)])
    return replace(judges, recall=recall, trust=torch.tensor(trust))


def _principal_directions(centred: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the standardised `(N, F)` features, as `(F, D)`, and the standard deviation along each."""
    spread = centred.std(dim=0, correction=0).clamp_min(1e-3)
    standardised = (centred / spread).T.contiguous()
    variances, directions = torch.linalg.eigh(linear(standardised, standardised) / len(centred))
    return directions[:, -_DIRECTIONS:] / spread[:, None], variances[-_DIRECTIONS:].clamp_min(1e-4).sqrt()


def _fit_linear(rows: Tensor, labels: Tensor, shares: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Logistic regression of each cell's label. The `shares` of the `(N, CELLS²)` labels sum to 1."""
    sizes = torch.bincount(labels.flatten(), shares.flatten(), minlength=classes)
    # A patch's cells share most of their weights, and the fit is much quicker if it knows that.
    shared, own = rows.new_zeros(rows.shape[1], classes, 1), rows.new_zeros(rows.shape[1], classes, CELLS**2)
    biases = (sizes + 1e-6).log().to(rows.device)
    labels, shares = labels.to(rows.device), shares.to(rows.device)

    def weights() -> Tensor:
        return 0.1 * (shared + CELLS * own).flatten(1)

    def loss() -> Tensor:
        logits = (rows @ weights()).unflatten(1, (classes, -1)) + biases[:, None]
        misfit = (F.cross_entropy(logits, labels, reduction="none") * shares).sum()
        return misfit + _PENALTY * weights().square().sum() / CELLS**2

    minimise(loss, [shared, own, biases])
    return weights(), biases


def _fit_scale(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The gain and the offsets with which `(N, K)` logits fit the labels best."""
    log_gain, offsets = torch.zeros(()), torch.zeros(logits.shape[1])
    by_class = logits.T.contiguous()[None]

    def loss() -> Tensor:
        misfit = F.cross_entropy(by_class * log_gain.exp() + offsets[:, None], labels[None])
        # The penalty keeps them finite where the judge is never wrong.
        return 100 * misfit + 1e-3 * (offsets.square().sum() + log_gain.square())

    minimise(loss, [log_gain, offsets])
    return log_gain.exp(), offsets


def minimise(loss: Callable[[], Tensor], values: Sequence[Tensor]) -> None:
    """Change the values in place."""
    optimizer = torch.optim.LBFGS(values, max_iter=30, line_search_fn="strong_wolfe")

    def with_gradients() -> Tensor:
        optimizer.zero_grad()
        found = loss()
        found.backward()
        return found

    for value in values:
        value.requires_grad_(True)
    optimizer.step(with_gradients)
    for value in values:
        value.requires_grad_(False)


def _skill(probs: Tensor, labels: Tensor) -> float:
    """The Brier skill of `(N, K)` probabilities: 1 if they are perfect, and 0 for the classes' shares."""
    shares = torch.bincount(labels) / len(labels)
    baseline = 1 - float(shares.square().sum())
    brier = probs.square().sum(dim=1) - 2 * probs.gather(1, labels[:, None])[:, 0] + 1
    return 1 - float(brier.mean()) / baseline if baseline > 0 else 0.0


def _recall(probs: Tensor, labels: Tensor) -> Tensor:
    classes = probs.shape[1]
    found = torch.bincount(labels, probs.gather(1, labels[:, None])[:, 0], minlength=classes)
    return (found / torch.bincount(labels, minlength=classes).clamp_min(1)).clamp_min(_LEAST_RECALL)


def _ramp(value: float, ends: tuple[float, float]) -> float:
    return min(max((value - ends[0]) / (ends[1] - ends[0]), 0.0), 1.0)


def _drawn(chances: Tensor, most: int, generator: torch.Generator) -> Tensor:
    """Sorted rows, each at most once."""
    count = min(most, int(chances.count_nonzero()))
    return torch.multinomial(chances, count, generator=generator).sort().values


def _sampled(worth: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Sorted rows, drawn by their worth, and the share of all worth that each of their cells stands for."""
    chances = worth.sum(dim=1)
    drawn = torch.multinomial(chances, count, replacement=True, generator=generator)
    rows, times = drawn.unique(return_counts=True)
    return rows, worth[rows] * (times / chances[rows] / count)[:, None]


def _dissent(labels: Tensor, classes: int) -> Tensor:
    one_hot = (labels == torch.arange(classes)[:, None, None]).float()
    surroundings = shares_of(smoothed(one_hot[None], steps_up_to(SURROUNDINGS * CELLS)))[0]
    return 1 - (surroundings * one_hot).sum(dim=0)


def floored_log(probs: Tensor) -> Tensor:
    return (probs + FLOOR).log_()


def shares_of(values: Tensor) -> Tensor:
    """Scaled to sum to 1 over the classes, unless they are all 0."""
    return values / values.sum(dim=1, keepdim=True).clamp_min(1e-30)


def _by_patch(cells: Tensor) -> Tensor:
    """`(CELLS × h, CELLS × w)` to `(h × w, CELLS²)`."""
    return F.pixel_unshuffle(cells[None], CELLS).flatten(1).T
