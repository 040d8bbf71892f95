"""From a sampler's samples to a prediction."""

from torch import Tensor

from seg_uncertainty.core.prediction import Prediction, derive_prediction
from seg_uncertainty.moments.streaming import Moments
from seg_uncertainty.sampling.sampler import Sampler


def reduce_samples(
    sampler: Sampler, images: Tensor, backend: str, parts: int = 1
) -> tuple[Prediction, Tensor]:
    """The prediction, and which images had finite logits. One sample gives no map that needs several."""
    if sampler.count == 1:
        [(logits, noise)] = sampler.chunks(images, range(1))
        aleatoric = {} if noise is None else {"aleatoric": noise[:, 0].contiguous()}
        return derive_prediction(logits.contiguous().softmax(dim=1), **aleatoric), finite_rows(logits, parts)
    moments = None
    for logits, noise in sampler.chunks(images, range(sampler.count)):
        moments = moments or Moments(logits.shape[1:], logits.device, backend, len(images) * parts)
        moments.update(logits, noise)
        del logits, noise
    assert moments is not None
    return moments.compute(), moments.finite().view(-1, parts).all(dim=1)


def maps_of(several: bool, has_noise: bool) -> tuple[str, ...]:
    """The maps that `reduce_samples` gives for one sample or for several."""
    return (
        ("entropy", "confidence") + ("variance", "mutual_information") * several + ("aleatoric",) * has_noise
    )


def finite_rows(logits: Tensor, parts: int = 1) -> Tensor:
    return logits.isfinite().unflatten(0, (-1, parts)).all(dim=tuple(range(1, logits.ndim + 1)))
