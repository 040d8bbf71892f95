from contextlib import closing

import numpy as np

from seg_uncertainty.data.disk_array import DiskArray


def test_any_window_reads_as_in_memory_and_blank_tiles_take_no_room(tmp_path):
    rng, expected = np.random.default_rng(0), np.full((600, 700), np.nan, np.float32)

    def some_window():
        return tuple(slice(*sorted(rng.integers(0, size, 2))) for size in (500, 700))

    with closing(DiskArray(tmp_path, expected.shape, np.float32("nan"))) as array:
        array[np.s_[:, :]] = expected
        assert all(tile is None for _, tile in array.tiles())
        for step in range(8):
            window = some_window()
            array[window] = expected[window] = (
                rng.random(expected[window].shape) if step % 3 else expected[window] * np.nan
            )
            window = some_window()
            np.testing.assert_array_equal(array[window], expected[window])
        np.testing.assert_array_equal(array[np.s_[:, :]], expected)
    assert not any(tmp_path.iterdir())
