"""`make gpu-check` at toy sizes: whole on the CPU, and its CUDA branches on the stand-in."""

import math
import os
import shutil
import subprocess
import sys
import time
import warnings

import pytest
import torch

import seg_uncertainty as su
from seg_uncertainty.moments.backends import trial_failure
from tools import gpu_check
from tools.benchmarks import gpu_jobs
from tools.benchmarks.worker import Outcome, Worker, attempt

TOY = ["--sizes", "32x32", "--samples", "2", "--rounds", "1"]
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


def rows_of(path):
    lines = [line.strip("|").split(" | ") for line in path.read_text(encoding="utf-8").splitlines()[4:]]
    cells = [[cell.strip() for cell in line] for line in lines]
    return {line[0]: dict(zip(gpu_check.TITLES, line, strict=True)) for line in cells}


def make(*arguments):
    if not shutil.which("make"):
        pytest.skip("needs make")
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", "VENV=/dev/null/none", *arguments]
    return subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the script with its jobs in this process. Gives the exit status and the rows."""
    monkeypatch.setattr(Worker, "run", lambda self, *job: attempt(*job))

    def run(*arguments):
        status = gpu_check.main([*TOY, "--out", str(tmp_path / "table.md"), *arguments])
        return status, rows_of(tmp_path / "table.md")

    yield run
    trial_failure.cache_clear()


@no_gpu
def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    with pytest.raises(SystemExit, match="There is no GPU"):
        gpu_check.main(["--out", str(tmp_path / "table.md")])
    assert not list(tmp_path.iterdir())


@no_gpu
@pytest.mark.slow
def test_the_whole_command_on_the_cpu(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "test_few.py").write_text("def test_cuda(): assert True\ndef test_other(): assert False\n")
    arguments = [
        *TOY,
        "--device cpu --minutes 30 --models unet segnet-basic",
        f"--out {tmp_path}/t.md --tests {tmp_path}/test_few.py",
    ]
    done = make(f"ARGS={' '.join(arguments)}")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = rows_of(tmp_path / "t.md")
    assert len(rows) == 1 + 5 + 2 + 4 + 3 + 1 and all(row["Passed"] == "yes" for row in rows.values())
    assert all(row["Ratio"] for name, row in rows.items() if ":" in name)
    assert rows["Sampling: unet, bf16, 32×32"]["Beside"].count(" ms") == 2
    assert rows["The CUDA tests"]["Notes"].startswith("1 passed, 1 deselected")
    assert (tmp_path / "t.md").read_text(encoding="utf-8").startswith("The CPU, not a GPU")


@pytest.mark.slow
def test_on_the_stand_in_only_tritons_rows_fail(gpu, run):
    status, rows = run("--only", "kernels", "maps", "sampling", "--models", "segnet-basic")
    assert status == 1 and len(rows) == 9
    for name, row in rows.items():
        assert (row["Passed"] == "NO") == ("triton" in name.lower()), row


def test_the_ratio_is_against_the_faster_loop_that_ran(run, monkeypatch):
    def seconds(name, precision, way, *rest):
        if (name, way) == ("unet", "batched"):
            raise torch.OutOfMemoryError
        if (name, precision, way) == ("segnet", "fp32", "ours"):
            raise RuntimeError("a | b\nc")
        return {"ours": 0.01, "looped": 0.08, "batched": 0.02}[way]

    monkeypatch.setattr(gpu_jobs, "sampling_seconds", seconds)
    status, rows = run("--only", "sampling", "--device", "cpu")
    assert status == 1
    assert [(row["Passed"], row["Ratio"], row["Notes"]) for row in rows.values()] == [
        *2 * [("yes", "8.00× the speed", "batched: out of memory")],
        ("NO", "", r"RuntimeError: a \| b c"),
        ("yes", "2.00× the speed", "misses the target of 3×"),
    ]


@pytest.mark.parametrize("error", [0.2, math.nan])
def test_maps_that_differ_fail(run, monkeypatch, error):
    monkeypatch.setattr(gpu_jobs, "map_error", lambda *_: error)
    assert run("--only", "maps", "--device", "cpu")[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "minutes", "note"),
    [
        ("assert False", "5", "1 failed"),
        ("pytest.skip()", "5", "1 skipped"),
        ("time.sleep(99)", ".02", "stopped"),
    ],
)
def test_tests_that_fail_or_do_not_run_fail(run, tmp_path, body, minutes, note):
    path = tmp_path / "test_few.py"
    path.write_text(f"import pytest, time\ndef test_cuda(): {body}\n")
    status, rows = run("--only", "tests", "--device", "cpu", "--tests", str(path), "--minutes", minutes)
    assert status == 1 and rows["The CUDA tests"]["Notes"].startswith(note)


def test_a_warning_of_ours_is_noted():
    assert attempt(lambda: warnings.warn("no plan", su.SegUncertaintyWarning, 1) or 3) == Outcome(
        3, "no plan"
    )


@pytest.mark.slow
def test_a_worker_outlasts_an_error_a_crash_and_a_hang():
    with Worker(seconds_each=120) as worker:
        first = worker.run(os.getpid).value
        assert worker.run(math.sqrt, -1).note.startswith("ValueError")
        assert worker.run(os.getpid).value == first
        assert worker.run(os._exit, 1) == Outcome(note="its process died")
        worker.deadline = time.monotonic() + 0.5
        assert worker.run(time.sleep, 99).note.startswith("stopped")
        assert worker.run(os.getpid) == Outcome(note="no time was left")
        worker.deadline = math.inf
        assert worker.run(os.getpid).value not in (None, first)


@pytest.mark.slow
def test_whole_runs_on_the_stand_in_agree_with_the_cpus(run, gpu, monkeypatch):
    monkeypatch.setattr(gpu_jobs, "_PICTURES", 4)
    monkeypatch.setattr("seg_uncertainty.second_opinion.probe._STEPS", (5, 5))
    status, rows = run("--only", "folders")
    assert status == 0 and len(rows) == 3, rows
