"""A comparison of format version 1, between two folders that release 0.1 scored."""

import shutil

import pytest

import seg_uncertainty as su
from tests.promises.compare import assert_holds, read_json
from tests.promises.examples import STORED

pytestmark = pytest.mark.parametrize("stored", ["0.1.0"], indirect=True)
FOLDERS = ("finished/own", "finished/bayesian")


def test_it_keeps_its_keys_and_figures_and_may_be_replaced(stored):
    shutil.copytree(STORED / "0.2.0.dev0-comparison", "out")
    promised, found = read_json("out/comparison.json"), su.compare(*FOLDERS, out="out")
    for key, folder in zip("ab", FOLDERS, strict=True):
        promised[key]["folder"] = str(stored / folder)
        assert found["miou"][key] == pytest.approx(read_json(f"{folder}/metrics.json")["miou"])
    assert_holds(found, promised, "comparison.json")


def test_without_its_state_such_a_folder_is_refused(stored):
    shutil.rmtree(f"{FOLDERS[0]}/.state")
    with pytest.raises(su.SegUncertaintyError, match=r"\.state.*run evaluate again"):
        su.compare(*FOLDERS, out="out")
