"""Fine-tuning, Bayes by Backprop, the noise head, and the networks that we build."""

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
from safetensors.torch import load_file

import seg_uncertainty as su
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.normalization import PRESETS
from seg_uncertainty.models.bayesian import bayesian_spec
from seg_uncertainty.models.dropout import added_dropout
from seg_uncertainty.training.train import train_network
from tests.training import toy

BAYES = {"method": "bayes-by-backprop"}


@pytest.fixture
def folder(tmp_path):
    toy.write_pairs(tmp_path)
    toy.write_pairs(tmp_path / "val", seed=1)
    return tmp_path


def save(model, folder, classes=("red", "green", "blue")):
    su.save_checkpoint(
        model, folder / "first.safetensors", classes=classes, normalization="unit", ignore_index=9
    )
    return folder / "first.safetensors"


def test_init_keeps_the_weights_classes_scaling_and_dropout(folder):
    model = su.add_dropout(toy.network(3, 3), 0.3, kind="channel")
    train_network(
        toy.settings(folder, init=save(model, folder), classes="blue,red,green", learning_rate=1e-6)
    )
    tuned = su.load_checkpoint(folder / "run", toy.network(3, 3))
    assert (tuned.classes.names, tuned.classes.ids) == (("red", "green", "blue"), (1, 2, 0))
    assert (tuned.normalization, tuned.ignore_index) == (PRESETS["unit"], 9)
    assert added_dropout(tuned.model) == added_dropout(model)
    assert 0 < (tuned.model[0].weight - model[0].weight).abs().max() < 1e-4


def test_init_takes_a_bare_state_dict_and_notices_another(folder):
    path = folder / "weights.pt"
    torch.save(toy.network(3, 3).state_dict(), path)
    run = toy.settings(folder, init=path, in_channels=3, normalization="unit", add_dropout=0.1)
    train_network(run)
    assert added_dropout(su.load_checkpoint(folder / "run", toy.network(3, 3)).model)[0]["p"] == 0.1
    torch.save(toy.network(3, 3).state_dict(), path)
    with pytest.raises(InputError, match="init_checksum changed"):
        train_network(run)


def test_init_on_other_classes_renews_only_the_classifier(folder):
    model = smp.Unet("tu-test_resnet", 3, None, decoder_channels=(8, 8, 8), classes=7)
    train_network(
        toy.settings(folder, init=save(model, folder, 7), model_factory=None, learning_rate=1e-6, steps=1)
    )
    tuned = su.load_checkpoint(folder / "run")
    assert len(tuned.classes) == tuned.model.segmentation_head[0].out_channels == 3
    first, second = (next(net.decoder.parameters()) for net in (model, tuned.model))
    assert (first - second).abs().max() < 1e-4


def test_bayes_by_backprop_logs_the_likelihood_and_the_kl_apart(folder):
    train_network(toy.validated(folder, steps=40, kl_temperature=0.5, **BAYES))
    figures = toy.history(folder / "run")
    expected = np.add(figures["likelihood"], 0.5 * np.divide(figures["kl"], 2 * 32 * 40))
    assert figures["loss"] == pytest.approx(expected, rel=1e-4)
    assert figures["val_miou"][-1] > 0.9
    assert figures["median_sigma"][-1] > 1.1 * figures["median_sigma"][0]
    model = su.load_checkpoint(folder / "run", toy.network(3, 3)).model
    assert su.kl_divergence(model).item() == pytest.approx(figures["kl"][-1], rel=0.01)
    assert not added_dropout(model)


def test_bayesian_fine_tuning_drops_dropout_and_spares_the_posterior_from_decay(folder):
    model = su.add_dropout(toy.network(3, 3))
    recipe = {"bayesian_layers": ("3",), "learning_rate": 1e-4, "weight_decay": 1000.0, "steps": 1}
    train_network(toy.settings(folder, init=save(model, folder), **recipe, **BAYES))
    tuned = su.load_checkpoint(folder / "run", toy.network(3, 3)).model
    assert not added_dropout(tuned) and bayesian_spec(tuned)["groups"][0]["layers"] == ["3"]
    assert torch.allclose(tuned[3].weight, model[3].weight, atol=2e-4)
    assert torch.allclose(tuned[0].weight, 0.9 * model[0].weight, atol=2e-4)


def test_a_bayesian_checkpoint_keeps_its_spreads_when_tuned_again(folder):
    init = save(su.make_bayesian(toy.network(3, 3), "3", sigma_share=0.5), folder)
    train_network(toy.settings(folder, init=init, rho_learning_rate=0.0, **BAYES))
    before, after = load_file(init), load_file(folder / "run" / "model.safetensors")
    assert before.keys() == after.keys() and torch.equal(before["3.weight_rho"], after["3.weight_rho"])


def test_the_noise_head_is_trained(folder):
    train_network(toy.validated(folder, noise_head=True, steps=30))
    assert toy.history(folder / "run")["val_miou"][-1] > 0.9
    model = su.load_checkpoint(folder / "run", toy.network(3, 3)).model
    # It starts at the same value everywhere.
    assert model(torch.rand(1, 3, 8, 8))["log_variance"].std() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["segnet", "segnet-basic"])
def test_both_segnets_fit_a_few_images(tmp_path, name):
    toy.write_pairs(tmp_path, shape=(40, 40))
    recipe = {"model": name, "model_factory": None, "pretrained": False, "learning_rate": 0.002}
    still = {"crop": (64,), "scale": (1.0, 1.0), "flips": "none", "brightness": 0.0}
    train_network(toy.settings(tmp_path, steps=60, precision="auto", **recipe, **still))
    pairs = {"images": tmp_path / "images", "masks": tmp_path / "masks"}
    scored = su.evaluate(checkpoint=tmp_path / "run", one_pass=True, **pairs, out=tmp_path / "scored")
    assert scored.metrics["miou"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unet", "fpn", "deeplabv3plus", "lraspp_mobilenet_v3_large"])
def test_built_in_networks_train_at_an_odd_crop_and_load_from_the_file_alone(folder, name):
    recipe = {"model": name, "model_factory": None, "pretrained": False, "learning_rate": 0.002}
    train_network(toy.validated(folder, steps=2, crop=(50, 70), **recipe))
    assert {entry["p"] for entry in added_dropout(su.load_checkpoint(folder / "run").model)} == {0.5}


@pytest.mark.slow
def test_a_batch_of_one_through_deeplab_says_what_it_needs(folder):
    recipe = {"model": "deeplabv3plus", "model_factory": None, "pretrained": False}
    with pytest.raises(ModelError, match="--batch-size of 2"):
        train_network(toy.settings(folder, crop=(64,), batch_size=1, **recipe))
