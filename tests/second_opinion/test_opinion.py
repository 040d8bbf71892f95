import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import NearestNeighbors
from torch.nn import functional as F

from seg_uncertainty.second_opinion import probe, references
from seg_uncertainty.second_opinion.encoder import PatchScale
from seg_uncertainty.second_opinion.opinion import novelty
from seg_uncertainty.second_opinion.smoothing import along_edges


@given(st.tuples(*[st.integers(1, 400)] * 2), st.floats(1, 20), st.data())
def test_the_tiles_cover_a_plane_once_and_a_window_gets_those_it_touches(plane, side, data):
    tiles, covered = PatchScale(side).tiles(plane), np.zeros(plane, int)
    for tile in tiles:
        covered[tile.core] += 1
        assert max(tile.patches) <= 58
    starts = [data.draw(st.integers(0, size - 1)) for size in plane]
    window = tuple(slice(at, data.draw(st.integers(at + 1, n))) for at, n in zip(starts, plane, strict=True))
    inside = np.zeros(plane, bool)
    inside[window] = True
    assert (covered == 1).all()
    assert PatchScale(side).tiles(plane, window) == [tile for tile in tiles if inside[tile.core].any()]


@pytest.mark.parametrize(
    ("plane", "maps", "side"),
    [((360, 480), False, 14), ((35, 50), False, 3.5), ((3000, 4000), False, 63.25), ((3000, 4000), True, 14)],
)
def test_small_pictures_are_enlarged_and_large_ones_reduced_unless_they_are_maps(plane, maps, side):
    assert PatchScale.suited_to([plane], 14, resized=False, maps=maps).side == pytest.approx(side, abs=0.01)


def test_resized_scenes_get_the_same_patches_at_any_resolution():
    scale = PatchScale.suited_to([(360, 480)], 14, resized=True, maps=False)
    assert [scale.tiles(plane)[0].patches for plane in ((360, 480), (3000, 4000))] == [(26, 34)] * 2


def test_novelty_is_the_mean_cosine_distance_to_the_nearest_three():
    kept, new = torch.randn(2, 1500, 8, generator=torch.Generator().manual_seed(0))
    distances, _ = (
        NearestNeighbors(n_neighbors=3, metric="cosine").fit(kept.double()).kneighbors(new.double())
    )
    np.testing.assert_allclose(novelty(F.normalize(kept, dim=1), new), distances.mean(axis=1), atol=1e-6)


def test_the_bank_has_a_fixed_size_and_keeps_rare_patches(monkeypatch):
    monkeypatch.setattr(references, "_BANK_SIZE", 64)
    generator = torch.Generator().manual_seed(0)
    features = 1 + 0.01 * torch.randn(5000, 8, generator=generator)
    features[:4] = -torch.eye(8)[:4]
    chosen = references.choose_bank(features, generator).tolist()
    assert len(chosen) == 64 and {0, 1, 2, 3} <= {*chosen}


def test_a_soft_outline_moves_to_the_pictures_edge():
    picture = (torch.arange(64) >= 32).float().expand(1, 3, 8, 64)
    ramp = torch.linspace(-1, 1, 32).expand(1, 1, 4, 32) + 0.07
    plain, moved = F.interpolate(ramp, scale_factor=2, mode="bilinear"), along_edges(ramp, picture)
    assert int((plain[0, 0, 0] < 0).sum()) == 30 and int((moved[0, 0, 0] < 0).sum()) == 32
    torch.testing.assert_close(along_edges(torch.ones_like(ramp), picture), torch.ones_like(plain))


def test_of_many_alike_the_few_that_differ_are_chosen():
    class Flat:
        shape = (14, 14)

        def __init__(self, index):
            self.grey, self.label = (0.9 if index == 17 else 0.2 + index / 1e4), int(index == 31)

        def picture(self, window):
            return torch.full((1, 3, 14, 14), self.grey)

        def target(self, window, classes):
            return torch.full((1, 14, 14), self.label)

    chosen = references.choose_tiles(lambda some: ((n, Flat(n)) for n in some), 50, PatchScale(14), 2, room=3)
    assert [tile.image for tile in chosen] == [0, 17, 31]


def test_a_wary_probe_learns_less_of_the_wrong_labels():
    generator = torch.Generator().manual_seed(0)
    true = torch.randint(2, (16, 16), generator=generator)
    features = 2.0 * true[..., None].expand(-1, -1, 24) - 1
    cells = true.repeat_interleave(4, 0).repeat_interleave(4, 1)
    noisy = torch.where(torch.rand(64, 64, generator=generator) < 0.03, 1 - cells, cells)

    def left_to_the_wrong_class(wary):
        fitted = probe.fit_probe([features], [noisy], 2, generator, wary)
        return float(fitted.logits(features[None])[0].softmax(0).gather(0, 1 - cells[None]).mean())

    assert left_to_the_wrong_class(True) < 0.022 < left_to_the_wrong_class(False) < 0.045
