import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.job import resumed_options
from seg_uncertainty.training.folder import TrainingFolder
from seg_uncertainty.training.history import History
from seg_uncertainty.training.loop import Optimizer
from seg_uncertainty.training.train import train_network
from tests.training import toy


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(History, "write_curve", lambda *_: None)
    toy.write_pairs(tmp_path)
    return tmp_path


def disturbed(run, at, action, expected):
    """Train, calling `action(model)` after the update of step `at`, and return the error that ends it."""
    original = Optimizer.step

    def step(self, loss, index):
        rate = original(self, loss, index)
        if index + 1 == at:
            action(self._model)
        return rate

    with pytest.MonkeyPatch.context() as patch, pytest.raises(expected) as caught:
        patch.setattr(Optimizer, "step", step)
        train_network(run)
    return caught.value


def interrupt(model):
    raise KeyboardInterrupt


def assert_same_run(first, second):
    torch.testing.assert_close(
        *(load_file(run / "model.safetensors") for run in (first, second)), rtol=0, atol=0
    )
    assert toy.history(first) == toy.history(second)


@pytest.mark.parametrize(
    "recipe",
    [{}, {"optimizer": "sgd"}, {"method": "bayes-by-backprop", "prior": "mixture", "noise_head": True}],
)
def test_an_interrupted_run_resumes_to_the_same_weights(folder, recipe, capsys):
    train_network(toy.settings(folder, out=folder / "whole", steps=7, save_every=3, **recipe))
    error = disturbed(toy.settings(folder, steps=7, save_every=3, **recipe), 5, interrupt, KeyboardInterrupt)
    assert "holds step 3, and the same command resumes" in error.__notes__[0]
    # The data may move, and the number of workers change.
    shutil.move(folder / "images", folder / "moved")
    train_network(toy.settings(folder, steps=7, save_every=3, images=folder / "moved", workers=2, **recipe))
    assert "after step 3" in capsys.readouterr().err
    assert_same_run(folder / "whole", folder / "run")


def test_a_full_disk_leaves_a_run_that_resumes(folder, monkeypatch):
    train_network(toy.settings(folder, out=folder / "whole", steps=6, save_every=2))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        run = toy.settings(folder, steps=6, save_every=2)
        disturbed(run, 3, lambda _: patch.setattr(TrainingFolder, "write_state", full), OSError)
    train_network(run)
    assert_same_run(folder / "whole", folder / "run")


@pytest.mark.parametrize(
    ("at", "tensor", "value", "noticed"),
    [(3, "0.weight", torch.nan, 4), (4, "0.weight", torch.nan, 4), (3, "1.running_var", torch.inf, 4)],
)
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(folder, at, tensor, value, noticed):
    kept = []

    def spoil(model):
        kept.append((folder / "run" / "model.safetensors").read_bytes())
        model.state_dict()[tensor].fill_(value)

    error = disturbed(toy.settings(folder, steps=6, save_every=2), at, spoil, ModelError)
    assert f"at step {noticed}; lower --learning-rate" in str(error) and "holds step 2" in error.__notes__[0]
    assert kept == [(folder / "run" / "model.safetensors").read_bytes()]


@pytest.mark.parametrize("message", ["CUDA out of memory", "FIND was unable to find an engine"])
def test_running_out_of_memory_names_the_remedy(folder, message):
    def exhaust(model):
        raise RuntimeError(message)

    assert "--batch-size" in str(disturbed(toy.settings(folder), 1, exhaust, ModelError))


def test_a_finished_run_is_replaced_only_when_asked(folder, capsys):
    model = folder / "run" / "model.safetensors"
    train_network(toy.settings(folder))
    first = model.read_bytes()
    train_network(toy.settings(folder))
    assert "already trained" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"seed was 0, now 1.*--overwrite"):
        train_network(toy.settings(folder, seed=1))
    toy.write_pairs(folder, seed=5)
    with pytest.raises(InputError, match="data_checksum changed"):
        train_network(toy.settings(folder))
    # A new run that fails before its first save destroys nothing.
    disturbed(toy.settings(folder, overwrite=True), 1, interrupt, KeyboardInterrupt)
    assert model.read_bytes() == first
    train_network(toy.settings(folder, overwrite=True))
    assert model.read_bytes() != first


def test_the_advice_after_an_interruption_does_not_start_the_run_again(folder):
    error = disturbed(toy.settings(folder, save_every=1, overwrite=True), 2, interrupt, KeyboardInterrupt)
    assert "the same command without --overwrite resumes" in error.__notes__[0]


def test_a_run_never_replaces_the_weights_that_it_starts_from(folder):
    train_network(toy.settings(folder))
    first = (folder / "run" / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="which it starts from"):
        train_network(toy.settings(folder, init=folder / "run", overwrite=True))
    assert (folder / "run" / "model.safetensors").read_bytes() == first


def test_an_unfinished_run_keeps_its_values_for_options_that_are_not_given(folder, capsys):
    own = {"seed": 3, "flips": "all", "normalization": "unit", "resize": (24,)}
    train_network(toy.settings(folder, out=folder / "whole", save_every=2, **own))
    disturbed(toy.settings(folder, save_every=2, **own), 3, interrupt, KeyboardInterrupt)
    with pytest.raises(InputError, match="seed was 3, now 0"):
        train_network(toy.settings(folder, seed=0))
    train_network(toy.settings(folder, save_every=2))
    assert "--seed 3" in capsys.readouterr().err
    assert_same_run(folder / "whole", folder / "run")
    train_network(toy.settings(folder))
    assert "already trained" in capsys.readouterr().err
    # Of a finished run, leaving out an option that was given asks for another network.
    with pytest.raises(InputError, match="seed was 3, now 0"):
        train_network(toy.settings(folder, out=folder / "whole"))


def test_a_changed_default_does_not_make_a_finished_run_another_one(folder, capsys):
    train_network(toy.settings(folder))
    record = json.loads((folder / "run/train.json").read_text())
    record["identity"]["weight_decay"] = 0.5
    (folder / "run/train.json").write_text(json.dumps(record))
    train_network(toy.settings(folder))
    assert "already trained" in capsys.readouterr().err


def test_a_folder_never_names_the_code_to_run(folder):
    disturbed(toy.settings(folder, save_every=1), 2, interrupt, KeyboardInterrupt)
    record = TrainingFolder(folder / "run").read_record()
    assert record.identity["model_factory"] == toy.factory("network")
    assert resumed_options(toy.settings(folder, model_factory=None), record.identity).model_factory is None


@pytest.mark.parametrize("name", ["model.safetensors", "history.csv"])
def test_resuming_keeps_a_file_that_was_changed(folder, name):
    disturbed(toy.settings(folder, save_every=1), 3, interrupt, KeyboardInterrupt)
    (folder / "run" / name).write_text("mine")
    with pytest.raises(InputError, match=rf"{name} has changed.*--overwrite"):
        train_network(toy.settings(folder))
    assert (folder / "run" / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["model.safetensors", "history.csv", "state.safetensors"])
def test_a_stop_between_the_files_of_a_save_resumes(folder, monkeypatch, name):
    def replace(source, target, original=Path.replace):
        if target == folder / "run" / name:
            raise KeyboardInterrupt
        return original(source, target)

    train_network(toy.settings(folder, out=folder / "whole", save_every=1))
    with monkeypatch.context() as patch:
        run = toy.settings(folder, save_every=1)
        disturbed(run, 3, lambda _: patch.setattr(Path, "replace", replace), KeyboardInterrupt)
    train_network(run)
    assert_same_run(folder / "whole", folder / "run")


def test_a_model_from_elsewhere_is_not_overwritten(folder):
    (folder / "run").mkdir()
    (folder / "run" / "model.safetensors").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        train_network(toy.settings(folder))
    assert (folder / "run" / "model.safetensors").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("state.safetensors", "cut", r"state\.safetensors is damaged"),
        ("train.json", "[", r"train\.json is damaged"),
        ("train.json", json.dumps({"format_version": 99}), "upgrade"),
    ],
)
def test_damaged_state_is_named(folder, name, content, message):
    run = toy.settings(folder, save_every=1)
    disturbed(run, 2, interrupt, KeyboardInterrupt)
    (folder / "run" / name).write_text(content)
    with pytest.raises(InputError, match=message):
        train_network(run)


def test_a_folder_in_use_is_refused(folder):
    with TrainingFolder(folder / "run").locked(), pytest.raises(InputError, match="another run"):
        train_network(toy.settings(folder))


@pytest.mark.parametrize("failing", [(History, "write_table"), (TrainingFolder, "write_state")])
def test_the_old_run_stays_whole_until_the_new_one_has_a_whole_save(folder, monkeypatch, failing):
    def files():
        return {path.name: path.read_bytes() for path in (folder / "run").iterdir()}

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    disturbed(toy.settings(folder, save_every=1), 3, interrupt, KeyboardInterrupt)
    before = files()
    monkeypatch.setattr(*failing, full)
    with pytest.raises(OSError, match="No space"):
        train_network(toy.settings(folder, save_every=1, seed=1, overwrite=True))
    assert files() == before
