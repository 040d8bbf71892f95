"""Programs and scripts that use the public interface keep working."""

import difflib
from dataclasses import fields, replace
from types import ModuleType

import pytest
import torch
from torch import nn

import seg_uncertainty as su
from tests.promises.examples import RELEASES, STORED
from tests.promises.released import command_breaks, python_holds
from tests.promises.runs import FIELDS
from tests.promises.surface import HERE, LISTINGS, command_lines


@pytest.mark.parametrize("file", LISTINGS)
def test_the_interface_is_the_listed_one(file):
    promised, present = (HERE / file).read_text("utf-8").splitlines(), list(LISTINGS[file]())
    changes = "\n".join(difflib.unified_diff(promised, present, file, "the code", n=0, lineterm=""))
    assert not changes, (
        "Every call that a line with - allowed must still work. If it does, and each line with + is meant "
        f"to stay, run `python -m tests.promises.surface`.\n{changes}"
    )


def test_an_evaluator_has_no_public_attribute_beyond_the_listing():
    assert [name for name in vars(su.EpistemicEvaluator(nn.Dropout())) if not name.startswith("_")] == []


def released(release, file):
    return (STORED / f"{release}-runs" / file).read_text("utf-8").splitlines()


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_name_takes_the_calls_that_it_took(release):
    assert [line for line in released(release, "python.txt") if not python_holds(su, line)] == []


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_flag_takes_the_values_that_it_took(release):
    assert command_breaks(list(command_lines()), released(release, "commands.txt")) == []


@pytest.mark.parametrize(
    ("function", "holds"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, c=2, d=3, *, e=4, **more: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, **more: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda a, b=True, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_a_signature_may_only_grow(function, holds):
    package = ModuleType("package")
    package.f, package.__all__ = function, ["f"]
    assert python_holds(package, "f(a, b=1, *, c=2)") == holds
    package.__all__ = []
    assert not python_holds(package, "f(a, b=1, *, c=2)")


@pytest.mark.parametrize(
    ("old", "new", "holds"),
    [
        ("go --a: 'x' | 'y' = 'x'", ["go --a: 'w' | 'x' | 'y' = 'x'", "go --b: int = 1"], True),
        ("go --a: 'x' | 'y' = 'x'", ["go --a: str = 'x'", "stop --b: int, required"], True),
        ("go --a: [Path, ...], required", ["go --a: [Path | str, ...] = ()"], True),
        ("go --a: int = None", ["go --a: [float, ...] = None"], True),
        ("go --a: 'x' | 'y' = 'x'", ["go --a: 'x' = 'x'"], False),
        ("go --a: 'x' | 'y' = 'x'", ["go --a: 'x' | 'y' = 'y'"], False),
        ("go --a: [int, ...] = ()", ["go --a: int = ()"], False),
        ("go --a: [int, ...] = ()", ["go --a: [int, int] = ()"], False),
        ("go --a: float = 1", ["go --a: int = 1"], False),
        ("go --a: int = 1", ["go --a: int, required"], False),
        ("go --a: int = 1", ["go --b: int = 1"], False),
        ("go --a: int = 1", ["go --a: int = 1", "go --b: int, required"], False),
        ("go --no-a", [], False),
        ("exit status 2: usage", ["exit status 4: usage"], False),
    ],
)
def test_a_command_may_only_grow(old, new, holds):
    assert (command_breaks(new, [old]) == []) == holds


def prediction_fields():
    torch.manual_seed(0)
    per_class = ("probs", "class_variance", "calibrated_probs", "label_sets")
    values = {name: torch.rand((2, 3, 4, 5) if name in per_class else (2, 4, 5)) for name in FIELDS}
    return values | {"labels": values["probs"].argmax(1), "label_sets": values["label_sets"] > 0.5}


def assert_has(prediction, values):
    for name in FIELDS:
        found = getattr(prediction, name)
        assert torch.equal(found, values[name]) if values.get(name) is not None else found is None, name


@pytest.mark.parametrize("count", [8, 9, 12])
def test_a_prediction_is_built_from_its_fields(count):
    values = dict(list(prediction_fields().items())[:count])
    prediction = su.Prediction(**values)
    assert_has(prediction, values)
    copy = su.Prediction(**{each.name: getattr(prediction, each.name) for each in fields(prediction)})
    assert_has(copy, values)
    assert set(FIELDS) <= {each.name for each in fields(prediction)}
    with pytest.raises(su.SegUncertaintyError, match="variance"):
        su.Prediction(**values | {"variance": torch.zeros(2, 4, 4)})


@pytest.mark.parametrize("name", FIELDS)
def test_replace_changes_one_field_of_a_prediction(name):
    values = prediction_fields()
    prediction, change = su.Prediction(**values), {name: values[name].flip(-1)}
    assert_has(replace(prediction, **change), values | change)
    assert_has(prediction, values)


def test_replace_crops_and_strips_an_evaluators_prediction():
    network = nn.Sequential(nn.Dropout(), nn.Conv2d(3, 2, 1))
    prediction = su.EpistemicEvaluator(network, samples=2, plan=False).predict(torch.rand(2, 3, 4, 5))
    values = {name: value for name in FIELDS if (value := getattr(prediction, name)) is not None}
    cropped = {name: value[:1, ..., :2] for name, value in values.items()}
    assert_has(replace(prediction, **cropped), cropped)
    assert_has(replace(replace(prediction, aleatoric=prediction.variance), aleatoric=None), values)
