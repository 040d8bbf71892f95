import pytest
import torch
from torch.nn import functional as F

from seg_uncertainty.calibration.fitting import CalibrationFitter
from seg_uncertainty.calibration.near_copies import Sketch, group_near_copies
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import grid, part_of
from tests.calibration.fits import BINDING
from tests.predictions import part, synthetic


def scene(seed, shape=(64, 64)):
    """A mask of blocks, and a picture that shows its three classes."""
    blocks = torch.randint(3, [size // 8 for size in shape], generator=torch.Generator().manual_seed(seed))
    mask = torch.kron(blocks, torch.ones([8] * len(shape), dtype=torch.long))
    return F.one_hot(mask, 3).movedim(-1, 0).float(), mask


def groups(*images, block=1000):
    sketches = []
    for pixels, mask in images:
        sketches.append(Sketch(mask.shape, 3))
        for window in grid(mask.shape, [block] * mask.ndim):
            sketches[-1].update(window, part_of(pixels, window), part_of(mask, window))
    return group_near_copies(sketches)


@pytest.mark.parametrize("shape", [(64, 64), (32, 32, 16)])
@pytest.mark.parametrize("block", [20, 1000])
def test_noise_light_holes_and_a_small_shake_leave_a_copy_wherever_it_comes(shape, block):
    pixels, mask = scene(0, shape)
    noisy = pixels + 0.4 * torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    holed = pixels.clone()
    holed[:, :3, :3] = torch.nan
    copies = [(noisy, mask), (0.5 * pixels + 0.3, mask), (holed, mask), (pixels.roll(1, 1), mask.roll(1, 0))]
    assert groups((pixels, mask), scene(1, shape), *copies, block=block) == [[0, 2, 3, 4, 5], [1]]


def test_both_the_picture_and_the_mask_must_coincide():
    (pixels, mask), (other, _) = scene(0), scene(1)
    empty, here, there = torch.zeros(3, 64, 64, dtype=torch.long)
    here[5:7, 5:7] = there[40:42, 50:52] = 1  # a small defect before a fixed camera
    assert groups((pixels, empty), (other, empty), (pixels, here), (pixels, there), (other, mask)) == [
        [index] for index in range(5)
    ]


def test_a_camera_that_moves_on_gives_new_images_though_each_frame_is_like_the_last():
    pixels, mask = scene(0, (128, 256))
    frames = [(pixels[..., at : at + 128], mask[:, at : at + 128]) for at in range(60)]
    found = groups(*frames)
    assert found[0][:2] == [0, 1] and 9 <= len(found) <= 30


def test_a_calibration_tests_itself_on_each_scene_once_and_counts_it_once_for_label_sets():
    prediction, target, _ = synthetic(images=3, classes=3, shape=(32, 32))
    pictures = torch.stack([scene(seed, (32, 32))[0] for seed in range(3)])
    order = [0, 1, 2] * 4

    def fit(risk):
        fitter = CalibrationFitter(risk)
        fitter.add(part(prediction, order), target[order], pictures[order])
        return fitter.finish(BINDING)

    areas = [target[index][target[index] >= 0].bincount().tolist() for index in range(3)]
    assert fit(None).held_out.true[:, 2].tolist() == areas
    with pytest.raises(InputError, match=r"needs at least 10 .* there are 3, not counting 9 near copies"):
        fit(0.1)
