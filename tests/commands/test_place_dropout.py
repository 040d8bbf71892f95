"""`place-dropout`, from the command line and from Python."""

import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch

import seg_uncertainty as su
from seg_uncertainty.checkpoints.file import CheckpointFile
from seg_uncertainty.cli import main
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.models.dropout import added_dropout
from tests.training import toy

pytestmark = pytest.mark.filterwarnings("ignore:no placement surely")
DATA = ["--images", "images", "--masks", "masks"]
FOREIGN = ["--checkpoint", "weights.pt", "--model-factory", toy.factory("network"), "--classes", "3"]
FOREIGN += ["--in-channels", "3", "--normalization", "per-image"]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.write_pairs(tmp_path, count=3)
    torch.manual_seed(0)
    torch.save((network := toy.network(3, 3)).state_dict(), "weights.pt")
    return network


def test_foreign_weights_become_a_checkpoint_that_predicts_with_the_printed_flags(model, tmp_path, capsys):
    assert main(["place-dropout", *FOREIGN, *DATA, "--size-multiple", "8", "--out", "my placed"]) == 0
    *tables, chosen, advice = capsys.readouterr().out.splitlines()
    assert sum(line.endswith("0.2 after 2 (default)") for line in tables) == 3
    [entry] = CheckpointFile.read("my placed").metadata.blueprint.dropout
    assert chosen.startswith(f"Chose dropout: {entry['p']:g} ") and chosen.endswith(f"after {entry['site']}")
    flags = shlex.split(advice)[4:]
    assert flags[-2:] == ["--size-multiple", "8"]
    assert main(["predict", *flags, "--images", "images/0.png", "--out", "mapped"]) == 0
    assert su.open_results("mapped").map("0", "variance").max() > 0

    data = {"images": "images", "masks": "masks", "normalization": "per-image", "size_multiple": 8}
    placed = su.place_dropout(model=model, **data, out="live")
    assert added_dropout(placed.model) == [entry] and not added_dropout(model) and model.training


def test_all_but_the_dropout_is_kept_and_a_bad_file_is_named(model, tmp_path, capsys):
    classes = ClassTable(("a", "b", "c"), (0, 1, 2), ((1, 2, 3), (4, 5, 6), (7, 8, 9)))
    stored = {"ignore_index": 9, "bgr": True, "resize": (32, 64), "output_key": 0}
    su.save_checkpoint(
        su.add_dropout(model, 0.1), "ours", classes=classes, normalization="imagenet", **stored
    )
    (tmp_path / "images/1.png").write_bytes((tmp_path / "images/1.png").read_bytes()[:200])
    flags = ["--checkpoint", "ours", "--model-factory", toy.factory("network"), "--no-plan"]
    assert main(["place-dropout", *flags, *DATA, "--out", "placed"]) == 3
    printed = capsys.readouterr()
    assert "1.png" in printed.err and "0.1 after 2 (as given)" in printed.out
    before, after = map(CheckpointFile.read, ("ours", "placed"))
    assert replace(after.metadata, blueprint=before.metadata.blueprint) == before.metadata
    torch.testing.assert_close(after.tensors, before.tensors, rtol=0, atol=0)


@pytest.mark.parametrize("out", ["weights.pt", "images/0.png", "images"])
def test_nothing_is_overwritten(model, tmp_path, capsys, out):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert main(["place-dropout", *FOREIGN, *DATA, "--out", out]) == 1
    assert "--out" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_what_cannot_be_compared_is_refused(model, tmp_path):
    data = {"images": "images", "masks": "masks", "normalization": "unit", "out": "placed"}
    with pytest.raises(su.SegUncertaintyError, match=r"errors in 1 of the 1 scored crops.*--tile"):
        su.place_dropout(model=model, **data | {"images": "images/0.png", "masks": "masks/0.png"})
    with pytest.raises(su.SegUncertaintyError, match="no hidden layer"):
        su.place_dropout(model=torch.nn.Conv2d(3, 3, 1), **data)
    model[0].weight.data.fill_(torch.nan)
    with pytest.raises(su.SegUncertaintyError, match="NaN"):
        su.place_dropout(model=model, **data)
    assert not (tmp_path / "placed").exists()


def test_a_3d_network(tmp_path):
    import nibabel

    labels = toy.blocks(np.random.default_rng(0), (16, 16, 24), side=4)
    for name, values in (("scan.nii", labels / np.float32(2)), ("mask.nii", labels)):
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), tmp_path / name)
    torch.manual_seed(0)
    data = {"images": tmp_path / "scan.nii", "masks": tmp_path / "mask.nii", "out": tmp_path / "placed"}
    su.place_dropout(model=toy.network_3d(3, 1), **data, tile=16, size_multiple=8, normalization="unit")
    placed = su.load_checkpoint(data["out"], model=toy.network_3d(3, 1))
    assert (
        su.EpistemicEvaluator(placed.model, samples=8).predict(torch.rand(1, 1, 8, 8, 8)).variance.max() > 0
    )
