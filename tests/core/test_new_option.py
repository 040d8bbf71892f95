"""An option is declared once: CONTRIBUTING.md's example reaches every way in, and editors know keywords."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.manual import ROOT, examples, read_page

PROGRAM = """
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import main

Path("nets.py").write_text("import torch\\ndef net(): return torch.nn.Conv2d(3, 2, 1)")
torch.manual_seed(0)
model = torch.nn.Conv2d(3, 2, 1)
torch.save(model.state_dict(), "net.pt")
pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
Image.fromarray(pixels).save("a.png")
image = torch.from_numpy(pixels / np.float32(255)).movedim(-1, 0)[None]
expected = model(3 * image).softmax(dim=1).amax(dim=1)[0].detach()

keywords = {"checkpoint": "net.pt", "model_factory": "nets.py:net", "images": "a.png"}
keywords["normalization"] = "unit"
flags = ["predict", "--one-pass"]
flags += [f"--{name.replace('_', '-')}={value}" for name, value in keywords.items()]
Path("gain.yaml").write_text("Gain: 3")
assert main([*flags, "--gain", "3", "--out", "flag"]) == 0
assert main([*flags, "--config", "gain.yaml", "--out", "config"]) == 0
su.predict(**keywords, one_pass=True, gain=3, out="keyword")
for results in map(su.open_results, ["flag", "config", "keyword"]):
    assert results.run["identity"]["gain"] == 3
    np.testing.assert_allclose(results.map("a", "confidence"), expected, rtol=1e-3)
evaluator = su.EpistemicEvaluator(model, one_pass=True, gain=3)
torch.testing.assert_close(evaluator.predict(image).confidence[0], expected)

assert main([*flags, "--gain", "0", "--out", "none"]) == 2
with pytest.raises(su.SegUncertaintyError, match="gain was 3.0, now 2.0"):
    su.predict(**keywords, one_pass=True, gain=2, out="keyword")
with pytest.raises(su.SegUncertaintyError, match="leave out --gain"):
    su.predict(probabilities="saved", images="a.png", gain=3, out="none")
"""

CALLS = """
import torch

import seg_uncertainty as su

results = su.predict(checkpoint="run", images="images", out="out", flips=True, tile=256, classes=["a", "b"])
su.select(results, count=2, out="next")
su.EpistemicEvaluator(torch.nn.Identity(), samples=4)
su.predict(checkpoint="run", images="images", out="mapped", sample=4)  # type: ignore[call-arg]
su.predict(checkpoint="run", images="images", out="mapped", samples="many")  # type: ignore[arg-type]
su.evaluate(checkpoint="run", images="images", out="scored")  # type: ignore[call-arg]
su.EpistemicEvaluator(torch.nn.Identity(), sample=4)  # type: ignore[call-arg]
"""


def apply(diff, package):
    for change in diff.split("--- ")[1:]:
        name, context, added = change.splitlines()
        text, line = (package / name).read_text(), context[1:] + "\n"
        assert text.count(line) == 1
        (package / name).write_text(text.replace(line, line + added[1:] + "\n"))


@pytest.mark.slow
def test_an_option_reaches_the_flag_the_config_the_keyword_and_the_identity(tmp_path):
    package = shutil.copytree(ROOT / "seg_uncertainty", tmp_path / "seg_uncertainty")
    [diff] = [code for language, code in examples(read_page("CONTRIBUTING.md")) if language == "diff"]
    apply(diff, package)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


@pytest.mark.slow
def test_a_type_checker_knows_the_keywords(tmp_path):
    """The project's settings make an ignore that is not needed an error, so each wrong call must be seen."""
    (tmp_path / "calls.py").write_text(CALLS)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "calls.py"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
