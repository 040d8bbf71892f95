import hashlib

import huggingface_hub
import pytest
import safetensors.torch
import torch

from seg_uncertainty.second_opinion.encoder import DEFAULT_ENCODER, DEFAULT_REVISION, Encoder, PatchScale
from seg_uncertainty.second_opinion.opinion import SecondOpinion
from seg_uncertainty.second_opinion.probe import PatchProbe
from tests.second_opinion.encoders import tiny_encoder

CPU = torch.device("cpu"), torch.float32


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
    assert SecondOpinion.from_json(stored, probe, bank).load_encoder(None, *CPU).id.revision == "a" * 40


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


def test_loading_shows_no_bar_and_leaves_the_users_choice(tmp_path, capsys):
    from transformers import logging

    folder, own = tiny_encoder(tmp_path), lambda bar, args, options: bar(*args, **options)
    earlier, _ = logging.set_tqdm_hook(own), capsys.readouterr()
    Encoder(str(folder), *CPU)
    assert logging.set_tqdm_hook(earlier) is own and logging.is_progress_bar_enabled()
    assert capsys.readouterr().err == ""
