"""Result folders whose regions and ranks are known, written as `evaluate` writes them."""

import json

import numpy as np
import torch
from PIL import Image

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.prediction import derive_prediction
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.items import Item
from seg_uncertainty.metrics.suite import MetricSuite
from seg_uncertainty.results.records import Failure
from tests.results.folders import new_run, running, writing

MARKUP = '<img src=x onerror="document.title=1">'
CLASSES = ClassTable.of({3: "road", 7: f"</script>{MARKUP}", 9: "{{ sky }} & ü"})
# Most uncertain first.
NAMES = ["b 10", f"sub dir/#1 50% ü?&amp; {MARKUP}", "b 9"]
SHAPE = (60, 80)
DOUBTFUL = np.s_[10:22, 50:70]
MISLABELLED = np.s_[40:50, 8:24]


def fields(doubt):
    """A prediction that is unsure and wrong in DOUBTFUL, and a mask that is wrong in MISLABELLED."""
    probs = torch.tensor([0.98, 0.01, 0.01]).repeat(*SHAPE, 1)
    probs[DOUBTFUL] = torch.tensor([0.3, 0.5, 0.2])
    variance = torch.full_like(probs, 1e-6)
    variance[DOUBTFUL] = doubt
    probs, variance = probs.movedim(-1, 0)[None], variance.movedim(-1, 0)[None]
    target = torch.zeros(SHAPE, dtype=torch.int64)
    target[MISLABELLED] = 2
    return derive_prediction(probs, variance, mutual_information=variance[:, 0]), target[None]


def write_results(root, names=NAMES, *, masks=True, failed=(), **options):
    items = []
    run = new_run(root / "out", classes=CLASSES, ignore=None, rank_by="variance", **options)
    with running(run):
        for index, name in enumerate(names):
            path = _write_picture(root / f"{index}.png")
            items.append(Item(name, path, path if masks else None))
            with open_image(path) as source, writing(run, items[-1], source) as writer:
                prediction, target = fields(0.05 / (1 + index))
                target[0, -1, : 10 * index] = 1
                target[0, :3, :3] = VOID
                suite = MetricSuite(len(CLASSES))
                suite.update(prediction, target, torch.full_like(prediction.probs, 1 / 3))
                maps = {key: values[0].numpy() for key, values in prediction.maps.items()}
                whole = tuple(slice(0, size) for size in source.shape)
                writer.add(whole, prediction.labels[0].numpy(), maps, target[0].numpy() if masks else None)
                writer.finish(suite.state() if masks else None, {"unfamiliar": index == 2})
        run.finish(items, sampling={"note": MARKUP}, failed=[Failure(**each) for each in failed])
    return root / "out" / "report.html"


def multiply(folder, count):
    """List the first image `count` times, each with as many regions as a picture can have."""
    index = folder / "records.jsonl"
    entry = json.loads(index.read_text().splitlines()[0])
    entry |= {key: entry[key][:1] * 10 for key in ("regions", "label_errors")}
    rows = (
        entry | {"rank": rank, "columns": entry["columns"] | {"error_rate": rank / count}}
        for rank in range(1, count + 1)
    )
    index.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_picture(path):
    Image.linear_gradient("L").resize(SHAPE[::-1]).save(path)
    return path
