"""Weights that are written back load in the user's code, with nothing of ours."""

import argparse
import json

import pytest
import safetensors.torch
import torch

import seg_uncertainty as su
from seg_uncertainty.checkpoints.original_form import write_in_original_form
from tests.training.toy import network


def under(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def test_a_nested_pickle_keeps_its_keys_and_all_but_its_objects(tmp_path, capsys):
    old, new = network(3, 3), network(3, 3)
    stored = {"epoch": 7, "state_dict": under("module.", old), "args": [argparse.Namespace(rate=1)]}
    torch.save(stored | {"ema": old.state_dict()}, source := tmp_path / "last.ckpt")
    before = source.read_bytes()
    written = write_in_original_form(new, source, None, tmp_path / "weights")
    loaded = torch.load(written, weights_only=True)
    assert written == tmp_path / "weights/last.ckpt" and source.read_bytes() == before
    assert list(loaded) == ["epoch", "state_dict", "ema"] and loaded["epoch"] == 7
    assert same(loaded["state_dict"], under("module.", new))
    assert "lacks args" in capsys.readouterr().err


def test_only_the_chosen_set_of_weights_changes(tmp_path):
    first, second, new = (network(3, 3) for _ in range(3))
    torch.save({"model": first.state_dict(), "ema": second.state_dict()}, tmp_path / "both.pt")
    loaded = torch.load(write_in_original_form(new, tmp_path / "both.pt", "ema", tmp_path / "weights"))
    assert same(loaded["ema"], new.state_dict()) and same(loaded["model"], first.state_dict())


def test_a_safetensors_file_keeps_its_precision_and_metadata(tmp_path):
    new = network(3, 3)
    safetensors.torch.save_file(network(3, 3).half().state_dict(), tmp_path / "half.bin", {"by": "me"})
    written = write_in_original_form(new, tmp_path / "half.bin", None, tmp_path / "weights")
    assert same(safetensors.torch.load_file(written), new.half().state_dict())
    with safetensors.safe_open(written, "pt") as file:
        assert file.metadata() == {"by": "me"}


def test_a_checkpoint_of_ours_has_no_other_form(tmp_path):
    su.save_checkpoint(model := network(3, 3), tmp_path / "ours.safetensors", classes=3, normalization="unit")
    assert write_in_original_form(model, tmp_path / "ours.safetensors", None, tmp_path / "weights") is None
    assert not (tmp_path / "weights").exists()


@pytest.mark.slow
def test_a_hugging_face_folder_loads_in_the_library(tmp_path):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    sizes = {"hidden_sizes": [4] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = SegformerConfig(**sizes, decoder_hidden_size=4, id2label={0: "sky", 1: "road"})
    SegformerForSemanticSegmentation(config).save_pretrained(source := tmp_path / "model")
    (source / "preprocessor_config.json").write_text(json.dumps({"image_mean": 0.4, "image_std": 0.2}))
    new = su.load_checkpoint(source, normalization="unit").model
    for parameter in new.parameters():
        parameter.data += 0.01
    written = write_in_original_form(new, source, None, tmp_path / "weights")
    loaded = SegformerForSemanticSegmentation.from_pretrained(written)
    assert same(loaded.state_dict(), new.network.state_dict()) and loaded.config.id2label[1] == "road"
    assert {path.name for path in written.iterdir()} == {path.name for path in source.iterdir()}
    names = (safetensors.torch.load_file(folder / "model.safetensors").keys() for folder in (source, written))
    assert next(names) == next(names)
