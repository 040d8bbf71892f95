"""Several processes on one folder, over gloo on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.cli import main
from seg_uncertainty.pipeline import ranks
from seg_uncertainty.pipeline.ranks import Ranks
from tests.commands.runs import ROOT, Scene

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
# Far above what a run takes: it only keeps a hang from stalling the test suite.
HANG = 600


@given(images=st.integers(0, 40), count=st.integers(1, 9))
def test_every_image_is_in_one_share(images, count):
    shares = [Ranks(index, count).share(range(images)) for index in range(count)]
    assert sorted(image for share in shares for image in share) == list(range(images))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize("command", ["calibrate", "place-dropout", "distill", "audit"])
def test_only_the_first_process_runs_a_command_that_is_not_shared(command, tmp_path, monkeypatch, capsys):
    flags = ["--classes", 2] if command == "audit" else ["--checkpoint", "run"]
    flags += ["--masks", "masks"] * (command != "distill")
    monkeypatch.chdir(tmp_path)
    for rank, status in (("1", 0), ("0", 1)):
        for name, value in {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        assert main([command, *flags, "--images", "absent", "--out", "out.safetensors"]) == status
        assert ("absent" in capsys.readouterr().err) == bool(status)


def test_each_process_takes_the_gpu_of_its_local_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(ranks, "resolve_device", str)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert [Ranks(6, 8).device(name) for name in ("auto", "cuda:0", "cpu")] == ["cuda:2", "cuda:0", "cpu"]


@pytest.fixture
def scene(tmp_path):
    """With one thread, as torchrun gives its processes, so that sums are rounded alike."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield Scene.make(tmp_path, count=5)
    torch.set_num_threads(threads)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def launch(*commands):
    """One process for each command, with no launcher to end the others when one fails."""
    shared = {**os.environ, **LOOPBACK, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", *command],
            env={**shared, "RANK": str(rank), "WORLD_SIZE": str(len(commands))},
            cwd=ROOT,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, command in enumerate(commands)
    ]
    try:
        errors = [process.communicate(timeout=HANG)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], errors


@pytest.mark.slow
def test_torchrun_gives_the_results_of_one_process(scene):
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    program = Path(sys.executable).with_name("seg-uncertainty")
    command = [sys.executable, "-m", *launcher, f"--master-port={free_port()}", "--no-python", program]
    result = subprocess.run(
        [*command, *scene.arguments("evaluate", "two")],
        env={**os.environ, **LOOPBACK},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=HANG,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Results for 5 images") == 1 and scene.json("two/run.json")["processes"] == 2
    assert scene.run("evaluate", "one") == 0
    scene.assert_same("two", "one")


@pytest.mark.slow
def test_a_process_without_images_and_one_with_a_bad_file(tmp_path):
    scene = Scene.make(tmp_path, count=2)
    (tmp_path / "images" / "im1.png").write_bytes(b"junk")
    statuses, errors = launch(*[["seg_uncertainty", *scene.arguments("evaluate", "out")]] * 3)
    assert statuses == [3, 0, 0] and "im1.png" in errors[1]
    assert scene.json("out/metrics.json")["images"] == len(scene.json("out/run.json")["failed"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "image", "survivor"), [("crash", "im3", 0), ("SIGKILL", "im4", 1)])
def test_a_process_that_dies_ends_the_other_and_the_run_resumes(scene, fault, image, survivor):
    statuses, errors = launch(
        *[["tests.commands.runs", fault, image, *scene.arguments("evaluate", "two")]] * 2
    )
    assert all(statuses) and "another has stopped" in errors[survivor] and "Traceback" not in errors[survivor]
    assert not (scene.root / "two" / "metrics.json").exists()
    assert scene.run("evaluate", "two") == scene.run("evaluate", "one") == 0
    scene.assert_same("two", "one")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "cause"), [(("--checkpoint", "absent.pt"), "absent.pt"), (("--seed", 1), "differ in seed")]
)
def test_a_process_that_cannot_start_ends_the_other(scene, more, cause):
    commands = (["seg_uncertainty", *scene.arguments("predict", "out", *own)] for own in ((), more))
    statuses, errors = launch(*commands)
    assert statuses == [1, 1] and cause in errors[1] and not (scene.root / "out").exists()
