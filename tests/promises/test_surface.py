"""Programs and scripts that use the public interface keep working."""

import difflib

import pytest
from torch import nn

import seg_uncertainty as su
from tests.promises.surface import HERE, LISTINGS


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
