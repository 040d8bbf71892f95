"""The README's quick start and docs/commands.md are true of the code."""

import json
import re
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch

from seg_uncertainty.cli import main
from seg_uncertainty.cli.commands import COMMANDS
from seg_uncertainty.cli.flags import build_parser
from seg_uncertainty.core.settings.model import NetworkSettings
from seg_uncertainty.core.settings.run import SamplingSettings
from tests.manual import examples, read_page, run_commands
from tests.training.toy import write_pairs

README, PAGE = read_page("README.md"), read_page("docs/commands.md")
# Only the training is cut short, and it downloads nothing.
SHORT = {"train": ["--steps=2", "--batch-size=2", "--encoder=tu-test_resnet", "--no-pretrained"]}


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(("train", "val", "test", "new")):
        write_pairs(Path("data"), seed=seed)
        Path("data/images").rename(f"data/{split}")
        Path("data/masks").rename(f"data/{split}_masks")
    Path("classes.csv").write_text("id,name\n0,background\n1,road\n2,building\n")


def run_of(folder):
    assert Path(folder, "report.html").is_file()
    return json.loads(Path(folder, "run.json").read_text(encoding="utf-8"))


@pytest.mark.slow
def test_the_quick_start_runs(users_files):
    import segmentation_models_pytorch as smp

    model = smp.Unet("resnet18", encoder_weights=None, classes=3)
    torch.save(model.state_dict(), "unet.pt")
    names = {"model": model, "images": torch.rand(2, 3, 32, 40)}
    for language, code in examples(README):
        if language == "bash":
            run_commands(code, SHORT)
        elif language == "python":
            exec(code, names)

    assert run_of("results/test")["images"] == 2 and Path("results/test/metrics.json").is_file()
    assert run_of("results/new")["style"]["map"] == "error_probability"
    assert np.load("results/mine/maps/0.npz")["variance"].max() > 0
    assert names["labels"].shape == names["variance"].shape == (2, 32, 40)


@pytest.mark.slow
def test_the_typical_sequence_and_the_config_run(users_files):
    _, (_, sequence), (_, config) = examples(PAGE)
    run_commands(sequence, SHORT)
    assert run_of("results/test")["ranked_by"] == run_of("results/new")["style"]["map"] == "error_probability"

    shutil.rmtree("results")
    for member in ("run_a", "run_b"):
        shutil.copytree("run", member)
    for mask in list(Path("data/test_masks").iterdir()):
        mask.rename(mask.with_stem(f"{mask.stem}_mask"))
    Path("my.yaml").write_text(config)
    assert main(["evaluate", "--config", "my.yaml"]) == 0
    run = run_of("results/test")
    assert (run["images"], len(run["checkpoint_sha256"]), run["settings"]["flips"]) == (2, 2, True)


def test_the_synopsis_has_every_command_and_only_their_flags():
    lines = {line.split()[1]: line for line in examples(PAGE)[0][1].splitlines()}
    assert list(lines) == list(COMMANDS)
    for name, line in lines.items():
        known = build_parser(COMMANDS[name], name)._option_string_actions
        assert [flag for flag in re.findall(r"--[\w-]+", line) if flag not in known] == []


def test_every_sampling_flag_is_listed():
    names = {field.name for field in fields(SamplingSettings)} - {f.name for f in fields(NetworkSettings)}
    assert [name for name in names if not re.search(f"`--(no-)?{name.replace('_', '-')}[ `]", PAGE)] == []
