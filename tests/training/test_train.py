import math
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score, log_loss

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, ModelError, SegUncertaintyWarning
from seg_uncertainty.models.dropout import added_dropout
from seg_uncertainty.training.dataset import measure_split, open_dataset
from seg_uncertainty.training.loop import one_cycle
from seg_uncertainty.training.train import train_network
from tests.training import toy


@pytest.fixture
def folder(tmp_path):
    toy.write_pairs(tmp_path)
    toy.write_pairs(tmp_path / "val", seed=1)
    return tmp_path


def test_a_run_learns_and_its_checkpoint_can_be_sampled(folder):
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    train_network(toy.validated(folder, steps=30, save_every=15))
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert (np.random.get_state()[1] == before[2]).all()
    figures = toy.history(folder / "run")
    assert (len(figures["loss"]), len(figures["val_miou"])) == (30, 2)
    assert figures["val_miou"][-1] > 0.9
    names = {path.name for path in (folder / "run").glob("[!.]*")}
    assert names == {"model.safetensors", "history.csv", "loss.png", "train.json"}
    checkpoint = su.load_checkpoint(folder / "run", toy.network(3, 3))
    with Image.open(folder / "val/images/0.png") as image:
        evaluator = su.EpistemicEvaluator(checkpoint.model, samples=4, backend="einsum", plan=False)
        assert evaluator.predict(checkpoint.preprocess(image)).variance.max() > 0


def test_validation_equals_scikit_learn_and_leaves_absent_classes_out(folder):
    with Image.open(folder / "val/masks/0.png") as file:
        mask = np.array(file)
    mask[:9] = 255
    Image.fromarray(mask).save(folder / "val/masks/0.png")
    with pytest.warns(SegUncertaintyWarning, match="never show class_3"):
        train_network(toy.validated(folder, classes="4", ignore=255, steps=20, class_weights="none"))
    checkpoint, truths, probs = su.load_checkpoint(folder / "run", toy.network(4, 3)), [], []
    for name in ("0.png", "1.png"):
        with (
            Image.open(folder / "val/images" / name) as image,
            Image.open(folder / "val/masks" / name) as mask,
        ):
            # Padded to the network's stride, as in prediction.
            padded = torch.nn.functional.pad(checkpoint.preprocess(image), (0, 24, 0, 0), mode="replicate")
            logits, known = checkpoint.model(padded)[0, :, :, :40].detach(), np.asarray(mask) != 255
            truths.append(np.asarray(mask)[known])
            probs.append(logits.double().softmax(0).numpy()[:, known].T)
    truth, prob, figures = np.concatenate(truths), np.concatenate(probs), toy.history(folder / "run")
    assert 3 not in prob.argmax(1)
    assert figures["val_miou"] == pytest.approx([jaccard_score(truth, prob.argmax(1), average="macro")], 1e-4)
    assert figures["val_loss"] == pytest.approx([log_loss(truth, prob, labels=range(4))], 1e-4)


def test_a_network_of_one_size_is_validated_at_that_size(folder):
    recipe = {"model_factory": toy.factory("of_one_size"), "in_channels": 3}
    with pytest.raises(ModelError, match="check --crop"):
        train_network(toy.validated(folder, crop=(24,), **recipe))
    train_network(toy.validated(folder, steps=15, **recipe))
    assert toy.history(folder / "run")["val_miou"][-1] > 0.6


def test_one_pair_smaller_than_the_crop_trains(tmp_path):
    toy.write_pairs(tmp_path, count=1, shape=(17, 23), seed=3)
    train_network(toy.settings(tmp_path, crop=(32,), steps=20))
    losses = toy.history(tmp_path / "run")["loss"]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(("name", "classes"), [("with_softmax", 3), ("one_logit", 2)])
def test_probabilities_and_one_logit_train(tmp_path, name, classes):
    toy.write_pairs(tmp_path, classes=classes)
    train_network(toy.settings(tmp_path, model_factory=toy.factory(name), classes=str(classes), steps=40))
    # A second softmax could not take the loss below 0.3.
    assert toy.history(tmp_path / "run")["loss"][-1] < 0.2


@pytest.mark.parametrize(
    ("name", "changes", "rates"),
    [("network", {}, [0.2]), ("network", {"dropout": 0.0}, []), ("with_own_dropout", {}, [])],
)
def test_dropout_is_added_where_there_is_none(folder, name, changes, rates):
    train_network(toy.settings(folder, model_factory=toy.factory(name), steps=1, **changes))
    model = su.load_checkpoint(folder / "run", getattr(toy, name)(3, 3)).model
    assert [entry["p"] for entry in added_dropout(model)] == rates


def test_the_survey_equals_numpy(tmp_path):
    rng = np.random.default_rng(0)
    images = [rng.integers(60000, 60100, (9, side), np.uint16) for side in (7, 20)]
    masks = [rng.integers(count, size=image.shape, dtype=np.uint8) for count, image in enumerate(images, 2)]
    for index, pair in enumerate(zip(images, masks, strict=True)):
        toy.save_pair(tmp_path, str(index), *pair)
    classes = ClassTable.of(3)
    statistics = measure_split(open_dataset(toy.settings(tmp_path), classes, None).train, classes, 1, 2)
    pixels, scaling = np.hstack(images), statistics.standardization(1.0)
    assert (*scaling.mean, *scaling.std) == pytest.approx((pixels.mean(), pixels.std()), rel=1e-9)
    assert statistics.pixels.tolist() == np.bincount(np.hstack(masks).ravel()).tolist()
    assert statistics.pixels_where_present.tolist() == [243, 243, 180]
    for label, rows in statistics.anchors.items():
        assert {masks[index][y, x] for index, y, x in rows} == {label}


@pytest.mark.parametrize("steps", [1, 2, 700])
def test_the_schedule_rises_to_its_peak_and_falls(steps):
    shares = [one_cycle(step, steps) for step in range(steps)]
    peak = shares.index(1)
    assert min(shares) > 0 and peak == math.ceil(0.15 * steps) - 1
    assert shares[:peak] == sorted(shares[:peak]) and shares[peak:] == sorted(shares[peak:], reverse=True)


def test_bf16_is_chosen_only_where_the_hardware_has_it(folder, monkeypatch, capsys):
    monkeypatch.setattr("seg_uncertainty.core.hardware.computes_natively", lambda *_: False)
    train_network(toy.settings(folder, precision="auto", steps=1))
    assert "in fp32" in capsys.readouterr().err
    with pytest.warns(SegUncertaintyWarning, match="no bf16 arithmetic"):
        train_network(toy.settings(folder, precision="bf16", steps=1, overwrite=True))
    assert "in bf16" in capsys.readouterr().err


def test_copies_of_training_images_do_not_count_in_validation(folder):
    train_network(toy.validated(folder, out=folder / "clean"))
    for kind in ("images", "masks"):
        shutil.copy(folder / kind / "0.png", folder / "val" / kind / "copy.png")
    with pytest.warns(SegUncertaintyWarning, match="1 validation image also in training"):
        train_network(toy.validated(folder))
    assert toy.history(folder / "run") == toy.history(folder / "clean")


@pytest.mark.parametrize("axis", [0, 1])
def test_classes_that_differ_only_by_their_side_are_learnt(tmp_path, axis):
    """Brightness rises towards the middle, so the first class's slope is the mirror image of the second's."""
    place = np.indices((32, 32))[axis]
    mask = (place >= 16).astype(np.uint8)
    image = (255 - 16 * np.abs(place - 15.5)).astype(np.uint8)
    toy.save_pair(tmp_path, "a", image, mask)
    train_network(toy.settings(tmp_path, classes="2", steps=60, dropout=0.0, scale=(1, 1), brightness=0))
    checkpoint = su.load_checkpoint(tmp_path / "run", toy.network(2, 1))
    assert (checkpoint.model(checkpoint.preprocess(image)).argmax(1)[0].numpy() == mask).mean() > 0.85


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classes": None}, "add --classes"),
        ({"model_factory": toy.factory("one_logit")}, "predicts 2 classes, and --classes lists 3"),
        ({"model_factory": toy.factory("network_3d")}, "is not a volume"),
        ({"mean": [0.5, 0.5]}, "is for 2 channels"),
        ({"crop": (1,), "batch_size": 1}, "--batch-size of 2 or more"),
        ({"steps": 0}, "steps must be"),
        ({"learning_rate": math.nan}, "learning_rate must be"),
        ({"scale": (2.0, 1.0)}, "scale must be the least"),
        ({"prior": "mixture"}, "needs --method bayes-by-backprop"),
        ({"optimizer": "sgd", "method": "bayes-by-backprop"}, "use adamw"),
    ],
)
def test_bad_settings_name_their_fix(folder, changes, message):
    with pytest.raises((InputError, ModelError), match=message):
        train_network(toy.settings(folder, **changes))
    assert not (folder / "run").exists()


@pytest.mark.parametrize("split", ["", "val"])
def test_a_bad_file_is_named_before_the_first_step(folder, split, capsys):
    path = folder / split / "images" / "1.png"
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"1\.png"):
        train_network(toy.validated(folder))
    assert "training on" not in capsys.readouterr().err


def test_wholly_void_masks_train_only_beside_labelled_ones(folder):
    void = Image.fromarray(np.full((32, 40), 255, np.uint8))
    void.save(folder / "masks/0.png")
    train_network(toy.settings(folder, ignore=255, batch_size=1, balanced_crops=0.0))
    losses = toy.history(folder / "run")["loss"]
    assert losses.count(0) == 2 and np.isfinite(losses).all()
    void.save(folder / "masks/1.png")
    with pytest.raises(InputError, match="are all void"):
        train_network(toy.settings(folder, ignore=255, overwrite=True))


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["dropout", "bayes-by-backprop"])
def test_training_on_cuda(folder, method):
    before = torch.cuda.get_rng_state()
    train_network(
        toy.validated(folder, device="cuda", precision="auto", method=method, steps=30, save_every=15)
    )
    assert toy.history(folder / "run")["val_miou"][-1] > 0.9
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_masks_of_pixels_without_classes_are_a_usage_error(tmp_path):
    toy.write_pairs(tmp_path, count=1)
    words = ["--images", tmp_path / "images", "--masks", tmp_path / "masks", "--out", tmp_path / "run"]
    assert main(["train", *words]) == 2


def test_frozen_batch_norm_keeps_its_statistics_and_learns_its_scale(folder):
    train_network(toy.settings(folder, freeze_batch_norm=True, save_every=2, match_areas=False))
    layer = su.load_checkpoint(folder / "run", toy.network(3, 3)).model[1]
    assert not layer.running_mean.any() and (layer.running_var == 1).all()
    assert (layer.weight != 1).any()


def test_the_first_weights_are_averaged_back_in(folder):
    train_network(toy.settings(folder))
    for out, share in (("free", None), ("held", 0.25)):
        train_network(toy.settings(folder, init=folder / "run", keep_init=share, out=folder / out))
    first, free, held = (
        su.load_checkpoint(folder / out, toy.network(3, 3)).model.state_dict()
        for out in ("run", "free", "held")
    )
    for name in (name for name in first if first[name].is_floating_point()):
        assert not torch.equal(first[name], free[name])
        torch.testing.assert_close(held[name], 0.25 * first[name] + 0.75 * free[name])
