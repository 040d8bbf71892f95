"""Store examples of what releases since 0.2 can write: `python -m tests.promises.make_features`.

They go to `stored/VERSION-features`, which is never written again. All the data is synthetic.
"""

import contextlib
import os
import shutil
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import seg_uncertainty as su
from tests.data import scans, slides
from tests.promises import examples, features
from tests.promises.features import LABELLED, OWN, run
from tests.promises.folders import make_portable, remove_drawings, without_bf16
from tests.promises.make_runs import anonymous
from tests.second_opinion.encoders import tiny_encoder

CLASSES = ["red", "green", "blue"]


def write_inputs(rng):
    for folder in ("data/images", "data/masks", "spoilt"):
        Path(folder).mkdir(parents=True)
    for index in range(8):
        mask = rng.integers(3, size=(2, 2)).repeat(14, 0).repeat(14, 1).astype(np.uint8)
        image = (30 + 170 * np.eye(3)[mask] + 16 * rng.integers(3, size=(28, 28, 3))).astype(np.uint8)
        mask = np.roll(mask, index % 3, axis=1)  # so that the network has errors
        for folder, values in {
            "data/images": image,
            "data/masks": mask,
            "spoilt": (mask + (index == 5)) % 3,
        }.items():
            Image.fromarray(values).save(f"{folder}/{index}.png")
    voxels = rng.integers(65535, size=(8, 6, 3)).astype(np.uint16)
    scans.write_series(Path("scans/series"), voxels, **dict.fromkeys(scans.PATIENT, ""))
    for name in ("first.nrrd", "second.mha"):
        scans.write_itk(Path("scans", name), voxels, scans.OBLIQUE)
    pixels = slides.section(96, 128)[0] // 8 * 8
    slides.write_pyramid("slide.tif", [pixels, slides.halved(pixels, 2)], mpp=2)


def save(model, name):
    su.save_checkpoint(model, f"{name}.safetensors", classes=CLASSES, normalization="unit")


def write_models():
    save(blind := features.network(), "teacher")
    run(f"distill --checkpoint teacher.safetensors {OWN} --images data/images", "student.safetensors")
    run(
        f"calibrate --checkpoint student.safetensors {OWN} {LABELLED} --risk 0.3",
        "student-calibration.safetensors",
    )
    run(f"export {features.STUDENT}", "student.onnx")

    blind[0].weight.data[:, 2] = blind[0].weight.data[:, 0]  # it takes blue for red
    save(blind, "blind")
    once = f"--checkpoint blind.safetensors {OWN} --one-pass"
    run(f"calibrate {once} {LABELLED} --second-opinion --opinion-model {tiny_encoder('encoder')}", "fitted")
    fitted = su.load_calibration("fitted")
    # Its encoder is named by its absolute path.
    opinion = replace(fitted.second_opinion, encoder=replace(fitted.second_opinion.encoder, name="encoder"))
    replace(fitted, second_opinion=opinion).save("opinion-calibration.safetensors")
    os.remove("fitted")

    run(f"predict --checkpoint teacher.safetensors {OWN} --images data/images --save-probabilities", "made")
    shutil.move("made/probabilities", "probabilities")
    shutil.rmtree("made")
    run(
        f"calibrate --probabilities probabilities --classes red,green,blue {LABELLED}",
        "saved-calibration.safetensors",
    )

    Path("regions.json").write_text('{"labels": {"background": 0, "any": [1, 2], "blue": [2]}}')
    for path in Path("data").glob("*/*.png"):  # a calibration refuses the training images
        ("turned" / path.parent).mkdir(parents=True, exist_ok=True)
        Image.open(path).rotate(90).save("turned" / path)
    regions = "--multilabel --classes regions.json --normalization unit --steps 2 --workers 0"
    run(f"train {features.TWO} {regions} --images turned/data/images --masks turned/data/masks", "made")
    shutil.move("made/model.safetensors", "multilabel.safetensors")
    for folder in ("made", "turned"):
        shutil.rmtree(folder)
    run(
        f"calibrate --checkpoint multilabel.safetensors {features.TWO} --samples 4 {LABELLED}",
        "multilabel-calibration.safetensors",
    )


def write_folders():
    """Less what `heatmaps` draws."""
    for name in features.FOLDERS:
        features.write_folder(name, Path("finished", name))
    run("compare finished/distilled finished/opinion", "comparison")
    Path("comparison/comparison.html").unlink()

    for state in Path("finished").rglob(".state"):
        make_portable(state.parent)
        remove_drawings(state.parent)
    features.replace_folder(os.getcwd(), features.PLACE)
    marks = '"5","data/images/5.png",,"wrong label",\n"0","data/images/0.png",,"fine",\n'
    Path("marks.csv").write_text(f"name,file,region,mark,pixels\n{marks}", "utf-8-sig")


if __name__ == "__main__":
    target = examples.STORED / f"{su.__version__}-features"
    if target.exists():
        sys.exit(f"{target} exists, and users may have such files; raise the package's version first")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), without_bf16():
        torch.manual_seed(2)
        write_inputs(np.random.default_rng(2))
        write_models()
        write_folders()
        target.mkdir()
        with tarfile.open(target / "features.tar.xz", "w:xz", preset=9) as archive:
            for name in sorted(os.listdir()):
                archive.add(name, filter=anonymous)
