import hashlib
import math

import huggingface_hub
import pytest
import safetensors.torch
import torch

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.second_opinion.encoder import DEFAULT_ENCODER, DEFAULT_REVISION, Encoder, PatchScale
from seg_uncertainty.second_opinion.opinion import SecondOpinion
from seg_uncertainty.second_opinion.probe import PatchProbe
from tests.second_opinion.encoders import tiny_encoder

CPU = torch.device("cpu"), "fp32"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Uploads a model's commit to an empty cache, as its newest. To go to the network is a failure."""
    download = huggingface_hub.snapshot_download

    def offline(*given, local_files_only=False, **options):
        assert local_files_only, "the hub was asked"
        return download(*given, local_files_only=True, cache_dir=tmp_path, **options)

    def upload(name, commit, seed):
        folder = tmp_path / f"models--{name.replace('/', '--')}"
        (folder / "refs").mkdir(parents=True, exist_ok=True)
        (folder / "refs/main").write_text(commit)
        return Encoder(str(tiny_encoder(folder / "snapshots" / commit, seed)), *CPU).id.sha256

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    return upload


def test_the_default_encoder_is_one_commit_whatever_is_uploaded_later(hub):
    pinned, later = hub(DEFAULT_ENCODER, DEFAULT_REVISION, 0), hub(DEFAULT_ENCODER, "b" * 40, 1)
    assert Encoder(DEFAULT_ENCODER, *CPU).id.sha256 == pinned != later


def test_a_second_opinion_keeps_the_commit_that_it_was_fitted_with(hub):
    hub("some/encoder", "a" * 40, 0)
    fitted_with = Encoder("some/encoder", *CPU).id
    probe, bank = PatchProbe(*torch.zeros(8, 1)), torch.zeros(1, 16)
    stored = SecondOpinion(fitted_with, PatchScale(14), (), probe, bank).to_json()
    later = hub("some/encoder", "b" * 40, 1)
    assert Encoder("some/encoder", *CPU).id.sha256 == later != fitted_with.sha256
    assert SecondOpinion.from_json(stored, probe, bank).load_encoder(None, CPU[0]).id.revision == "a" * 40


def test_a_swiglu_encoder_is_known_however_transformers_lays_it_out(tmp_path):
    def hash_of(tensors):
        digests = sorted(hashlib.sha256(each.numpy().tobytes()).digest() for each in tensors)
        return hashlib.sha256(b"".join(digests)).hexdigest()

    folder = tiny_encoder(tmp_path / "a", use_swiglu_ffn=True)
    fused = safetensors.torch.load_file(folder / "model.safetensors")
    split = [half for name, each in fused.items() for half in each.chunk(2 if "weights_in" in name else 1)]
    assert len(split) == len(fused) + 4
    encoder = Encoder(str(folder), *CPU)
    assert encoder.id.sha256 == hash_of(split) and encoder.has_weights(hash_of(fused.values()))
    other = Encoder(str(tiny_encoder(tmp_path / "b", 1, use_swiglu_ffn=True)), *CPU)
    assert not encoder.has_weights(other.id.sha256)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("Dinov2Model", {}),
        ("Dinov2Model", {"use_swiglu_ffn": True, "qkv_bias": False}),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 3}),
        ("Dinov2ForImageClassification", {"layer_norm_eps": 0.1}),
    ],
)
@pytest.mark.parametrize("patches", [(4, 4), (3, 7)])
def test_the_features_are_those_of_transformers(tmp_path, model, options, patches):
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, model)
    sizes = {"hidden_size": 16, "num_hidden_layers": 6, "num_attention_heads": 2, "image_size": 56}
    saved = kind(kind.config_class(**sizes, **options, patch_size=14)).requires_grad_(False)
    for weight in saved.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    saved.save_pretrained(tmp_path, max_shard_size="40KB")
    theirs = saved.base_model.double().eval()

    pictures = torch.rand(2, 3, 14 * patches[0], 14 * patches[1])
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    states = theirs(((pictures - mean) / std).double(), output_hidden_states=True).hidden_states
    expected = torch.cat([theirs.layernorm(each[:, -math.prod(patches) :]) for each in states[3:]], dim=-1)
    ours = Encoder(str(tmp_path), *CPU).features(pictures, patches)
    torch.testing.assert_close(ours.flatten(1, 2), expected.float(), atol=2e-4, rtol=0)


def test_an_encoder_that_lacks_a_weight_is_refused(tmp_path):
    file = tiny_encoder(tmp_path) / "model.safetensors"
    weights = safetensors.torch.load_file(file)
    del weights["encoder.layer.1.mlp.fc2.bias"]
    safetensors.torch.save_file(weights, file)
    with pytest.raises(InputError, match=r"lacks the weights encoder\.layer\.1\.mlp\.fc2\.bias"):
        Encoder(str(tmp_path), *CPU)
