import gc
import math
import tracemalloc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import crop, widened
from seg_uncertainty.inference.tiled import Axis, TileLayout, blend_tiles, tile_views, with_context


@st.composite
def grids(draw):
    axes = []
    for _ in range(draw(st.integers(2, 3))):
        tile = draw(st.integers(1, 9))
        size = draw(st.integers(1, 3 * tile + 1))
        axes.append(Axis(size, tile, draw(st.integers(0, tile // 2))))
    return axes


def field_for(axes):
    return torch.rand(2, 2, *(axis.size for axis in axes), generator=torch.Generator().manual_seed(0))


def assemble(pieces, like):
    whole, visits = torch.zeros_like(like), torch.zeros_like(like)
    for window, fields in pieces:
        whole[(..., *window)] = fields
        visits[(..., *window)] += 1
    assert (visits == 1).all()
    return whole


def streamed(compute, axes, halo=0, pixels=0):
    return with_context(*blend_tiles(map(compute, tile_views(axes)), axes, pixels), halo)


def blended(compute, axes, like, pixels):
    pieces = streamed(compute, axes, pixels=pixels)
    return assemble(((window, piece.fields) for window, piece in pieces), like)


JOINED_PIXELS = st.sampled_from([0, 50, 400, 10**6])


@settings(max_examples=60)
@given(grids(), JOINED_PIXELS)
def test_tiles_that_agree_give_back_the_field_exactly(axes, pixels):
    field = field_for(axes)
    assert torch.equal(blended(lambda window: field[(..., *window)].clone(), axes, field, pixels), field)


@settings(max_examples=60)
@given(grids(), JOINED_PIXELS)
def test_streaming_equals_a_weighted_sum_of_all_tiles(axes, pixels):
    field, generator = field_for(axes), torch.Generator().manual_seed(1)
    total = torch.zeros(field.shape, dtype=torch.float64)

    def weights(axis, view):
        stride = axis.tile - axis.overlap
        start = math.ceil(view.start / stride) * stride
        place = torch.arange(view.start, view.stop, dtype=torch.float64) + 0.5
        rise = (place - start) / max(axis.overlap, 1e-9) if view.start else torch.ones_like(place)
        fall = (view.stop - place) / max(axis.overlap, 1e-9) if view.stop < axis.size else rise * 0 + 1
        return math.prod(torch.sin(ramp.clamp(0, 1) * math.pi / 2) ** 2 for ramp in (rise, fall))

    def compute(window):
        tile = torch.rand(field[(..., *window)].shape, generator=generator)
        weight = math.prod(torch.meshgrid(*map(weights, axes, window), indexing="ij"))
        total[(..., *window)] += weight * tile
        return tile

    torch.testing.assert_close(blended(compute, axes, field, pixels).double(), total, atol=1e-6, rtol=0)


@settings(max_examples=60)
@given(grids(), st.integers(0, 4), JOINED_PIXELS)
def test_a_filter_on_pieces_with_context_equals_the_filter_on_the_whole(axes, halo, pixels):
    def smooth(field):
        pool = F.avg_pool2d if len(axes) == 2 else F.avg_pool3d
        return pool(F.pad(field, [halo] * 2 * len(axes)), 2 * halo + 1, stride=1)

    field = field_for(axes)
    pieces = list(streamed(lambda window: field[(..., *window)].clone(), axes, halo, pixels))
    assert all(piece.window == widened(window, halo, field.shape[2:]) for window, piece in pieces)
    filtered = ((window, crop(smooth(piece.fields), piece.window, window)) for window, piece in pieces)
    torch.testing.assert_close(assemble(filtered, field), smooth(field))


def test_finished_tiles_are_let_go():
    tiles, axes = [], [Axis(200, 16, 2)] * 2

    def compute(window):
        tile = torch.zeros(1, 1, 16, 16)
        tiles.append(weakref.ref(tile.untyped_storage()))
        return tile

    alive = [sum(ref() is not None for ref in tiles) for _ in streamed(compute, axes, 3)]
    assert len(alive) == 15 * 15
    assert 1 <= max(alive) <= 3


def test_ten_times_the_pixels_cost_at_most_ten_times_the_area():
    def area(side):
        views = [
            [axis.view(index) for index in range(axis.count)] for axis in TileLayout(512).axes((side, side))
        ]
        assert {view.stop - view.start for line in views for view in line} == {512}
        return math.prod(512 * len(line) for line in views)

    assert area(6477) / area(2048) <= 10


def test_only_large_inputs_are_tiled_without_being_asked():
    assert TileLayout().axes((2048, 2048)) == [Axis(2048, 2048, 0)] * 2
    assert TileLayout().axes((2048, 2049)) == [Axis(2048, 1024, 128), Axis(2049, 1024, 128)]
    assert TileLayout().axes((200, 200, 200)) == [Axis(200, 128, 16)] * 3


def test_many_classes_call_for_smaller_tiles():
    assert TileLayout().axes((1024, 1024), 150) == [Axis(1024, 1024, 0)] * 2
    assert TileLayout().axes((4000, 4000), 150) == [Axis(4000, 1024, 128)] * 2
    assert TileLayout().axes((2048, 2048), 150) == [Axis(2048, 448, 56)] * 2
    assert TileLayout().axes((480, 480), 847) == [Axis(480, 192, 24)] * 2
    assert TileLayout().axes((200, 200, 200), 117) == [Axis(200, 64, 8)] * 3
    assert TileLayout(512).axes((600, 600), 4096) == [Axis(600, 512, 64)] * 2


def test_each_axis_can_have_its_own_tile_and_overlap():
    assert TileLayout((8, 64), None).axes((9, 99)) == [Axis(9, 8, 1), Axis(99, 64, 8)]
    assert TileLayout(64, (0, 32)).axes((9, 99)) == [Axis(9, 64, 0), Axis(99, 64, 32)]
    with pytest.raises(InputError, match="2 values for 3 axes"):
        TileLayout((8, 8)).axes((9, 9, 9))


@pytest.mark.parametrize(
    ("tile", "overlap", "message"),
    [
        (64, 63, "at most 32"),
        (64, -1, "overlap must be"),
        (64, 0.25, "overlap must be"),
        (0, None, "tile must be"),
        (True, None, "tile must be"),
        ("512", None, "tile must be"),
        ((), None, "tile must be"),
    ],
)
def test_bad_tiles_are_refused_at_once(tile, overlap, message):
    with pytest.raises(InputError, match=message):
        TileLayout(tile, overlap)


def test_the_memory_of_a_stream_does_not_grow_with_its_width(monkeypatch):
    monkeypatch.setattr("seg_uncertainty.inference.tiled.STRIP_BYTES", 2**16)

    def stream(width):
        """The most bytes held in tensors and by Python, and the worst error of a blended value."""
        axes, held, error = [Axis(100, 64, 16), Axis(width, 64, 16)], 0, 0.0
        field = torch.arange(float(width)).expand(1, 8, 100, width)
        before = tensor_bytes()
        tracemalloc.start()
        pieces = streamed(lambda window: field[(..., *window)].clone(), axes, 4)
        for _, piece in pieces:
            error = max(error, float((piece.fields - field[(..., *piece.window)]).abs().max()))
            if piece.index == (1, 0):
                held = tracemalloc.get_traced_memory()[0] + tensor_bytes() - before
        tracemalloc.stop()
        return held, error

    (narrow, _), (wide, error) = stream(400), stream(4000)
    strips = 4 * 8 * (16 + 8) * 3600
    assert wide - narrow < strips / 20
    assert error == 0


def tensor_bytes():
    storages = (item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
