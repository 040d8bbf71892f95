"""The samples of one network: padded, drawn in chunks that fit the budget, and cropped back."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from seg_uncertainty.core.errors import ModelError, SegUncertaintyError
from seg_uncertainty.core.hardware import PRECISIONS, is_out_of_memory, may_be_out_of_memory
from seg_uncertainty.core.options.sampling import USUAL_SIZE_MULTIPLE, SamplingOptions
from seg_uncertainty.models.hugging_face import HuggingFaceNetwork
from seg_uncertainty.models.inspection import has_sigmoids
from seg_uncertainty.models.outputs import main_output
from seg_uncertainty.sampling.chunk_sizes import ChunkSizes
from seg_uncertainty.sampling.draws import Seed
from seg_uncertainty.sampling.output_reader import OutputReader, refuse_misreading
from seg_uncertainty.sampling.padding import Padding, crop_to, pad_to, padded_sizes
from seg_uncertainty.sampling.plain import PlainLoop
from seg_uncertainty.sampling.plan.planner import Planner
from seg_uncertainty.sampling.sampler import Chunk
from seg_uncertainty.sampling.switch import isolated, preserved

T = TypeVar("T")

_DEPENDS_ON_MODE = (
    "a module that calls a dropout function is sampled in training mode, and that mode changes the network's "
    "output in other ways too; give that module an nn.Dropout layer instead"
)


class NetworkSampler:
    """Draws the samples of one network on its own device, after probing it on a corner of `image`."""

    def __init__(self, model: nn.Module, member: int, options: SamplingOptions, image: Tensor) -> None:
        if isinstance(model, HuggingFaceNetwork):
            output = "logits" if options.output == "auto" else options.output
            options = options.replace(size_multiple=options.size_multiple or 1, output=output)
        self._options, self._device = options, image.device
        floats = (
            t.dtype for _, t in (*model.named_parameters(), *model.named_buffers()) if t.is_floating_point()
        )
        self.dtype = next(floats, torch.float32)
        self._precision = PRECISIONS[options.precision]
        reduced = self._precision != torch.float32
        if reduced and self.dtype not in (torch.float32, self._precision):
            raise ModelError(
                f"the precision {options.precision} cannot be used with {self.dtype} weights; "
                "leave it at its default, or convert them with model.float()"
            )
        seed = Seed(options.seed, member, options.samples if options.draws == "stratified" else None)

        def probe(size: Sequence[int]) -> tuple[PlainLoop, Tensor]:
            example = pad_to(crop_to(image, size), size).nan_to_num(0, 0, 0).to(self.dtype)
            # Noise makes the checks on this example telling even if the corner is blank.
            noise = torch.rand(example.shape, generator=torch.Generator().manual_seed(0), device="cpu")
            example = example * (1 - noise.to(example) / 4) + noise.to(example) / 4
            return PlainLoop(model, example, seed, options.output_key), example

        corner = [min(size, 64 if image.ndim < 5 else 32) for size in image.shape[2:]]
        multiple = options.size_multiple or USUAL_SIZE_MULTIPLE
        whole = next(padded_sizes(image.shape[2:], multiple))
        with isolated(self._device):
            sizes = sorted([whole, *padded_sizes(corner, multiple)], key=math.prod)
            self.loop, example = first_accepted(probe, list(dict.fromkeys(sizes)), whole, image)
            found = self.loop.probe
            self.output_reader = OutputReader.of(
                found.output, found.activation, example.shape[2:], options.output, has_sigmoids(model)
            )
            self._refuse_misreading(example)
            planned = options.plan and self.is_random and not options.one_pass
            self.planner = Planner(self.loop, example, enabled=planned, reduced=reduced)
            if options.plan and options.one_pass:
                self.planner.speed_up_ordinary_passes()
        self._padding = Padding(self.loop, example, options.size_multiple)
        classes, channels = self.output_reader.classes * self.output_reader.problems, image.shape[1]
        self._chunk_sizes = ChunkSizes(
            self.loop.probe, channels, classes, options.memory_budget, self._device
        )

    def _refuse_misreading(self, example: Tensor) -> None:
        def run(images: Tensor) -> Tensor:
            with preserved(self.loop.root):
                return main_output(self.loop.run(images, None))[0]

        guessed = self._options.output == "auto" and not self.output_reader.probabilities
        refuse_misreading(run, example, self.loop.probe.output, guessed_logits=guessed)
        if self.loop.depends_on_mode(example):
            raise ModelError(_DEPENDS_ON_MODE)

    @property
    def is_random(self) -> bool:
        return bool(self.loop.probe.layers)

    @property
    def count(self) -> int:
        return self._options.samples if self.is_random else 1

    @property
    def pixel_bytes(self) -> float:
        return self._chunk_sizes.pixel_bytes

    def batch_size(self, spatial: Sequence[int], most: int) -> int:
        """How many images of this size to run together, up to `most`."""
        pixels = math.prod(self._padding.sizes(spatial)[0])
        # Samples fill a chunk first, as they share the plan's fixed part.
        count = min(most, self._chunk_sizes.images(pixels, self.count if self.planner.batches else 1))
        return count if count > 1 and self.planner.batches_images() else 1

    def chunks(self, images: Tensor, samples: range) -> Iterator[Chunk]:
        """Give it at most `batch_size` images. If they fail together, they may still run in smaller parts."""

        def begin(size: Sequence[int]) -> tuple[Chunk, Iterator[Chunk]]:
            stream = self._stream(images, size, samples)
            return next(stream), stream

        first, rest = self._at_an_accepted_size(begin, images)
        yield first
        del first
        yield from rest

    def single_pass(self, images: Tensor) -> Chunk:
        """One ordinary forward pass: no dropout, and mean weights."""

        def run(size: Sequence[int]) -> Chunk:
            with isolated(self._device, self._precision):
                output = self.planner.ordinary_pass(pad_to(images, size).to(self.dtype))
                return self.output_reader.read(output, size, images.shape[2:])

        return self._at_an_accepted_size(run, images)

    def padding_rule(self) -> tuple[list[int], int]:
        """For a graph that pads by itself: what each side is a multiple of, and the least that it may be."""

        def run(size: Sequence[int]) -> int:
            self.loop.run(pad_to(pixel, size).to(self.dtype), None)
            return min(size)

        steps = self._padding.steps
        pixel = crop_to(self._padding.example, [1] * len(steps))
        sizes = self._padding.sizes(pixel.shape[2:])
        with isolated(self._device):
            return steps, first_accepted(run, sizes, sizes[0], pixel)

    def _at_an_accepted_size(self, attempt: Callable[[Sequence[int]], T], images: Tensor) -> T:
        sizes = self._padding.sizes(images.shape[2:])
        result, size = first_accepted(lambda size: (attempt(size), size), sizes, sizes[0], images)
        self._padding.accepted(images.shape[2:], size)
        return result

    def _stream(self, images: Tensor, size: Sequence[int], samples: range) -> Iterator[Chunk]:
        run = self.planner.runner(pad_to(images, size).to(self.dtype))
        step = self._chunk_sizes.samples(math.prod(size), len(images))
        while samples:
            # The planner may find on the way that its plan cannot take batches at this size.
            chunk = samples[: step if self.planner.batches else 1]
            # Nothing stays switched across a yield, so an abandoned iterator leaves no trace.
            result = self._draw(partial(run, chunk), len(chunk), size, images)
            if result is None:
                step = len(chunk) // 2
                continue
            samples = samples[len(chunk) :]
            yield result
            del result
        self._chunk_sizes.recover()

    def _draw(self, run: Callable[[], Any], count: int, size: Sequence[int], images: Tensor) -> Chunk | None:
        """One chunk; or None if the device ran out of memory, and fewer samples might fit."""
        try:
            with isolated(self._device, self._precision):
                return self.output_reader.read(run(), size, images.shape[2:])
        except Exception as error:
            if may_be_out_of_memory(error) and count * len(images) > 1:
                self._chunk_sizes.ran_out(count * len(images) * math.prod(size))
                if count > 1:
                    return None
            raise


def first_accepted(
    attempt: Callable[[Sequence[int]], T],
    sizes: Sequence[tuple[int, ...]],
    natural: tuple[int, ...],
    image: Tensor,
) -> T:
    """Try each size. If the network takes none, report what it said about the `natural` one."""
    refusals = {}
    for size in sizes:
        try:
            return attempt(size)
        except SegUncertaintyError:
            raise
        except Exception as error:
            if is_out_of_memory(error) or (len(image) > 1 and may_be_out_of_memory(error)):
                raise
            # The frames of a failed pass hold its activations.
            refusals[size] = error if size == natural else error.with_traceback(None)
    reason = " ".join(str(refusals[natural]).split()) or type(refusals[natural]).__name__
    if may_be_out_of_memory(refusals[natural]):
        reason += "; cuDNN also says this when memory is short, so try tiles"
    raise ModelError(
        f"the network fails on an input of shape {(1, image.shape[1], *natural)}: {reason}"
    ) from refusals[natural]


@dataclass(frozen=True)
class OnePass:
    """A network run once, with nothing random, as a source of one sample."""

    network: NetworkSampler
    count: int = 1

    def chunks(self, images: Tensor, samples: range) -> Iterator[Chunk]:
        yield self.network.single_pass(images)


def group_size(networks: Sequence[NetworkSampler], spatial: Sequence[int], most: int) -> int:
    """As many images as every network can take together, up to `most`."""
    for network in networks:
        most = network.batch_size(spatial, most) if most > 1 else 1
    return most


def in_groups(
    networks: Sequence[NetworkSampler], images: Tensor, job: Callable[[slice], T]
) -> Iterator[tuple[slice, T]]:
    """Each group, as a slice of `images`, and what `job` made of it. A group that fails is run in parts."""
    start, most, refused = 0, len(images), False
    while start < len(images):
        size = group_size(networks, images.shape[2:], min(most, len(images) - start))
        group = slice(start, start + size)
        try:
            result = job(group)
        except Exception as error:
            if size == 1:
                raise
            refused = not may_be_out_of_memory(error)
            most = 1 if refused else size // 2
            continue
        # One image went through, so the fault was the batch's and not the input's.
        if refused:
            for network in networks:
                network.planner.refuse_images()
        yield group, result
        del result
        start += size
