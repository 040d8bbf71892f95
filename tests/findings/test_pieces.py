import numpy as np
import pytest
from scipy import ndimage

from seg_uncertainty.findings import pieces
from seg_uncertainty.findings.pieces import box_of, find_pieces, strongest


def scipy_pieces(keys, weights):
    """Each piece's key, box, pixels and sum, by the number that `numbered` gives its pixels."""
    numbered, rows = np.zeros(keys.shape, int), {}
    for key in np.unique(keys[keys != 0]):
        numbers, _ = ndimage.label(keys == key, np.ones((3,) * keys.ndim))
        for number, box in enumerate(ndimage.find_objects(numbers), start=1):
            inside = numbers == number
            numbered[inside] = len(rows) + 1
            rows[len(rows) + 1] = (key, box, inside.sum(), weights[inside].sum())
    return numbered, rows


@pytest.mark.parametrize("axes", [2, 3])
def test_the_pieces_are_those_of_scipy_on_the_whole_array_for_any_size_of_block(axes, monkeypatch):
    rng = np.random.default_rng(axes)
    for _ in range(20):
        shape = tuple(rng.integers(1, 20 if axes == 2 else 8, axes).tolist())
        keys = rng.integers(1, rng.integers(2, 5), shape) * (rng.random(shape) < rng.random())
        weights = rng.integers(0, 9, shape).astype(np.float32)
        monkeypatch.setitem(pieces.BLOCK_SIDES, axes, [rng.integers(1, size + 2) for size in shape])
        found = np.concatenate([*find_pieces(shape, lambda at: (keys[at], {"sum": weights[at]}))])  # noqa: B023
        numbered, expected = scipy_pieces(keys, weights)
        rows = {
            numbered[tuple(row["core"])]: (row["key"], box_of(row), row["pixels"], row["sum"])
            for row in found
        }
        assert len(found) == len(expected) and rows == expected


def test_a_piece_is_handed_on_once_no_later_block_can_touch_it(monkeypatch):
    monkeypatch.setitem(pieces.BLOCK_SIDES, 2, (4, 4))
    keys = np.zeros((16, 4), int)
    keys[1, 1] = keys[3:6, 2] = keys[9:, 0] = 1
    tables = find_pieces(keys.shape, lambda at: (keys[at], {}))
    assert [table["pixels"].tolist() for table in tables] == [[1], [3], [], [7]]


def test_the_strongest_come_first_and_the_others_are_counted():
    tables = [
        np.array([(value,) for value in values], [("sum", float)]) for values in ([3, 9], [], [1, 7, 5])
    ]
    best, others = strongest(tables, "sum", 3)
    assert (best["sum"].tolist(), others) == ([9, 7, 5], 2)
