import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, SegUncertaintyError, SegUncertaintyWarning, warn
from seg_uncertainty.core.prefetch import thread_pool
from seg_uncertainty.core.workers import in_workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")


def test_results_come_in_order_from_other_processes():
    found = list(in_workers(lambda task: (task**2, os.getpid()), range(30), 3))
    assert [square for square, _ in found] == [task**2 for task in range(30)]
    assert os.getpid() not in {process for _, process in found}


def test_libraries_whose_threads_have_run_still_work_in_a_worker():
    def work(_):
        picture = cv2.resize(np.ones((1500, 1500), np.float32), (700, 700), interpolation=cv2.INTER_AREA)
        return round((torch.from_numpy(picture) @ torch.ones(700, 700)).exp().isinf().double().mean().item())

    before = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(2)
    try:
        assert [work(0), *in_workers(work, range(4), 2)] == [1] * 5
        assert (torch.get_num_threads(), cv2.getNumThreads()) == (2, before[1])
    finally:
        torch.set_num_threads(before[0])


def test_notes_warnings_and_errors_reach_the_caller(capsys):
    def work(task):
        if task == 2:
            raise InputError("no good")
        note(f"at {task}")
        warn(f"odd {task}")

    with pytest.warns(SegUncertaintyWarning) as caught, pytest.raises(InputError, match="no good"):
        list(in_workers(work, range(3), 2))
    assert [str(each.message) for each in caught] == ["odd 0", "odd 1"]
    assert capsys.readouterr().err == "at 0\nat 1\n"
    with warnings.catch_warnings(action="error"), pytest.raises(SegUncertaintyWarning, match="odd 0"):
        list(in_workers(work, [0], 2))


def test_a_killed_worker_gives_an_error():
    with pytest.raises(SegUncertaintyError, match="OMP_NUM_THREADS=1"):
        list(in_workers(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(5), 2))


def test_closing_early_finishes_what_has_begun_and_no_more(tmp_path):
    def work(task):
        (tmp_path / f"{task}.begun").touch()
        time.sleep(0.01)
        (tmp_path / f"{task}.ended").touch()

    with closing(in_workers(work, range(1000), 2)) as results:
        next(results)
    begun, ended = ({path.stem for path in tmp_path.glob(f"*.{end}")} for end in ("begun", "ended"))
    assert begun == ended and 0 < len(begun) < 20


def test_a_second_interrupt_ends_the_workers_at_once():
    def work(task):
        if task:
            for _ in range(2):
                time.sleep(0.3)
                os.kill(os.getppid(), signal.SIGINT)
            time.sleep(600)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(in_workers(work, range(2), 2))
    finally:
        signal.signal(signal.SIGINT, before)
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_workers_end_when_their_parent_is_killed():
    script = """
import os, signal, time
from seg_uncertainty.core.workers import in_workers
for _ in in_workers(time.sleep, [0, 600, 600, 600], 3):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    # The pipe stays open for as long as any worker lives.
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, timeout=120)
    assert done.returncode == -signal.SIGKILL


def test_only_a_worker_does_without_threads():
    def runs_in_this_thread(_):
        with thread_pool(1, "test") as pool:
            return pool.submit(threading.get_ident).result() == threading.get_ident()

    assert list(in_workers(runs_in_this_thread, range(4), 2)) == [True] * 4
    assert not runs_in_this_thread(0)
