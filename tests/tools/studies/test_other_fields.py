"""python -m tools.studies other-fields: its own score, and its splits."""

import itertools

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from tools.studies import data, other_fields


def test_pairwise_dice_is_the_mean_over_pairs_of_the_foreground_f1():
    labels = np.random.default_rng(0).integers(0, 3, (4, 5, 6))
    pairs = itertools.combinations(labels.reshape(4, -1), 2)
    expected = np.mean([f1_score(*pair, labels=[1, 2], average="macro") for pair in pairs])
    assert other_fields.pairwise_dice(torch.from_numpy(labels)) == pytest.approx(expected)
    assert other_fields.pairwise_dice(torch.zeros(4, 5, 6, dtype=torch.long)) == 0


def test_exposures_of_one_tile_stay_in_one_part(tmp_path):
    (folder := tmp_path / "magnetic_tile").mkdir()
    for tile, exposure in itertools.product(range(1, 4), (1, 2)):
        (folder / f"exp{exposure}_num_{1000 * tile + 20 * exposure}.jpg").touch()
    parts = data.split(folder)
    found = [[int(image.stem[-4]) for image, _ in parts[part]] for part in data.PARTS]
    assert found == [[1, 1], [2, 2], [3, 3]]
