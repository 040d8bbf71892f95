"""`distill`: a network that can be sampled and unlabelled images in, a checkpoint that needs one pass out.

The teacher sets examples, the head is fitted to them, and it is tested on other images.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn

from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.checkpoints.model_factory import digest_layers, factory_code
from seg_uncertainty.checkpoints.networks import check_new, flags_for, save_copy
from seg_uncertainty.core.console import counted, progress_bar, say, waiting
from seg_uncertainty.core.errors import FilesFailedError, InputError, ModelError, warn
from seg_uncertainty.core.hardware import resolve_device
from seg_uncertainty.core.options.data import ImageOptions
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.core.options.sources import Network
from seg_uncertainty.core.resize_rule import fixed_sides
from seg_uncertainty.core.resolution import chosen_mpp
from seg_uncertainty.core.version import __version__
from seg_uncertainty.core.windows import Window, evenly_spaced
from seg_uncertainty.data.channel_files import join_channels
from seg_uncertainty.data.inputs import OpenItem, check_scale
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.inference.crops import CropReader
from seg_uncertainty.inference.distilled import DistilledPredictor
from seg_uncertainty.models import methods
from seg_uncertainty.models.distilled import DISTILLED_MAPS, DistilledHead, HeadRecord, head_of, set_head
from seg_uncertainty.models.inspection import refuse_sigmoids, spatial_dims, weights_sha256
from seg_uncertainty.pipeline.normalization_check import check_assumed
from seg_uncertainty.pipeline.progress import Progress
from seg_uncertainty.pipeline.sources.sampled import load_members
from seg_uncertainty.training.distillation.fit import BATCH_PIXELS, HeadFit
from seg_uncertainty.training.distillation.teacher import Teacher, TeacherExample, altered
from seg_uncertainty.training.distillation.work import WorkFolder, digest_of, working

_SIDE = {2: 512, 3: 64}
# By default the examples hold this many pixels or bytes, in so many crops, and an image is seen so often.
_PIXELS, _BYTES, _CROPS, _ROUNDS = 2**25, 3 * 2**30, 2048, 8
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 6, 300, 4000
_TEST_PIXELS, _TEST_CROPS = 700_000, 32
_MANY, _USUAL, _FEW = 100, 20, 5  # samples
_SAVE_SECONDS = 20
_HELD_OUT = 10  # one in so many
_WINDOWS = 4096  # of one file that are looked at, at most


def distill_network(
    options: Network, images: ImageOptions, out: Path, crops: int | None, steps: int | None
) -> Checkpoint:
    items = find_items(images)
    device = resolve_device(options.device)
    check_new(out)
    with waiting("loading the network"):
        members = load_members(options)
    refuse_sigmoids(members[0].model, "distill")
    first, mpp = members[0], chosen_mpp(images.mpp, members[0].mpp)
    items = [replace(item, mpp=mpp) for item in join_channels(items, first.in_channels)]
    dims = spatial_dims(first.model)
    progress = Progress("reading", len(items), shown=False)
    sides = options.tile or fixed_sides(first.resize) or (_SIDE[dims],)
    reader = CropReader(dims, sides, first.resize, options.seed)
    check_scale(items, first.spec)
    check_assumed(first, items)
    opening = partial(OpenItem, spec=first.spec)
    sampling = options.replace(device=str(device), **first.spec.reading)
    with closing(progress), working(out, _identity(sampling, members)) as work:
        networks = [methods.call(member.model, "to", device) for member in members]
        run = Distillation(networks, sampling, ImageCrops(items, reader, opening, progress.guard), work)
        set_head(first.model, run.fit(crops, steps))
        lines = run.test()
        methods.call(first.model, "to", "cpu")
        stands_alone = save_copy(first, out)
    for line in (*lines, f"Give predict, evaluate or export {flags_for(options, out, stands_alone)}"):
        say(line)
    if progress.failed:
        raise FilesFailedError(f"{counted(len(progress.failed), 'image')} failed; {out} rests on the others")
    return first


def _identity(options: Network, members: list[Checkpoint]) -> dict[str, object]:
    """All that decides a crop's example, but for the crop itself."""
    return {
        **options.identity(),
        "version": __version__,
        "weights_checksum": [weights_sha256([member.model]) for member in members],
        "layers_checksum": [digest_layers(member.model) for member in members],
        "code_checksum": [factory_code(member.model, options.model_factory) for member in members],
    }


@dataclass(frozen=True)
class ImageCrops:
    """The crops of some images. Of a single image, `part` takes the windows that belong here."""

    items: Sequence[Item]
    reader: CropReader
    open: Callable[[Item], OpenItem]
    guard: Callable[[Item], AbstractContextManager[None]]
    part: Callable[[list[Window]], list[Window]] = list

    def draw(self, count: int) -> Iterator[Tensor]:
        """Up to `count` different ones, shared evenly among the images. Those without data are left out."""
        items = evenly_spaced(self.items, count)
        for done, item in enumerate(items):
            crops: list[Tensor] = []
            with self.guard(item), closing(self.open(item)) as image:
                windows = self.part(self.reader.windows(image, _WINDOWS))
                share = count // (len(items) - done)
                crops.extend(islice(self.reader.with_data(image, windows), share))
            count -= len(crops)
            yield from crops


def split(crops: ImageCrops) -> tuple[ImageCrops, ImageCrops]:
    """Those to learn from, and the last tenth: neighbouring frames or tiles would flatter the head."""
    if len(crops.items) == 1:
        return replace(crops, part=partial(_side, last=False)), replace(crops, part=partial(_side, last=True))
    held = math.ceil(len(crops.items) / _HELD_OUT)
    return replace(crops, items=crops.items[:-held]), replace(crops, items=crops.items[-held:])


def _side(windows: list[Window], *, last: bool) -> list[Window]:
    """The windows before a line across the image, or after it. Those that cross it go to neither."""
    axis = max(range(len(windows[0])), key=lambda axis: len({window[axis].start for window in windows}))
    starts = sorted({window[axis].start for window in windows})
    line = starts[-math.ceil(len(starts) / _HELD_OUT)]
    before = [window for window in windows if window[axis].stop <= line]
    if not before:
        raise InputError("one small image leaves none to test the head on; give more, or a smaller --tile")
    return [window for window in windows if window[axis].start >= line] if last else before


class Distillation:
    def __init__(
        self, networks: Sequence[nn.Module], options: SamplingOptions, crops: ImageCrops, work: WorkFolder
    ) -> None:
        self._networks, self._options, self._work = networks, options, work
        self._learning, self._held_out = split(crops)
        self._first = _first_crop(self._learning.draw(_TEST_CROPS), "learn from")
        self._pixels = self._first.shape[2:].numel()
        count = min(math.ceil(_TEST_PIXELS / self._pixels), _TEST_CROPS)
        self._tests = list(self._held_out.draw(count))
        _first_crop(iter(self._tests), "test the head on")

    def fit(self, crops: int | None, steps: int | None) -> DistilledHead:
        with waiting("trying the network"):
            teacher = Teacher(self._networks, self._options, self._first)
            record = teacher.head_record(self._first)
        examples, digests = self._examples(teacher, record, crops)
        pixels = sum(example["doubt"].numel() for example in examples)
        steps = steps or min(max(_EPOCHS * pixels // BATCH_PIXELS, _FEWEST_STEPS), _MOST_STEPS)
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(teacher.device.type, enabled=False),
        ):
            fit = HeadFit(record, examples, steps, self._options.seed, teacher.device)
            digest = digest_of(None, steps, digests)
            state = self._work.load("fit", digest)
            if state is not None:
                fit.restore(state)
            saved = time.monotonic()
            for _ in progress_bar(
                range(fit.done, steps), desc="fitting the head", initial=fit.done, total=steps
            ):
                fit.step()
                if fit.done == steps or time.monotonic() > saved + _SAVE_SECONDS:
                    self._work.save("fit", digest, fit.state())
                    saved = time.monotonic()
        return fit.head.cpu().requires_grad_(False)

    def _examples(
        self, teacher: Teacher, record: HeadRecord, wanted: int | None
    ) -> tuple[list[TeacherExample], list[str]]:
        """The examples, and a digest of what each was made from."""
        values = 2 * record.classes + 5 + sum(tap.channels / math.prod(tap.stride) for tap in record.taps)
        count = wanted or min(math.ceil(min(_PIXELS, _BYTES / (2 * values)) / self._pixels), _CROPS)
        examples: list[TeacherExample] = []
        digests: list[str] = []

        def make(image: Tensor, seed: int, alter: bool) -> TeacherExample:
            return teacher.example(altered(image, seed) if alter else image, record.taps, seed)

        with progress_bar(desc="sampling", total=count, unit="crop") as bar:
            for turn in range(count if wanted else _ROUNDS):
                for index, image in enumerate(self._learning.draw(count - len(examples))):
                    seed = (self._options.seed + 2**20 * (len(examples) + 1)) % 2**63
                    alter = (index + turn) % 3 == 2
                    name, digest = f"example-{len(examples)}", digest_of(image, seed, alter)
                    sample = partial(make, image, seed, alter)
                    examples.append(self._work.load_or_make(name, digest, sample, mapped=True))
                    digests.append(digest)
                    bar.update()
        return examples, digests

    def test(self) -> list[str]:
        """Record the error of the first network's head in it, and say how that compares with sampling."""
        network, head = self._networks[0], head_of(self._networks[0])
        assert head is not None
        student = DistilledPredictor(network, head, self._options.replace(flips="none"))
        many, samples = self._sampled(_MANY)
        found = [student.predict(image).maps for image in self._tests]
        errors = _distances([torch.stack([each[n] for n in DISTILLED_MAPS], dim=1) for each in found], many)
        if not all(map(math.isfinite, errors)):
            raise ModelError(
                "the samples never disagree on the held-out images, so there is nothing to distill"
            )
        head.record = replace(head.record, error=round(errors[0], 3))
        lines = [
            f"On {counted(len(many), 'held-out crop')}, against {counted(samples, 'sample')} (relative L1):",
            f"  {'':<12}{'variance':>10}{'mutual information':>20}",
            _row("distilled", errors),
        ]
        poor = errors[0] > 0.5
        if samples >= _MANY:  # fixed members and flips have no noise to compare with
            few, usual = (self._sampled(count) for count in (_FEW, _USUAL))
            lines += [_row(counted(count, "sample"), _distances(maps, many)) for maps, count in (few, usual)]
            poor |= errors[0] > _distances(few[0], many)[0]
        if poor:
            warn(f"the distilled variance is {errors[0]:.0%} off; give more images, or go on sampling")
        return lines

    def _sampled(self, samples: int) -> tuple[list[Tensor], int]:
        """The held-out crops' maps from about so many samples in all, and that number."""
        once = Teacher(self._networks, self._options.replace(samples=2, plan=False), self._first)
        each = max(math.ceil(2 * samples / once.count), 2)
        teacher = Teacher(self._networks, self._options.replace(samples=each), self._first)

        def maps(index: int) -> Tensor:
            seed = (self._options.seed - 2**20 * samples - index) % 2**63
            return teacher.maps(self._tests[index], seed)[0].cpu()

        found = []
        crops = progress_bar(self._tests, desc=f"testing against {samples} samples", unit="crop")
        for index, crop in enumerate(crops):
            name = f"test-{samples}-{index}"
            found.append(self._work.load_or_make(name, digest_of(crop), partial(maps, index)))
        return found, teacher.count


def _first_crop(crops: Iterator[Tensor], use: str) -> Tensor:
    first = next(crops, None)
    if first is None:
        raise InputError(f"no image is left to {use}, so nothing was written")
    return first


def _distances(found: Sequence[Tensor], reference: Sequence[Tensor]) -> list[float]:
    """For each map, the sum of the absolute differences over the sum of the reference."""
    ours, theirs = (
        torch.cat([each[0].flatten(1).cpu() for each in maps], dim=1) for maps in (found, reference)
    )
    return ((ours - theirs).abs().sum(dim=1) / theirs.sum(dim=1)).tolist()


def _row(name: str, errors: Sequence[float]) -> str:
    return f"  {name:<12}{errors[0]:>10.0%}{errors[1]:>20.0%}"
