"""The README is true of the code and of the manual."""

import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.second_opinion import probe
from tests.manual import ROOT, examples, read_page, run_commands
from tests.second_opinion.encoders import tiny_encoder
from tests.training.toy import write_pairs

README = read_page("README.md")


@pytest.mark.slow
def test_every_example_runs(tmp_path, monkeypatch):
    import segmentation_models_pytorch as smp

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(probe, "_STEPS", (20, 20))
    for seed, (split, count) in enumerate({"train": 4, "val": 9, "new": 2}.items()):
        write_pairs(Path("data"), count, seed=seed)
        Path("data/images").rename(f"data/{split}")
        Path("data/masks").rename(f"data/{split}_masks")
        Path("probs", split).mkdir(parents=True)
        for image in Path("data", split).iterdir():
            np.save(f"probs/{split}/{image.stem}.npy", np.asarray(Image.open(image), np.float32) / 50 - 2)
    names = {"model": smp.Unet("resnet18", encoder_weights=None, classes=3)}
    torch.save(names["model"].state_dict(), "unet.pt")
    encoder = ["--opinion-model", str(tiny_encoder(tmp_path / "encoder"))]
    for language, code in examples(README):
        if language == "python":
            exec(code, names)
        for line in code.replace("\\\n", " ").splitlines() if language == "bash" else ():
            if " assess " in line:  # the masks answer for the person
                su.assess("check", masks="data/new_masks")
                Path("check/answers.csv").rename("answers.csv")
            more = {"audit": encoder, "adapt": [*encoder, "--steps", "2"]}
            run_commands(f"{line} {shlex.join(encoder)}" if "--second-opinion" in line else line, more)

    shown = {
        "results": "disagreement",
        "live": "entropy",
        "sampled": "variance",
        "from-saved": "error_probability",
    }
    for folder, map in shown.items():
        results = su.open_results(folder)
        assert results.run["style"]["map"] == map and len(results.images) == 2
        assert Path(folder, "report.html").is_file()
    assert su.open_results("from-saved").estimate["calibration_images"] == 9
    assert Path("check/assessment.html").is_file() and Path("adapted/weights/unet.pt").is_file()
    assert Path("audit/report.html").is_file() and Path("to-fix/cvat.zip").is_file()


def test_the_make_targets_start_the_demo_and_the_tests():
    (targets,) = (code for language, code in examples(README) if language == "sh")
    for line, expected in zip(targets.splitlines(), ("seg-uncertainty demo", "pytest"), strict=True):
        assert expected in subprocess.check_output([*line.split()[:2], "--dry-run"], cwd=ROOT, text=True)


def test_the_extras_are_those_for_users():
    extras = tomllib.loads(read_page("pyproject.toml"))["project"]["optional-dependencies"]
    assert set(re.findall(r"^\| `(\w+)` \|", README, re.MULTILINE)) == extras.keys() - {"dev", "peers"}


def test_each_figure_stands_on_the_page_that_it_links_to():
    rows = re.findall(r"^\| \[.*?\]\((docs/[\w-]+\.md)#[\w-]+\)[^|]*\|(.*)", README, re.MULTILINE)
    assert len(rows) >= 4
    for page, cells in rows:
        figures = re.findall(r"\d+\.\d+", cells)
        assert figures and set(figures) <= set(re.findall(r"\d+\.\d+", read_page(page))), page
