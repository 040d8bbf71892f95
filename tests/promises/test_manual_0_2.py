"""A program that follows the manual of release 0.2.0 still runs. Defaults and figures may have changed.

`manual_0_2/` has that manual's command lines and code, and the release stored its names and flags.
"""

import dataclasses
import inspect
import re
import shlex
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.cli import COMMANDS, ExitStatus
from seg_uncertainty.cli.flags import parse_options, read_values
from tests.manual import ROOT
from tests.promises.examples import STORED
from tests.training.toy import write_pairs

MANUAL = Path(__file__).with_name("manual_0_2")
NAMES = (STORED / "0.2.0-runs" / "python.txt").read_text("utf-8").splitlines()
FLAGS = (STORED / "0.2.0-runs" / "commands.txt").read_text("utf-8")


def page(name):
    return (MANUAL / f"{name}.txt").read_text("utf-8")


def test_its_command_lines_are_accepted(monkeypatch):
    monkeypatch.chdir(ROOT)  # one of them names a config of ours
    for line in page("commands").splitlines():
        name, *arguments = shlex.split(line)
        assert isinstance(parse_options(COMMANDS[name], name, arguments), COMMANDS[name].options), line


@pytest.mark.parametrize("name", sorted(set(re.findall(r"^([\w-]+) --", FLAGS, re.M))))
def test_every_flag_is_still_a_flag_and_a_key_of_a_config(name, tmp_path):
    flags = re.findall(rf"^{name} --([\w-]+): ", FLAGS, re.M)
    keys = {flag.replace("-", "_") for flag in flags}
    values, _ = read_values(COMMANDS[name], name, [f"--{flag}=1" for flag in flags])
    assert values.keys() == keys

    config = tmp_path / "config.yaml"
    config.write_text("".join(f"{key}: 1\n" for key in keys))
    values, _ = read_values(COMMANDS[name], name, ["--config", str(config)])
    assert values.keys() == keys

    negations = re.findall(rf"^{name} (--no-[\w-]+)$", FLAGS, re.M)
    values, _ = read_values(COMMANDS[name], name, negations)
    assert len(values) == len(negations)


def test_its_config_keeps_its_meaning(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "checkpoint: [run_a, run_b]\nimages: data/test\nmasks: data/test_masks\nmask_pattern: '*_mask.png'\n"
        "classes: [background, road, building]\nsamples: 10\nflips: true\nout: results/test\n"
    )
    flags = "--checkpoint run_a run_b --images data/test --masks data/test_masks --mask-pattern *_mask.png "
    flags += "--classes background,road,building --samples 10 --flips horizontal --out results/test"
    evaluate = COMMANDS["evaluate"]
    assert parse_options(evaluate, "", ["--config", str(config)]) == parse_options(
        evaluate, "", flags.split()
    )


def test_exit_statuses_keep_their_numbers():
    promised = {name: int(number) for number, name in re.findall(r"^exit status (\d+): (\w+)", FLAGS, re.M)}
    assert len(promised) == 6 and promised == {name: ExitStatus[name.upper()] for name in promised}


@pytest.mark.parametrize("line", NAMES, ids=lambda line: re.match(r"[\w.]+", line)[0])
def test_every_public_name_takes_the_arguments_that_it_took(line):
    dotted, parameters = re.match(r"([\w.]+)(?:\((.*)\))?", line).groups()
    *path, name = dotted.split(".")
    owner = reduce(getattr, path, su)
    if parameters is None:
        fields = (
            [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
        )
        assert name in {*dir(owner), *fields, *inspect.get_annotations(owner)}
        return
    now = inspect.signature(getattr(owner, name))
    then = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    positional = [each for each in then if then[each].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
    assert list(now.parameters)[: len(positional)] == positional
    # Binding raises for a keyword that is gone, and for an argument that is now required.
    now.bind(*positional, **{each: None for each in then if each not in positional})
    now.bind(**{each: None for each in then if then[each].default is inspect.Parameter.empty})


@pytest.mark.slow
def test_its_page_on_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(("train", "val", "test")):
        write_pairs(tmp_path / split, seed=seed)
    names = {}
    exec(page("python"), names)
    assert Path("overlay.png").is_file()

    # What its other pages do with a result folder.
    results, name = names["results"], names["name"]
    assert {"value", "low", "high"} <= results.estimate["miou"].keys()
    assert results.run["classes"][0]["name"] == "sky"
    np.testing.assert_array_equal(np.asarray(Image.open(f"scored/labels/{name}.png")), results.labels(name))
    np.testing.assert_array_equal(
        np.load(f"scored/maps/{name}.npz")["variance"], results.map(name, "variance")
    )


def test_its_page_on_methods_runs():
    def network():
        return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Dropout(0.2), nn.Conv2d(4, 2, 1))

    model = nn.Sequential()
    model.add_module("decoder", network())
    names = {"su": su, "torch": torch, "nn": nn, "model": model, "labelled_pixels": 128}
    names |= {member: network() for member in ("first", "second", "third")}
    names["loader"] = [(torch.randn(2, 3, 8, 8), torch.randint(2, (2, 8, 8)))]
    names |= {"x": torch.randn(4, 1), "y": torch.randn(4, 1), "queries": torch.randn(3, 1)}
    exec(page("methods").replace("range(1500)", "range(2)"), names)
    assert names["aleatoric"].shape == (2, 8, 8) and names["covariance"].shape == (3, 1, 1)
