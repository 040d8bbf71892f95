"""docs/own-model.md is true of the code."""

import argparse
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.models.architectures import NAMES
from tests.manual import examples, read_page, run_commands

PAGE = read_page("docs/own-model.md")


def write_users_files():
    import segmentation_models_pytorch as smp
    import transformers
    from monai.networks.nets import UNet

    torch.manual_seed(0)
    random = np.random.default_rng(0)
    for folder, shape, levels in (("images", (37, 45, 3), 256), ("masks", (37, 45), 3)):
        Path(folder).mkdir()
        Image.fromarray(random.integers(0, levels, shape, np.uint8)).save(f"{folder}/a.png")
    Path("classes.csv").write_text("id,name\n0,road\n1,car\n2,sky\n")
    model = smp.Unet("resnet18", encoder_weights=None, classes=3)
    model.save_pretrained("saved_unet")
    torch.save(model.state_dict(), "unet.pt")
    torch.onnx.export(model.eval(), (torch.zeros(1, 3, 64, 64),), "unet.onnx", dynamo=False)
    torch.export.save(torch.export.export(model, (torch.zeros(1, 3, 64, 64),)), "unet.pt2")
    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8, 16, 20, 32], decoder_hidden_size=16
    )
    transformers.SegformerForSemanticSegmentation(config).save_pretrained("saved_segformer")
    lightning = {"epoch": 1, "state_dict": model.state_dict(prefix="model.")}
    torch.save(lightning, "last.ckpt")
    torch.save({**lightning, "hyper_parameters": argparse.FileType()}, "with_objects.ckpt")
    torch.save(UNet(2, 3, 3, (8, 16, 32), (2, 2), num_res_units=2).state_dict(), "monai.pt")


@pytest.mark.slow
def test_the_examples_run_and_every_route_gives_the_same_map(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_users_files()
    names = {}
    for language, code in examples(PAGE):
        if language == "bash":
            run_commands(code)
        elif language == "sh":  # needs CamVid or the hub
            continue
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        else:
            exec(code, names)

    expected = names["prediction"].variance[0].numpy()
    for folder in ("results", "scores", "from_folder", "from_ours"):
        np.testing.assert_allclose(
            np.load(f"{folder}/maps/a.npz")["variance"], expected, rtol=1e-3, atol=1e-5
        )
        assert Path(folder, "overlays", "a.png").is_file()
    program, onnx = (np.load(f"{folder}/maps/a.npz")["entropy"] for folder in ("from_program", "from_onnx"))
    np.testing.assert_allclose(program, onnx, atol=1e-3)
    assert su.open_results("from_transformers").labels("a").shape == expected.shape
    for folder in ("from_factory", "from_placed"):
        assert np.load(f"{folder}/maps/a.npz")["variance"].max() > 0
    assert list(su.load_checkpoint("tuned").classes) == ["road", "car", "sky"]
    with safetensors.safe_open("mine.safetensors", "pt") as file:
        stored = json.loads(file.metadata()["seg_uncertainty"])
    assert [key for key in stored if f"`{key}`" not in read_page("docs/formats.md")] == []


def test_every_model_is_listed():
    assert [name for name in NAMES if f"`{name}`" not in PAGE] == []
