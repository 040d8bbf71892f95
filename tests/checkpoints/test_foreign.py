"""Weights that other programs saved."""

import argparse
import collections
import datetime
import json
import pathlib
import pickle
import types
import zipfile

import numpy as np
import pytest
import safetensors.torch
import segmentation_models_pytorch as smp
import torch
from torch import nn

import seg_uncertainty as su

pytestmark = pytest.mark.filterwarnings("ignore:.*stores no normalisation")


class Net(nn.Module):
    """Like MONAI's, its own keys start with `model.`."""

    def __init__(self, width=4, classes=3):
        super().__init__()
        self.model = nn.Sequential(
            nn.Conv2d(3, width, 1), nn.BatchNorm2d(width), nn.Conv2d(width, classes, 1)
        )

    def forward(self, images):
        return self.model(images)


class Counted:
    """Counts how often it is unpickled."""

    loads = 0

    def __getstate__(self):
        return {"value": 1}

    def __setstate__(self, state):
        Counted.loads += 1


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def lightning(state):
    return {
        "epoch": 3,
        "pytorch-lightning_version": "2.5.0",
        "state_dict": {**prefixed("model.", state), "loss.weight": torch.ones(3)},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.zeros(4)}}, "param_groups": [{"lr": 0.1}]}],
        "callbacks": {"ModelCheckpoint{'monitor': None}": {"best_model_score": torch.tensor(0.5)}},
        "hyper_parameters": {"arch": "unet"},
    }


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


@pytest.fixture
def no_downloads(monkeypatch):
    def refuse(*args, **options):
        pytest.fail("pretrained weights were asked for")

    monkeypatch.setattr("segmentation_models_pytorch.encoders.hf_hub_download", refuse)
    monkeypatch.setattr("timm.models._builder.load_pretrained", refuse)


LAYOUTS = {
    "bare": lambda state: state,
    "module": lambda state: prefixed("module.", state),
    "model": lambda state: prefixed("model.", state),
    "compiled": lambda state: prefixed("_orig_mod.", state),
    "all three": lambda state: {"state_dict": prefixed("model._orig_mod.module.", state)},
    "beside an optimiser": lambda state: {"model_state_dict": state, "optimizer": {"lr": torch.tensor(0.1)}},
    "beside an average": lambda state: {"ema": Net().state_dict(), "model": state},
    "lightning": lightning,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_are_found_however_training_wrapped_them(layout, path):
    trained = Net()
    torch.save(LAYOUTS[layout](trained.state_dict()), path)
    checkpoint = su.load_checkpoint(path, model=Net())
    assert same_weights(checkpoint.model, trained)
    assert (len(checkpoint.classes), checkpoint.in_channels, checkpoint.ignore_index) == (3, 3, None)


WRITERS = {
    "zip": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
@pytest.mark.parametrize("writer", WRITERS)
def test_the_content_tells_the_kind_of_file(writer, name, tmp_path):
    trained = Net()
    WRITERS[writer](trained.state_dict(), tmp_path / name)
    assert same_weights(su.load_checkpoint(tmp_path / name, model=Net()).model, trained)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_cut_short_anywhere_is_named(writer, path):
    WRITERS[writer](Net().state_dict(), path)
    content, model = path.read_bytes(), Net()
    for length in [*range(12), *range(12, len(content), 97), len(content) - 1]:
        path.write_bytes(content[:length])
        # The legacy format has no index, so a cut in the middle of a class's name reads as another class.
        cause = "(is damaged|holds a Python object)" if writer == "legacy" else "is damaged"
        with pytest.raises(su.SegUncertaintyError, match=rf"weights\.pt {cause}"):
            su.load_checkpoint(path, model=model)


def test_saved_on_a_gpu_and_loaded_without_one(path, monkeypatch):
    trained = Net()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save(trained.state_dict(), path)
    assert b"cuda:7" in zipfile.ZipFile(path).read("weights/data.pkl")
    assert same_weights(su.load_checkpoint(path, model=Net()).model, trained)


def test_half_precision_weights_fill_a_float32_network(path):
    trained = Net().half()
    torch.save(trained.state_dict(), path)
    assert same_weights(su.load_checkpoint(path, model=Net()).model, trained.float())


def test_tied_weights_may_be_stored_once(path):
    def tied():
        layer = nn.Conv2d(3, 3, 1)
        return nn.Sequential(layer, layer)

    trained = tied()
    safetensors.torch.save_model(trained, str(path))
    assert same_weights(su.load_checkpoint(path, model=tied()).model, trained)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if k != "model.2.bias"}, r"lacks 1 of .* model\.2\.bias"),
        (lambda s: {**s, "model.3.weight": torch.ones(1)}, r"network lacks, such as model\.3\.weight"),
        (lambda s: Net(classes=5).state_dict(), r"model\.2\.weight has shape \(5, 4, 1, 1\)"),
        (lambda s: {"teacher": s, "student": Net().state_dict()}, "several networks"),
        (lambda s: {"epoch": 3}, "no named tensors"),
    ],
)
def test_weights_that_do_not_fit_are_an_error_and_change_nothing(change, message, path):
    torch.save(change(Net().state_dict()), path)
    model, before = Net(), Net()
    before.load_state_dict(model.state_dict())
    with pytest.raises(su.SegUncertaintyError, match=message) as caught:
        su.load_checkpoint(path, model=model)
    assert str(path) in str(caught.value)
    assert same_weights(model, before)


@pytest.mark.parametrize("extra", [Counted(), nn.Conv2d(1, 1, 1)])
@pytest.mark.parametrize("holder", [dict, argparse.Namespace, lambda extra: np.array([extra, None])])
def test_a_pickle_of_more_than_weights_is_never_unpickled(extra, holder, path):
    torch.save({"state_dict": Net().state_dict(), "extra": holder(extra=extra)}, path)
    with pytest.raises(su.SegUncertaintyError, match=rf"{type(extra).__name__}.*convert it") as caught:
        su.load_checkpoint(path, model=Net())
    assert "\n" not in str(caught.value)
    assert Counted.loads == 0


@pytest.mark.parametrize("writer", ["zip", "legacy"])
def test_plain_values_beside_the_weights_are_skipped(writer, path):
    trained, allowed = Net(), set(torch.serialization.get_safe_globals())
    values = [
        *(np.float64(0.7), np.int32(3), np.bool_(True), np.arange(3), np.empty(0), np.random.get_state()),
        *(pathlib.Path("runs"), pathlib.PureWindowsPath("C:/runs"), datetime.datetime.now(datetime.UTC)),
        *(types.SimpleNamespace(lr=0.1), range(3), frozenset("ab"), torch.__version__, b""),
    ]
    weights = collections.defaultdict(list, trained.state_dict())
    WRITERS[writer]({"model": weights, "args": argparse.Namespace(values=values), "more": values}, path)
    assert same_weights(su.load_checkpoint(path, model=Net()).model, trained)
    assert set(torch.serialization.get_safe_globals()) == allowed
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)


def without_counters(state):
    return {key: value for key, value in state.items() if "num_batches" not in key}


def test_batch_norms_counters_may_be_missing_and_do_not_decide_between_copies(path):
    trained = Net()
    torch.save({"model": without_counters(trained.state_dict()), "ema": Net().state_dict()}, path)
    assert same_weights(su.load_checkpoint(path, model=Net()).model, trained)


@pytest.mark.parametrize(
    ("layout", "last_key", "key"),
    [
        (lambda last, mean: {"model": last, "model_ema": mean}, "model", "model_ema"),
        (lambda last, mean: {"ema": prefixed("module.", mean), "net": last}, "net", "ema.module"),
        (lambda last, mean: lightning(last) | {"callbacks": {"ema": mean}}, "model", "ema"),
        (lambda last, mean: {"state_dict": {"model": last, "ema": mean}}, "model", "ema"),
    ],
)
def test_a_second_set_of_weights_is_pointed_out_and_can_be_chosen(layout, last_key, key, path, capsys):
    last, mean = Net(), Net()
    torch.save(layout(last.state_dict(), mean.state_dict()), path)
    assert same_weights(su.load_checkpoint(path, model=Net()).model, last)
    assert f"{key}', give --weights-key" in capsys.readouterr().err
    assert same_weights(su.load_checkpoint(path, model=Net(), weights_key=key).model, mean)
    assert same_weights(su.load_checkpoint(path, model=Net(), weights_key=last_key).model, last)
    torch.save(layout(last.state_dict(), last.state_dict()), path)
    su.load_checkpoint(path, model=Net())
    assert not capsys.readouterr().err
    with pytest.raises(su.SegUncertaintyError, match=f"no weights under 'swa'.*'{last_key}'"):
        su.load_checkpoint(path, model=Net(), weights_key="swa")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "cannot read .*No such file"),
        (lambda path: path.mkdir(), "has no model.safetensors"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_text("<!DOCTYPE html><title>Sign in</title>"), "not a checkpoint"),
        (lambda path: path.write_bytes(b"\x08\x0a\x12\x07pytorch"), "ONNX model.*--checkpoint to predict"),
        (lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n"), "Keras.*give PyTorch weights"),
        (lambda path: torch.jit.script(Net()).save(str(path)), "TorchScript.*convert"),
        (lambda path: torch.save(Net().state_dict(), path), "no architecture.*model="),
    ],
)
def test_other_things_given_as_a_checkpoint(write, message, path):
    write(path)
    with pytest.raises(su.SegUncertaintyError, match=message):
        su.load_checkpoint(path)


@pytest.mark.parametrize(
    ("encoder", "options"),
    [("tu-test_resnet", {"in_channels": 3}), ("mobilenet_v2", {"in_channels": 1, "dropout": 0.5})],
)
def test_an_smp_folder_loads_offline_and_says_what_it_assumes(encoder, options, tmp_path, no_downloads):
    trained = smp.Linknet(encoder, encoder_weights=None, classes=4, **options)
    trained.config["encoder_weights"] = "imagenet"  # as after training from a pretrained encoder
    trained.save_pretrained(tmp_path)
    assumed = "0.485" if options["in_channels"] == 3 else r"\[0\]\) / \[1\]"
    with pytest.warns(su.SegUncertaintyWarning, match=f"assumes.*{assumed}"):
        checkpoint = su.load_checkpoint(tmp_path)
    assert same_weights(checkpoint.model, trained)
    assert (len(checkpoint.classes), checkpoint.in_channels) == (4, options["in_channels"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint_path": "other.pt"}, "checkpoint_path .*not accepted"),
        ({"encoder_name": "tu-local-dir:folder"}, "never fetches"),
        ({"decoder_channels": [10**6] * 5}, "above the limit"),
    ],
)
def test_a_config_cannot_reach_other_files_or_ask_for_a_huge_network(options, message, tmp_path):
    safetensors.torch.save_file(Net().state_dict(), tmp_path / "model.safetensors")
    config = {"_model_class": "Unet", "encoder_name": "tu-test_resnet", **options}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(su.SegUncertaintyError, match=message):
        su.load_checkpoint(tmp_path)


@pytest.mark.parametrize("stem", ["", "pixel_", "data_preprocessor."])
def test_scaling_that_a_wrapper_kept_beside_the_network_is_not_passed_over(stem, path):
    scaling = {f"{stem}mean": torch.full((1, 3, 1, 1), 0.25), f"{stem}std": torch.ones(1, 3, 1, 1)}
    torch.save({"state_dict": {**prefixed("model.", Net().state_dict()), **scaling}}, path)
    with pytest.raises(su.SegUncertaintyError, match=r"--mean=0.25,0.25,0.25 --std=1,1,1"):
        su.load_checkpoint(path, model=Net())
    assert su.load_checkpoint(path, model=Net(), normalization=(0.25, 1)).normalization.mean == (0.25,)


def test_the_channels_are_those_of_the_image_and_not_of_the_first_convolution(path):
    model = nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(12, 1, 1))
    torch.save(model.state_dict(), path)
    checkpoint = su.load_checkpoint(path, model=model)
    assert (checkpoint.in_channels, len(checkpoint.classes)) == (3, 2)


@pytest.mark.slow
def test_a_hugging_face_folder_fills_its_network_and_no_other(tmp_path):
    import transformers

    def segformer(depth=1, classes=3):
        sizes = {"depths": [depth] * 4, "hidden_sizes": [8, 16, 20, 32], "decoder_hidden_size": 16}
        config = transformers.SegformerConfig(num_labels=classes, **sizes)
        return transformers.SegformerForSemanticSegmentation(config)

    trained = segformer(depth=2)
    trained.save_pretrained(tmp_path)
    checkpoint = su.load_checkpoint(tmp_path, model=segformer(depth=2))
    assert same_weights(checkpoint.model, trained)
    assert len(checkpoint.classes) == 3
    for other in (segformer(depth=1), segformer(depth=3), segformer(depth=2, classes=4)):
        with pytest.raises(su.SegUncertaintyError, match=r"model\.safetensors"):
            su.load_checkpoint(tmp_path, model=other)
