"""Any change to the weights is noticed, and unchanged ones are not hashed again."""

import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from seg_uncertainty.inference.weights import WeightsHash
from seg_uncertainty.sampling.fingerprint import fingerprint

CHANGES = {
    "negated": lambda w: w.neg_(),
    "every other sign": lambda w: w[:, 1::2].neg_(),
    "transposed": lambda w: w.copy_(w.T.clone()),
    "halves swapped": lambda w: w.copy_(w.roll(len(w) // 2, 0)),
    "neighbours swapped": lambda w: w[0, :2].copy_(w[0, :2].flip(0)),
    "the last bit": lambda w: w.view(torch.int32)[-1, -1].bitwise_xor_(1),
}


@pytest.mark.parametrize("side", [64, 512])  # torch's sums, and Numba's
@pytest.mark.parametrize("change", CHANGES)
def test_changes_that_a_plain_sum_would_miss(change, side):
    values = torch.randn(side, side, generator=torch.Generator().manual_seed(0))
    before = fingerprint([("w", values)])
    assert fingerprint([("w", values.clone())]) == before
    CHANGES[change](values)
    assert fingerprint([("w", values)]) != before


@given(
    st.sampled_from([torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.int64, torch.complex64]),
    st.lists(st.integers(1, 4), max_size=4),
    st.integers(0, 3),
    st.integers(1, 2),
    st.randoms(use_true_random=False),
)
def test_one_value_of_any_dtype_and_layout(dtype, shape, offset, step, random):
    flat = torch.zeros(offset + step * torch.Size(shape).numel(), dtype=dtype)[offset::step]
    values = flat.view(shape).permute(random.sample(range(len(shape)), len(shape)))
    tensors = [("empty", torch.empty(0)), ("nan", torch.tensor(torch.nan)), ("w", values)]
    before = fingerprint(tensors)
    assert fingerprint(tensors) == before
    flat[random.randrange(len(flat))] = 1
    assert fingerprint(tensors) != before


def test_weights_that_are_summed_in_several_pieces(monkeypatch):
    monkeypatch.setattr("seg_uncertainty.sampling.fingerprint._WORDS_AT_ONCE", 8)
    tensors = [(str(size), torch.zeros(size)) for size in (3, 20, 5, 1)]
    seen = [fingerprint(tensors)]
    for value in (value for _, tensor in tensors for value in tensor):
        value.fill_(1)
        assert fingerprint(tensors) not in seen
        seen.append(fingerprint(tensors))


def test_the_hash_is_sha256_and_is_kept_until_a_weight_changes(monkeypatch):
    def expected():
        bias, weight = (tensor.detach().numpy().tobytes() for tensor in (layer.bias, layer.weight))
        return sha256(b"bias(2,)" + bias + b"weight(2, 3)" + weight).hexdigest()

    layer, sha256, calls = nn.Linear(3, 2), hashlib.sha256, []
    monkeypatch.setattr(hashlib, "sha256", lambda: calls.append(1) or sha256())
    digest = WeightsHash([layer])
    assert digest.hexdigest() == digest.hexdigest() == expected() and len(calls) == 1
    layer.weight.data[0, 0] += 1
    assert digest.hexdigest() == expected()
