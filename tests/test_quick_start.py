"""docs/photos.md and docs/commands.md are true of the code."""

import json
import re
import shutil
from pathlib import Path

import pytest

from seg_uncertainty.cli import COMMANDS, main
from seg_uncertainty.cli.flags import build_parser
from tests.manual import examples, read_page, run_commands
from tests.training.toy import write_pairs

PAGE = read_page("docs/commands.md")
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
def test_the_commands_for_photos_and_the_config_run(users_files):
    run_commands(examples(read_page("docs/photos.md"))[0][1], SHORT)
    assert run_of("results")["ranked_by"] == run_of("results")["style"]["map"] == "error_probability"

    shutil.rmtree("results")
    for member in ("run_a", "run_b"):
        shutil.copytree("run", member)
    for mask in list(Path("data/test_masks").iterdir()):
        mask.rename(mask.with_stem(f"{mask.stem}_mask"))
    Path("my.yaml").write_text(examples(PAGE)[1][1])
    assert main(["evaluate", "--config", "my.yaml"]) == 0
    run = run_of("results/test")
    assert (run["images"], len(run["checkpoint_sha256"]), run["settings"]["flips"]) == (2, 2, "horizontal")


def test_the_synopsis_has_every_command_and_only_their_flags():
    lines = {line.split()[1]: line for line in examples(PAGE)[0][1].splitlines()}
    assert list(lines) == list(COMMANDS)
    for name, line in lines.items():
        known = build_parser(COMMANDS[name], name)._option_string_actions
        assert [flag for flag in re.findall(r"--[\w-]+", line) if flag not in known] == []
