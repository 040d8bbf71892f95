"""Inputs that are shared out between processes."""

import os
import sys

import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.pipeline import writing
from seg_uncertainty.pipeline.image_writer import ImageWriter
from tests.commands.test_saved import Saved

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")

NAMES = [f"im{index}" for index in range(7)]


@pytest.fixture
def scene(tmp_path):
    scene = Saved.make(tmp_path, count=len(NAMES))
    scene.fold("saved", 0, NAMES)
    return scene


@pytest.fixture
def use_workers(monkeypatch, tmp_path):
    """A function that turns them on. Its list gets the images that this process writes itself."""
    start, here, own = ImageWriter.start, os.getpid(), []

    def noted_start(writer):
        own.extend([writer._item.name] * (os.getpid() == here))
        start(writer)

    def turn_on():
        monkeypatch.setattr(writing, "most_workers", lambda: 3)
        monkeypatch.setattr(writing, "_FEWEST_PER_WORKER", 2)
        monkeypatch.setattr(ImageWriter, "start", noted_start)
        return own

    return turn_on


def save_segnet(path):
    su.save_checkpoint(su.create_model("segnet-basic", num_classes=3), path, classes=3, normalization="unit")


def test_workers_give_the_same_folder_failures_and_warnings(scene, use_workers, capsys):
    probs = np.load(scene.root / "saved/im2_probs.npy")
    probs[:, 5, 5] = np.nan
    np.save(scene.root / "saved/im2_probs.npy", probs)
    picture = scene.root / "images/im4.png"
    picture.write_bytes(picture.read_bytes()[:200])

    assert scene.saved("evaluate", "alone", ["saved"]) == 3
    alone = capsys.readouterr().err
    own = use_workers()
    assert scene.saved("evaluate", "shared", ["saved"]) == 3
    assert own == []
    assert capsys.readouterr().err == alone.replace("alone", "shared")
    assert "no prediction" in alone and "im4.png" in alone
    scene.assert_same("alone", "shared")
    for key in ("failed", "warnings", "images"):
        assert scene.json("shared/run.json")[key] == scene.json("alone/run.json")[key]


@pytest.mark.slow
def test_our_own_networks_are_shared_out_and_the_users_code_is_not(scene, use_workers):
    save_segnet(scene.root / "net.safetensors")
    options = {"checkpoint": scene.root / "net.safetensors", "images": scene.root / "images", "samples": 3}
    su.predict(**options, device="cpu", out=scene.root / "alone")
    own = use_workers()
    su.predict(**options, device="cpu", out=scene.root / "shared")
    assert own == []
    scene.assert_same("alone", "shared")
    assert scene.run("predict") == 0
    assert own == NAMES


def test_a_network_keeps_its_threads_where_there_is_work_for_few_workers(scene, use_workers, monkeypatch):
    save_segnet(scene.root / "net.safetensors")
    own = use_workers()
    monkeypatch.setattr(writing, "most_workers", lambda: 16)
    su.predict(
        checkpoint=scene.root / "net.safetensors",
        images=scene.root / "images",
        one_pass=True,
        out=scene.root / "out",
    )
    assert own == NAMES


def test_a_picture_too_large_to_share_the_memory_is_done_alone(scene, use_workers, monkeypatch):
    Image.new("RGB", (100, 100)).save(scene.root / "images/large.png")
    scene.fold("saved", 0, ["large"])
    monkeypatch.setattr(writing, "_WORKER_BYTES", 2**20)
    own = use_workers()
    assert scene.saved("predict", "out", ["saved"]) == 0
    assert own == ["large"]
    assert scene.finished() == [*NAMES, "large"]


def test_a_full_disk_in_a_worker_ends_the_run_and_it_resumes(scene, use_workers, monkeypatch, capsys):
    def full(writer, *arguments):
        if writer._item.name == "im3":
            raise OSError(28, "No space left on device")
        finish(writer, *arguments)

    finish = ImageWriter.finish
    assert scene.saved("evaluate", "alone", ["saved"]) == 0
    use_workers()
    with monkeypatch.context() as patch:
        patch.setattr(ImageWriter, "finish", full)
        assert scene.saved("evaluate", "out", ["saved"]) == 1
    assert "free some disk space" in capsys.readouterr().err
    assert "im0" in scene.finished() and "im3" not in scene.finished()
    assert scene.saved("evaluate", "out", ["saved"]) == 0
    scene.assert_same("alone", "out")
