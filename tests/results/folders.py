"""Result folders made from made-up maps, with no model."""

import csv
import itertools
from contextlib import closing, contextmanager

import numpy as np
from PIL import Image

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.options.results import ResultOptions
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.items import Item
from seg_uncertainty.metrics.suite import MetricSuite
from seg_uncertainty.pipeline.inspection import Inspection
from seg_uncertainty.pipeline.result_run import ResultRun
from tests.predictions import synthetic

CLASSES = ClassTable(("road", "tree", "car"), (1, 5, 9), ((255, 0, 0), (0, 255, 0), (0, 0, 255)))
MAPS = ("variance", "entropy", "mutual_information", "confidence")


def maps_from(variance):
    variance = np.asarray(variance, np.float32)
    return {
        "variance": variance,
        "entropy": variance * 4,
        "mutual_information": variance * 2,
        "confidence": 1 - variance,
    }


def picture(folder, name, shape=(24, 32), suffix=".png"):
    path = folder / "in" / (name + suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (*shape, 3), np.uint8)).save(path)
    return Item(name, path)


def geotiff(folder, name, shape, **place):
    import rasterio

    place = place or {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    path = folder / f"{name}.tif"
    with rasterio.open(path, "w", "GTiff", shape[1], shape[0], 1, dtype="uint8", tiled=True, **place) as file:
        file.write(np.full((1, *shape), 90, np.uint8))
    return Item(name, path)


def new_run(out, *, identity=None, classes=CLASSES, ignore=0, maps=MAPS, **options):
    return ResultRun(
        ResultOptions(out=out, **{"full_precision": not options.get("compact")} | options),
        out,
        identity=identity or {"samples": 20},
        classes=classes,
        ignore_index=ignore,
        maps=maps,
        inspection=Inspection(),
    )


@contextmanager
def running(run, items=()):
    with run.checked(items):
        run.start()
        yield


def windows(shape, side):
    spans = [[slice(start, min(start + side, size)) for start in range(0, size, side)] for size in shape]
    return itertools.product(*spans)


@contextmanager
def writing(run, item, source):
    with closing(run.image(item, source)) as writer:
        writer.start()
        yield writer


def write(run, item, variance=0.01, labels=0, target=None, side=10**6, state=None):
    with open_image(item.image) as source, writing(run, item, source) as writer:
        maps = maps_from(np.broadcast_to(variance, source.shape))
        labels = np.broadcast_to(labels, source.shape)
        for window in windows(source.shape, side):
            block = {name: values[window] for name, values in maps.items()}
            writer.add(window, labels[window], block, None if target is None else target[window])
        writer.finish(state, {})


def metric_state():
    suite = MetricSuite(3)
    suite.update(*synthetic(images=1, classes=3))
    return suite.state()


def complete(out, items, *, results=None, scored=False, **options):
    """Run to the end, and return the names that had to be computed. `results` gives `write`'s arguments."""
    run = new_run(out, **options)
    with running(run, items):
        pending = run.pending(items)
        for item in pending:
            write(run, item, **(results or {}).get(item.name, {}), state=metric_state() if scored else None)
        run.finish(items)
    return [item.name for item in pending]


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
