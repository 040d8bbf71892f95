"""Result folders whose pictures, labels and maps a test dictates."""

import numpy as np
from PIL import Image

from seg_uncertainty.data.items import Item
from seg_uncertainty.results.reader import Results
from tests.results.folders import new_run, running, windows, writing


def blocks(seed, shape=(32, 48), side=8):
    """Squares of random values from 0 to 1."""
    coarse = np.random.default_rng(seed).random([-(-size // side) for size in shape])
    return np.kron(coarse, np.ones((side,) * len(shape)))[tuple(map(slice, shape))]


def picture(folder, name, values, suffix=".png"):
    (path := folder / "in" / (name + suffix)).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * values).astype(np.uint8)).convert("RGB").save(path)
    return Item(name, path)


def results_of(out, inputs, *, calibrated=True, **options):
    """Each input is an item, its chance of error, and optionally its labels and suggestions as channels."""
    maps = ["variance", "confidence", "error_probability"] if calibrated else ["variance", "confidence"]
    items, run = [item for item, *_ in inputs], new_run(out, maps=maps, **{"ignore": 255} | options)
    with running(run, items):
        for item, error, *labels in inputs:
            with item.open() as source, writing(run, item, source) as writer:
                error = np.broadcast_to(error, source.shape).astype(np.float32)
                # The variance is misleading: it is highest where the labels are best.
                maps = {"variance": (1 - error) / 4, "confidence": 1 - error}
                maps |= {"error_probability": error, "confidence": 0 * error + 1} if calibrated else {}
                own, *suggested = labels or [np.zeros(source.shape, int)]
                own = np.where(np.isnan(error), -1, own)
                for window in windows(source.shape, 100 if source.windowed else 10**6):
                    block = {name: values[window] for name, values in maps.items()}
                    writer.add(window, own[window], block, None, *(each[window] for each in suggested))
                writer.finish(None, {})
        run.finish(items)
    return Results(out)
