"""However a run ends, running it again gives the results of one that was never disturbed."""

import errno
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from seg_uncertainty.pipeline.image_writer import ImageWriter
from seg_uncertainty.pipeline.pipeline import Pipeline
from tests.commands.runs import ROOT, Scene, network


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    scene = Scene.make(tmp_path_factory.mktemp("resume"), count=4)
    assert scene.run("evaluate", "whole") == 0
    return scene


def before_sampling(monkeypatch, action):
    write = ImageWriter.writing

    def watched(self, *arguments):
        action(self._item.name)
        return write(self, *arguments)

    monkeypatch.setattr(ImageWriter, "writing", watched)


def test_ctrl_c_keeps_what_was_sampled_and_only_the_rest_is_done(scene, monkeypatch, capsys, request):
    # A shell starts its background jobs with SIGINT ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    with monkeypatch.context() as patch:
        before_sampling(patch, lambda name: name == "im2" and signal.raise_signal(signal.SIGINT))
        assert scene.run("evaluate", "interrupted") == 130
    assert "again to resume" in capsys.readouterr().err
    assert scene.finished("interrupted") == ["im0", "im1"]
    assert not (scene.root / "interrupted" / "metrics.json").exists()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("reader", "writer"))]
    sampled = []
    before_sampling(monkeypatch, sampled.append)
    assert scene.run("evaluate", "interrupted", "--memory-budget", "1GiB") == 0
    assert sampled == ["im2", "im3"]
    scene.assert_same("interrupted", "whole")


def test_an_unfinished_folder_keeps_the_options_that_are_left_out(tmp_path, monkeypatch, capsys):
    scene, flags = Scene.make(tmp_path, count=2), ("--seed", 5, "--bgr", "--colormap", "gray")
    assert scene.run("predict", "whole", *flags) == 0

    def stop(name):
        if name == "im1":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        before_sampling(patch, stop)
        assert scene.run("predict", "out", *flags) == 130
    assert scene.run("predict", "out", "--seed", 6) == 1
    assert scene.run("predict") == 0
    assert "resuming: 1 of 2" in capsys.readouterr().err
    np.testing.assert_array_equal(scene.maps("im1")["variance"], scene.maps("im1", "whole")["variance"])
    assert scene.json("out/run.json")["style"]["colormap"] == "gray"
    assert scene.run("predict") == 1  # now that it is finished, this asks for other results


def test_a_full_disk_stops_the_run(scene, monkeypatch, capsys):
    replace = Path.replace

    def no_room(self, target):
        if Path(target).name == "im1.npz":
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", no_room)
        assert scene.run("evaluate", "full") == 1
    assert "im1.npz: No space left on device; free some disk space" in capsys.readouterr().err
    assert "im1" not in scene.finished("full")
    assert scene.run("evaluate", "full") == 0
    scene.assert_same("full", "whole")


def test_other_settings_or_weights_need_overwrite(tmp_path, capsys):
    scene = Scene.make(tmp_path, count=1)
    assert scene.run("predict") == 0
    variance = scene.maps("im0")["variance"]
    assert scene.run("predict", "out", "--seed", 1) == 1
    assert "seed" in capsys.readouterr().err.splitlines()[-1]
    torch.save(network(seed=1).state_dict(), tmp_path / "weights.pt")
    assert scene.run("predict") == 1
    assert "--overwrite" in capsys.readouterr().err and (scene.maps("im0")["variance"] == variance).all()
    assert scene.run("predict", "out", "--overwrite") == 0
    assert (scene.maps("im0")["variance"] != variance).any()


def test_a_factory_that_now_makes_another_network_is_noticed(tmp_path, monkeypatch, capsys):
    scene = Scene.make(tmp_path, count=1, factory="grey")
    assert scene.run("predict") == 0
    monkeypatch.setattr("tests.commands.runs.grey", lambda: network(channels=1, rate=0.5))
    assert scene.run("predict") == 1
    assert "layers changed" in capsys.readouterr().err


def test_reading_and_writing_overlap_the_sampling(scene, monkeypatch):
    """The next image is opened while this one waits to be sampled; the last is still unwritten."""
    opened_next, sampling = threading.Event(), threading.Event()
    open_item, write, waits = Pipeline.open, ImageWriter.start, []

    def watched_open(self, item, decoder=None):
        if item.name == "im2":
            opened_next.set()
        return open_item(self, item, decoder)

    def held_write(self):
        waits.append(sampling.wait(60))
        return write(self)

    def sample(name):
        if name == "im1":
            waits.append(opened_next.wait(60))
            sampling.set()

    monkeypatch.setattr(Pipeline, "open", watched_open)
    monkeypatch.setattr(ImageWriter, "start", held_write)
    before_sampling(monkeypatch, sample)
    assert scene.run("predict", "overlapped") == 0
    assert waits == [True] * 5


def spawn(module, arguments, **options):
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600, **options)


@pytest.mark.slow
def test_a_killed_run_is_completed(scene):
    killed = spawn("tests.commands.runs", ["SIGKILL", "im3", *scene.arguments("evaluate", "killed")])
    assert killed.returncode == -signal.SIGKILL and 0 < len(scene.finished("killed")) < 4
    assert scene.run("evaluate", "killed") == 0
    scene.assert_same("killed", "whole")


@pytest.mark.slow
def test_a_write_that_the_system_refuses_can_be_resumed(scene):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    stopped = spawn("seg_uncertainty", scene.arguments("evaluate", "limited"), preexec_fn=limit)
    assert stopped.returncode == 1 and "Traceback" not in stopped.stderr
    assert "free some disk space" in stopped.stderr
    assert scene.run("evaluate", "limited") == 0
    scene.assert_same("limited", "whole")


@pytest.mark.slow
def test_a_folder_in_use_is_refused(scene, monkeypatch):
    second = []
    arguments = scene.arguments("evaluate", "busy", "--overwrite")
    before_sampling(
        monkeypatch, lambda name: name == "im2" and second.append(spawn("seg_uncertainty", arguments))
    )
    assert scene.run("evaluate", "busy") == 0
    assert second[0].returncode == 1 and "in use" in second[0].stderr
    scene.assert_same("busy", "whole")
