"""The second opinion of `predict --second-opinion`: taught by the network, and kept in the result folder."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch

from seg_uncertainty.core.atomic import parse_safetensors, write_bytes
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.console import counted, note, waiting
from seg_uncertainty.core.errors import InputError, SegUncertaintyError, recording_warnings
from seg_uncertainty.core.hardware import computes_natively, is_out_of_memory
from seg_uncertainty.core.options.run import PredictOptions
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.core.windows import Window, nearest_pixels, whole
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item
from seg_uncertainty.inference.predictor import Images
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.pipeline.ranks import Ranks
from seg_uncertainty.pipeline.second_opinion import gather_references, load_encoder
from seg_uncertainty.results.by_class import result_folders
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.second_opinion.encoder import PatchScale
from seg_uncertainty.second_opinion.features import KeptFeatures
from seg_uncertainty.second_opinion.opinion import remembering
from seg_uncertainty.second_opinion.references import Lesson, TileOfImage
from seg_uncertainty.second_opinion.self_taught import SelfTaught, SelfTaughtModel, fit_self_taught

# Hidden, so that it is never taken for a class's folder or for inputs.
FOLDER = ".second-opinion"


class SelfTeaching:
    """Gives a pipeline its self-taught second opinion. Its methods are in the order of use.

    It is fitted once, before a folder's first result, so that all results there are judged alike.
    """

    def __init__(self, options: PredictOptions, pipeline: Pipeline, ranks: Ranks) -> None:
        self._options, self._pipeline, self._ranks = options, pipeline, ranks
        # The features are kept at 8 bits, so the quicker arithmetic costs them little.
        quick = torch.bfloat16 if computes_natively(pipeline.device, torch.bfloat16) else None
        self._encoder = load_encoder(options, pipeline.device, quick)
        self._file = options.out / FOLDER / "probe.safetensors"
        self._features = options.out / FOLDER / "features"
        self._is_fitted = False
        pipeline.identity |= {"second_opinion": self._encoder.id.sha256, "seed": options.seed}

    def check(self) -> None:
        """Refuse results whose second opinion is lost. For the holder of the folder, before it changes."""
        folders = map(ResultFolder, result_folders(self._options.out))
        if not self._options.overwrite and any(folder.names(done=True) for folder in folders):
            _, _, images = _read(self._file)
            note(
                f"second opinion: the one that this folder has, which learnt from {counted(images, 'image')}"
            )
            self._is_fitted = True

    def fit(self, items: Sequence[Item]) -> None:
        """Unless the folder has one. No mask is opened, since no decoder is given."""
        if self._is_fitted:
            return
        pipeline = self._pipeline
        references, _ = gather_references(
            items,
            None,
            self._encoder,
            self._options,
            pipeline,
            teacher=lambda index, tiles: _lessons(pipeline, items[index], tiles),
            encode=self._kept_features(writers=1),
        )
        if not references.examples:
            raise InputError(
                "--second-opinion learns from the predictions, and those that it tried are empty"
            )
        with waiting("fitting the second opinion"), torch.inference_mode(False):
            judges = [
                fit_self_taught(references.examples, index, len(problem.classes), references.generator())
                for index, problem in enumerate(pipeline.problems)
            ]
        _write(self._file, judges, references.scale, references.images)

    def attach(self) -> None:
        """For every process, once the first has fitted."""
        judges, scale, _ = _read(self._file)
        features = self._kept_features(self._ranks.count)
        encode = remembering(features) if len(judges) > 1 else features
        device = self._pipeline.device
        self._pipeline.self_taught = [SelfTaughtModel(each, scale, encode, device) for each in judges]

    def _kept_features(self, writers: int) -> KeptFeatures:
        return KeptFeatures(self._encoder.features, self._encoder.id.sha256, self._features, writers)


def forget_second_opinion(out: Path) -> None:
    """Its features tell of the images, so they go when the folder's results do."""
    shutil.rmtree(out / FOLDER, ignore_errors=True)


def _lessons(pipeline: Pipeline, item: Item, tiles: Sequence[TileOfImage]) -> list[Lesson]:
    """What the network says of these tiles. An input that fails is reported when its turn comes."""
    problems = len(pipeline.problems)
    lessons = [
        Lesson(
            torch.full((problems, *tile.cells), VOID, dtype=torch.int16),
            torch.zeros(problems, *tile.cells, dtype=torch.float16),
        )
        for tile in tiles
    ]
    try:
        with recording_warnings({}), closing(pipeline.open(item)) as image:
            for region in _regions(pipeline, image, tiles):
                for block in _predicted(pipeline, image, region):
                    for tile, lesson in zip(tiles, lessons, strict=True):
                        _fill(lesson, tile, block)
    except (SegUncertaintyError, MemoryError):
        return []
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return []
    return lessons


def _regions(pipeline: Pipeline, image: OpenItem, tiles: Sequence[TileOfImage]) -> list[Window]:
    """Those to predict: of a large raster only the tiles, and for a 2D network only their slices."""
    if image.source.windowed and not (pipeline.source.spec.resize or image.resampled):
        return [tile.window for tile in tiles]
    if len(image.shape) > pipeline.source.predictor.dims:
        depths = sorted({tile.depth[0].start for tile in tiles})
        return [(*whole(image.shape[:2]), slice(depth, depth + 1)) for depth in depths]
    return [whole(image.shape)]


def _predicted(pipeline: Pipeline, image: OpenItem, region: Window) -> Iterator[Block]:
    def in_image(window: Window) -> Window:
        pairs = zip(window, region, strict=True)
        return tuple(slice(outer.start + span.start, outer.start + span.stop) for span, outer in pairs)

    shape = tuple(span.stop - span.start for span in region)
    images = Images(shape, lambda window: image.read(in_image(window)), resampled=image.resampled)
    for block in pipeline.one_pass().stream(images):
        yield image.without_glass(Block(in_image(block.window), block.prediction))


def _fill(lesson: Lesson, tile: TileOfImage, block: Block) -> None:
    """Give the cells whose centres lie in the block their labels and confidence."""
    cells, pixels = [], []
    for seen, count, span in zip(tile.window, (*tile.cells, 1), block.window, strict=False):
        centres = torch.from_numpy(nearest_pixels(seen.stop - seen.start, count)) + seen.start
        inside = ((centres >= span.start) & (centres < span.stop)).nonzero()[:, 0]
        if not len(inside):
            return
        cells.append(inside)
        pixels.append(centres[inside] - span.start)
    # Of a volume, this picks the one slice too.
    source = (slice(None), pixels[0][:, None], *pixels[1:])
    place = (slice(None), cells[0][:, None], cells[1])
    lesson.labels[place] = block.prediction.labels[source].short().cpu()
    lesson.confidence[place] = block.prediction.confidence[source].nan_to_num(0.0).half().cpu()


def _write(path: Path, judges: Sequence[SelfTaught], scale: PatchScale, images: int) -> None:
    tensors = {
        f"{index}.{name}": tensor.contiguous()
        for index, own in enumerate(judges)
        for name, tensor in vars(own).items()
    }
    record = {"problems": len(judges), "scale": asdict(scale), "images": images}
    write_bytes(path, safetensors.torch.save(tensors, {"record": json.dumps(record)}))


def _read(path: Path) -> tuple[list[SelfTaught], PatchScale, int]:
    """Each problem's judges, their scale, and how many images taught them."""
    try:
        tensors, metadata = parse_safetensors(path.read_bytes())
        record = json.loads(metadata["record"])
        judges = [
            SelfTaught(**{name: tensors[f"{index}.{name}"] for name in SelfTaught.__dataclass_fields__})
            for index in range(record["problems"])
        ]
        return judges, PatchScale(**record["scale"]), record["images"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} is missing or damaged, and the results there were judged by it; add --overwrite to "
            "start the folder again"
        ) from error
