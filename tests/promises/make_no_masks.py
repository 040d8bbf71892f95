"""Store examples of what releases since 0.3 can write: `python -m tests.promises.make_no_masks`.

They go to `stored/VERSION-no-masks`, which is never written again. All the data is synthetic.
It needs a CPU with bf16 arithmetic.
"""

import contextlib
import csv
import json
import os
import shutil
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.training.folder import TrainingFolder
from tests.promises import examples, features, no_masks
from tests.promises.features import run
from tests.promises.folders import make_portable, remove_drawings, without_bf16
from tests.promises.make_runs import anonymous
from tests.promises.no_masks import BLIND, CLASSES, NETWORK
from tests.second_opinion.encoders import tiny_encoder

# These images are not stored. Counts get intervals only from 20 or more.
LABELLED = "--images labelled/images --masks labelled/masks --device cpu"


def write_scenes(root, count, rng):
    """Squares on red, and specks of their colours that are not in the mask."""
    for index in range(count):
        mask = np.zeros((28, 28), np.uint8)
        for corner, label in zip(rng.permutation(4)[:3], (1, 2, rng.integers(3)), strict=True):
            y, x = 14 * np.array(divmod(corner, 2)) + rng.integers(1, 4, size=2)
            mask[y : y + 9, x : x + 9] = label
        seen = mask.copy()
        for y, x in rng.integers(25, size=(2, 2)):
            seen[y : y + 3, x : x + 3] = rng.integers(1, 3)
        image = (30 + 170 * np.eye(3)[seen] + 16 * rng.integers(3, size=(28, 28, 3))).astype(np.uint8)
        for side, values in {"images": image, "masks": mask}.items():
            Path(root, side).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(f"{root}/{side}/{index}.png")


def save(model, name):
    su.save_checkpoint(model, f"{name}.safetensors", classes=CLASSES.split(","), normalization="unit")


def write_models():
    save(network := features.network(), "network")
    safetensors.torch.save_file(network.state_dict(), "weights.safetensors")
    network[0].weight.data[:, 2] = network[0].weight.data[:, 0]  # it takes blue for the background
    save(network, "blind")
    tiny_encoder("encoder")

    sizes = {"hidden_sizes": [4] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    sizes |= {"mlp_ratios": [1] * 4, "sr_ratios": [1] * 4, "decoder_hidden_size": 8}
    config = transformers.SegformerConfig(**sizes, id2label=dict(enumerate(CLASSES.split(","))))
    transformers.SegformerForSemanticSegmentation(config).save_pretrained("hub")
    processor = {"image_mean": 0.4, "image_std": 0.2, "do_resize": True, "size": {"height": 64, "width": 64}}
    Path("hub/preprocessor_config.json").write_text(json.dumps(processor))
    run(f"train --init hub {LABELLED} --steps 40 --learning-rate 0.03 --precision fp32 --workers 0", "made")
    shutil.move("made/model.safetensors", "segformer.safetensors")
    for folder in ("hub", "made"):
        shutil.rmtree(folder)


def write_calibrations():
    run(f"calibrate {NETWORK} --samples 4 {LABELLED}", "objects-calibration.safetensors")

    Path("map.csv").write_text("output,class\nbackground,ground\n*,thing\n")
    Path("two").mkdir()
    for path in Path("labelled/masks").iterdir():
        Image.fromarray(np.asarray(Image.open(path)).clip(0, 1)).save(f"two/{path.name}")
    mapped = "--class-map map.csv --classes ground,thing --images labelled/images --masks two --device cpu"
    run(f"calibrate {NETWORK} --one-pass {mapped}", "mapped-calibration.safetensors")

    run(f"calibrate {BLIND} --second-opinion {LABELLED.replace('labelled', 'data')}", "fitted")
    fitted = su.load_calibration("fitted")
    assert fitted.second_opinion.precision == "bf16"
    # Its encoder is named by its absolute path.
    opinion = replace(fitted.second_opinion, encoder=replace(fitted.second_opinion.encoder, name="encoder"))
    replace(fitted, second_opinion=opinion).save("bf16-calibration.safetensors")
    for path in ("fitted", "map.csv"):
        os.remove(path)
    for folder in ("labelled", "two"):
        shutil.rmtree(folder)


def command(line, status=0):
    assert main(line.split()) == status, line


def write_check():
    """The masks answer, but for one question that is left unsure and one that is void."""
    command(f"{no_masks.ASK} 60")
    with open("check/questions.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        label = Image.open(f"data/masks/{row['name']}.png").getpixel((int(row["x"]), int(row["y"])))
        row["answer"] = CLASSES.split(",")[label]
    rows[5]["answer"], rows[30]["answer"] = "unsure", "void"
    with open("answers.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    command(no_masks.ASSESS)


def write_folders():
    # The last image is added later, so a second opinion that was fitted again would give other maps.
    os.rename("data/images/4.png", "later.png")
    no_masks.write_folder("taught", "finished/taught")
    os.rename("later.png", "data/images/4.png")
    no_masks.write_folder("taught", "finished/taught")
    write_check()
    for name in list(no_masks.FOLDERS)[1:]:
        no_masks.write_folder(name, f"finished/{name}")
    command(no_masks.SELECT)


def write_adaptations():
    @contextlib.contextmanager
    def interrupted(folder, saving=TrainingFolder.saving):
        with saving(folder) as place:
            yield place
        raise KeyboardInterrupt

    command(f"{no_masks.ADAPT} adapted")
    with mock.patch.object(TrainingFolder, "saving", interrupted):
        command(f"{no_masks.ADAPT} interrupted", status=130)


def make_small_and_portable():
    """Pages are drawn again, and nothing reads these previews back. Only a resumed folder needs overlays."""
    for state in Path().rglob(".state"):
        make_portable(state.parent)
        for layer in ("thumbnail", *su.open_results(state.parent).run["maps"]):
            for path in (state.parent / "previews" / layer).glob("*"):
                Image.open(path).resize((8, 8)).save(path)
    for name in no_masks.FOLDERS.keys() - no_masks.SELF_TAUGHT:
        remove_drawings(Path("finished", name))
    for pattern in ("*.html", "loss.png", "*.lock"):
        for path in Path().rglob(pattern):
            path.unlink()
    here = json.dumps(os.getcwd() + os.sep)[1:-1].encode()
    for path in (*Path().rglob("run.json"), Path("check/check.json")):
        path.write_bytes(path.read_bytes().replace(here, b""))


if __name__ == "__main__":
    target = examples.STORED / f"{su.__version__}-no-masks"
    if target.exists():
        sys.exit(f"{target} exists, and users may have such files; raise the package's version first")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        torch.manual_seed(3)
        rng = np.random.default_rng(3)
        write_scenes("data", 5, rng)
        write_scenes("labelled", 24, rng)
        write_models()
        write_calibrations()
        with without_bf16():
            write_folders()
            write_adaptations()
        make_small_and_portable()
        target.mkdir()
        with tarfile.open(target / "no-masks.tar.xz", "w:xz", preset=9) as archive:
            for name in sorted(os.listdir()):
                archive.add(name, filter=anonymous)
