"""What teaches a second opinion where there are no masks: the network itself, and a person's answers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.console import counted, note, progress_bar
from seg_uncertainty.core.errors import InputError, SegUncertaintyError, about, recording_warnings, warn
from seg_uncertainty.core.hardware import is_out_of_memory
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.core.windows import Window, crop, nearest_pixels, overlap, whole, widened
from seg_uncertainty.data.answers import Answer, with_names
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item
from seg_uncertainty.inference.predictor import Images, Predictor
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.second_opinion.answered import Answered, Evidence, fit_answered
from seg_uncertainty.second_opinion.judging import SelfTaughtModel
from seg_uncertainty.second_opinion.references import Lesson, TileOfImage

# With fewer answers, error_probability rests mostly on the label-free weights.
_FEW_ANSWERS = 50


def lessons_of_network(pipeline: Pipeline, item: Item, tiles: Sequence[TileOfImage]) -> list[Lesson]:
    """What one pass says of these tiles. An input that fails is reported when its turn comes."""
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
            for region, numbers in _regions(pipeline, image, [tile.window for tile in tiles]):
                for block in _predicted(pipeline.one_pass(), image, region):
                    for number in numbers:
                        _fill(lessons[number], tiles[number], block)
    except (SegUncertaintyError, MemoryError):
        return []
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return []
    return lessons


def answers_by_item(file: Path, answers: Sequence[Answer], items: Sequence[Item]) -> dict[Item, list[Answer]]:
    """Those that name a class, for each of the items that has any."""
    by_name = {item.name: item for item in items}
    found, strangers = defaultdict(list), []
    for answer in with_names(answers, by_name):
        if answer.name not in by_name:
            strangers.append(answer.name)
        elif answer.label >= 0:
            found[by_name[answer.name]].append(answer)
    if len(strangers) == len(answers):
        raise InputError(
            f"{file} is about other images, such as {strangers[0][:100]}; give the --images that `ask` drew "
            "its points from"
        )
    if not found:
        raise InputError(f"{file} names no class for these images, only void or unsure; answer more")
    if strangers:
        warn(
            f"left out: {counted(len(strangers), 'answer')} about other images, such as {strangers[0][:100]}"
        )
    return found


def learn_from_answers(
    pipeline: Pipeline, model: SelfTaughtModel, answers: dict[Item, list[Answer]]
) -> Answered:
    """The network is run as it will be for the maps, so that the probabilities hold for those."""
    points: list[tuple[Answer, Evidence]] = []
    for item, own in progress_bar(answers.items(), desc="answered images"):
        with about("--answers"), recording_warnings({}), closing(pipeline.open(item)) as image:
            points += _evidence_at(pipeline, model, image, own)
    if not points:
        raise InputError("no answer lies on a pixel with a prediction; give the answers about these images")
    note(f"the second opinion learns from {counted(len(points), 'answer')}")
    if len(points) < _FEW_ANSWERS:
        warn(f"error_probability rests on only {counted(len(points), 'answer')}; give a few hundred")
    points.sort(key=lambda point: (len(point[0].id), point[0].id))
    with torch.inference_mode(False):
        evidence = Evidence(*map(torch.stack, zip(*(each for _, each in points), strict=True)))
        labels = torch.tensor([answer.label for answer, _ in points])
        chances = torch.tensor([answer.chance for answer, _ in points], dtype=torch.float64)
        return fit_answered(evidence, labels, chances, torch.tensor(model.weights))


def _evidence_at(
    pipeline: Pipeline, model: SelfTaughtModel, image: OpenItem, answers: Sequence[Answer]
) -> Iterator[tuple[Answer, Evidence]]:
    """For each answer at a pixel with data."""
    shape, plane = image.shape, image.shape[:2]
    pixels = [_pixel_of(answer, image) for answer in answers]
    tiles = [(*model.scale.tiles(plane, pixel[:2])[0].seen, *pixel[2:]) for pixel in pixels]
    windows = [(*widened(pixel[:2], model.reach(shape), plane), *pixel[2:]) for pixel in pixels]
    logits, looks = model.reader(shape, image.picture), model.looks_reader(shape, image.picture)
    for region, numbers in _regions(pipeline, image, tiles):
        blocks = _predicted(pipeline.uncalibrated(), image, region)
        for number, probs in _joined(blocks, {number: windows[number] for number in numbers}):
            window, pixel = windows[number], pixels[number]
            own = crop(probs, window, pixel).flatten().cpu()
            if own.isnan().any():
                continue
            known, picture = probs.nan_to_num(0.0).to(model.device), image.picture(window).to(model.device)
            opinions = model.opinions(known, logits(window), picture, shape)
            logs = torch.stack([crop(each, window, pixel).flatten() for each in opinions]).cpu()
            yield answers[number], Evidence(logs, own, F.normalize(looks(pixel).flatten(), dim=0).cpu())


def _pixel_of(answer: Answer, image: OpenItem) -> Window:
    """As the network sees the image."""
    index, shape = answer.index, image.source.shape
    if len(index) != len(shape) or any(at >= size for at, size in zip(index, shape, strict=True)):
        raise InputError(
            f"the point {answer.id[:60]} lies outside {image.item.image}; give the images that `ask` drew "
            "its points from, with the same options"
        )
    return image.turn.turned_window(tuple(slice(at, at + 1) for at in index))


def _regions(pipeline: Pipeline, image: OpenItem, tiles: Sequence[Window]) -> list[tuple[Window, list[int]]]:
    """What to predict for these tiles, and the numbers of those in each region.

    Of a large raster only the tiles are predicted, and with a 2D network only their slices.
    """
    regions = defaultdict(list)
    for number, tile in enumerate(tiles):
        if image.source.windowed and not (pipeline.source.spec.resize or image.resampled):
            region = tile
        elif len(image.shape) > pipeline.source.predictor.dims:
            region = (*whole(image.shape[:2]), tile[2])
        else:
            region = whole(image.shape)
        regions[tuple((span.start, span.stop) for span in region)].append(number)
    return [(tuple(slice(*span) for span in spans), numbers) for spans, numbers in sorted(regions.items())]


def _predicted(predictor: Predictor, image: OpenItem, region: Window) -> Iterator[Block]:
    def in_image(window: Window) -> Window:
        pairs = zip(window, region, strict=True)
        return tuple(slice(outer.start + span.start, outer.start + span.stop) for span, outer in pairs)

    shape = tuple(span.stop - span.start for span in region)
    images = Images(shape, lambda window: image.read(in_image(window)), resampled=image.resampled)
    for block in predictor.stream(images):
        yield image.without_glass(Block(in_image(block.window), block.prediction))


def _joined(blocks: Iterable[Block], windows: dict[int, Window]) -> Iterator[tuple[int, Tensor]]:
    """Each window's probabilities, as soon as the block with its far corner has come."""
    held: dict[int, Tensor] = {}
    for block in blocks:
        probs = block.prediction.probs
        for number, window in windows.items():
            if (shared := overlap(window, block.window)) is None:
                continue
            if number not in held:
                held[number] = probs.new_empty(*probs.shape[:2], *(span.stop - span.start for span in window))
            crop(held[number], window, shared).copy_(crop(probs, block.window, shared))
            if all(part.stop == span.stop for part, span in zip(shared, window, strict=True)):
                yield number, held.pop(number)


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
