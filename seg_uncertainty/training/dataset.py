"""Finding a run's images, masks and classes, and choosing how their pixels are scaled."""

from dataclasses import dataclass, replace

from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.checkpoints.networks import given_normalization
from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.console import counted, note
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.normalization import PRESETS, Normalization
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.core.resolution import alike
from seg_uncertainty.data.channel_files import join_channels
from seg_uncertainty.data.content import are_among, content_ids
from seg_uncertainty.data.inputs import typical_peak
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.listing import some
from seg_uncertainty.data.masks import decide_masks
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.training.examples import Decoder, Examples
from seg_uncertainty.training.statistics import Layout, SplitStatistics, read_layout


@dataclass(frozen=True)
class Labelled:
    """Images whose labels lie in no folder of masks.

    With a `class_map`, the network keeps its own outputs, and the loss is taken of their sums.
    """

    items: list[Item]
    decoder: Decoder
    class_map: ClassMap | None = None


@dataclass(frozen=True)
class Split:
    examples: Examples
    layout: Layout

    @classmethod
    def of(cls, items: list[Item], decoder: Decoder, orientation: tuple[str, ...] | None) -> "Split":
        layout = read_layout(items, orientation)
        return cls(Examples(items, decoder, layout.turns), layout)


@dataclass(frozen=True)
class Dataset:
    train: Split
    validation: Split | None
    decoder: Decoder
    trained_on: frozenset[str]  # the `content_ids` of the training images
    class_map: ClassMap | None = None  # see `Labelled`

    @classmethod
    def of(cls, given: Labelled, orientation: tuple[str, ...] | None) -> "Dataset":
        train = Split.of(given.items, given.decoder, orientation)
        return cls(train, None, given.decoder, content_ids(given.items), given.class_map)

    @property
    def has_channel_files(self) -> bool:
        return any(item.channel_files for item in self.train.examples.items)

    def scanned_mpp(self) -> float | None:
        """The one resolution that its slides share."""
        slides = {**self.train.layout.slides, **(self.validation.layout.slides if self.validation else {})}
        if not (stated := sorted(filter(None, slides))):
            return None
        if not alike(coarsest := stated[-1], finest := stated[0]):
            raise InputError(
                f"{slides[finest]} has {finest:g} µm per pixel and {slides[coarsest]} {coarsest:g}; choose "
                f"one for all, such as --mpp {coarsest:g}"
            )
        return coarsest


def open_dataset(
    options: TrainOptions,
    classes: ClassTable | None,
    ignore: int | None,
    channels: int | None = None,
    orientation: tuple[str, ...] | None = None,
) -> Dataset:
    """One decision on how masks are encoded covers both splits.

    `channels` is for `join_channels`, and `orientation` for `read_layout`.
    """
    items, held_out = join_channels(find_items(options), channels), []
    if options.val_images is not None:
        folders = options.replace(images=options.val_images, masks=options.val_masks)
        held_out = join_channels(find_items(folders), max(len(item.files) for item in items))
    decoder = decide_masks([*items, *held_out], options, classes, ignore)
    note(decoder.description)
    trained_on = content_ids(items)
    held_out = _unseen(held_out, trained_on)
    train = Split.of(items, decoder, orientation)
    validation = Split.of(held_out, decoder, train.layout.orientation) if held_out else None
    return Dataset(train, validation, decoder, trained_on)


def _unseen(held_out: list[Item], trained_on: frozenset[str]) -> list[Item]:
    """Training images would make the scores too good, under whatever name they come."""
    unseen, seen = [], []
    for item, is_copy in zip(held_out, are_among(held_out, trained_on), strict=True):
        if is_copy:
            seen.append(item)
        else:
            unseen.append(item)
    if seen:
        warn(
            f"the scores leave out {counted(len(seen), 'validation image')} also in training, such as "
            f"{seen[0].image}; give other images as --val-images"
        )
    return unseen


def measure_split(
    split: Split, classes: ClassTable, channels: int, dims: int, crops: int = 0
) -> SplitStatistics:
    """Read a split once. Refuses one that the network cannot take, or that teaches nothing."""
    first = split.examples.items[0]
    if dims == 3 and not split.layout.volumes:
        raise InputError(f"the network is 3D, and {first.image} is not a volume; give scans, such as NIfTI")
    statistics = SplitStatistics(split.examples, split.layout, classes.problems, channels, crops)
    if not statistics.pixels.any():
        raise InputError(f"{first.mask} and the masks beside it are all void; check --ignore and --classes")
    return statistics


def warn_of_missing_classes(statistics: SplitStatistics, classes: ClassTable) -> None:
    pixels = statistics.pixels[1::2] if classes.overlap else statistics.pixels
    if missing := [name for name, count in zip(classes.names, pixels, strict=True) if not count]:
        names = some(missing, 8)
        warn(f"the training masks never show {names}, so the network will not learn to predict that")


def in_channel_order(chosen: Normalization, options: TrainOptions) -> Normalization:
    """With `--bgr`. Figures that the user gave are in the network's order already; ours are in the files'."""
    if not options.bgr or chosen.bgr:
        return chosen
    return replace(chosen, bgr=True) if given_normalization(options) else chosen.blue_first()


def choose_normalization(
    options: TrainOptions,
    init: Checkpoint | None,
    layout: Layout,
    statistics: SplitStatistics,
    pretrained: Normalization | None,
) -> Normalization:
    """`pretrained` is how the encoder was fed in its pretraining, if it had one and takes colour."""
    if init is not None:
        return init.normalization
    if given := given_normalization(options):
        return given
    if layout.volumes or len(layout.dtypes) > 1:
        # A scanner's units differ from scan to scan, and mixed dtypes have no common scale.
        return PRESETS["per-image"]
    if layout.dtypes != {"uint8"} or options.max_value is not None:
        return statistics.standardization(options.max_value or 1.0)
    return pretrained or replace(statistics.standardization(255), max_value=None)


def trained_spec(asked: InputSpec, split: Split, dims: int) -> InputSpec:
    """`asked`, with what the training images show of their orientation, spacing and scale."""
    layout, scaling = split.layout, asked.scaling
    needs_peak = scaling.max_value is not None and not scaling.per_image
    return replace(
        asked,
        orientation=layout.orientation,
        spacing=() if asked.resize else layout.spacing[:dims],
        peak=typical_peak(split.examples.items) if needs_peak else None,
    )
