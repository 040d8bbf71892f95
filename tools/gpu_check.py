#!/usr/bin/env python
"""Run the CUDA tests, compare the GPU's maps with the CPU's, and time kernels, sampling and whole runs.

It writes one table, row by row, and needs no network. The exit status is 1 if any row failed.
A missed target of speed, or a textbook loop that could not run, is only noted.
"""

import argparse
import re
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tools.benchmarks import gpu_jobs  # noqa: E402
from tools.benchmarks.contenders import MODELS  # noqa: E402
from tools.benchmarks.worker import Outcome, Worker  # noqa: E402

TITLES = ("Check", "Passed", "Ours", "Beside", "Ratio", "Notes")
# Sampling's speed over the faster textbook loop; the Triton variance's time over one read; and the
# distance from the CPU's maps over another seed's.
LEAST_SPEED, MOST_READS, MOST_ERROR = 3.0, 1.3, 0.05
# In a whole run's share of wrong pixels, from the CPU's.
MOST_CHANGE = 0.01


@dataclass(frozen=True)
class Row:
    check: str
    passed: bool
    ours: str = ""
    beside: str = ""
    ratio: str = ""
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        notes = "; ".join(note[:200] for note in self.notes if note)
        cells = self.check, "yes" if self.passed else "NO", self.ours, self.beside, self.ratio, notes
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


def kernels(worker: Worker, options: Namespace) -> Iterator[Row]:
    tried = worker.run(gpu_jobs.trials, options.device)
    yield Row("`auto` takes the Triton kernels", tried.value is not None, notes=(tried.note,))
    size = options.sizes[-1]
    job = options.samples, size, options.rounds, options.device
    floors = {way: worker.run(gpu_jobs.kernel_seconds, "", way, *job) for way in ("read", "copy")}
    for task, way in (*product(("variance", "moments"), ("triton", "einsum")), ("dropout", "triton")):
        found = worker.run(gpu_jobs.kernel_seconds, task, way, *job)
        floor = "copy" if task == "dropout" else "read"
        ratio = found.value and floors[floor].value and found.value / floors[floor].value
        missed = ratio and (task, way) == ("variance", "triton") and ratio > MOST_READS
        yield Row(
            f"Kernel: {task}, {way}, {_text(size)}",
            found.value is not None,
            _ms(found),
            f"one {floor} {_ms(floors[floor])}",
            f"{ratio:.2f}× the time" if ratio else "",
            (found.note, floors[floor].note, f"misses the target of {MOST_READS:g}×" if missed else ""),
        )


def maps(worker: Worker, options: Namespace) -> Iterator[Row]:
    # Half of each side, since the CPU must compute them twice.
    size = [side // 2 for side in options.sizes[0]]
    for name in options.models:
        found = worker.run(gpu_jobs.map_error, name, options.samples, size, options.device)
        yield Row(
            f"Maps: {name}, fp32 without TF32, {_text(size)}",
            found.value is not None and found.value < MOST_ERROR,
            beside="the CPU's",
            ratio="" if found.value is None else f"{found.value:.2g} of another seed's change",
            notes=(found.note,),
        )


def sampling(worker: Worker, options: Namespace) -> Iterator[Row]:
    for size, name, precision in product(options.sizes, options.models, ("fp32", "bf16")):
        job = options.samples, size, options.rounds, options.device
        found, looped, batched = (
            worker.run(gpu_jobs.sampling_seconds, name, precision, way, *job)
            for way in ("ours", "looped", "batched")
        )
        loops = {"looped": looped, "batched": batched}
        best = min((loop.value for loop in loops.values() if loop.value), default=None)
        speed = found.value and best and best / found.value
        yield Row(
            f"Sampling: {name}, {precision}, {_text(size)}",
            found.value is not None,
            _ms(found),
            ", ".join(f"{way} {_ms(loop)}" for way, loop in loops.items()),
            f"{speed:.2f}× the speed" if speed else "",
            (
                found.note,
                *(f"{way}: {loop.note}" for way, loop in loops.items() if loop.note),
                f"misses the target of {LEAST_SPEED:g}×" if speed and speed < LEAST_SPEED else "",
            ),
        )


def folders(worker: Worker, options: Namespace) -> Iterator[Row]:
    size = options.sizes[0]
    found = worker.run(gpu_jobs.encoder_seconds, size, options.rounds, options.device)
    yield Row(
        f"The second opinion's encoder, {_text(size)}", bool(found.value), _ms(found), notes=(found.note,)
    )
    for command in ("evaluate", "audit"):
        found, on_cpu = (
            worker.run(gpu_jobs.folder_run, command, size, each) for each in (options.device, "cpu")
        )
        check, notes = f"Folder: {command} with a second opinion, {_text(size)}", (found.note, on_cpu.note)
        if found.value is None or on_cpu.value is None:
            yield Row(check, False, notes=notes)
            continue
        (seconds, errors), (cpu_seconds, cpu_errors) = found.value, on_cpu.value
        yield Row(
            check,
            abs(errors - cpu_errors) < MOST_CHANGE,
            f"{seconds:.1f} s, {errors:.1%} wrong",
            f"the CPU {cpu_seconds:.1f} s, {cpu_errors:.1%} wrong",
            f"{cpu_seconds / seconds:.2f}× the speed",
            notes,
        )


def tests(worker: Worker, options: Namespace) -> Iterator[Row]:
    """Only files with such tests are collected, since the others may import packages that are not here."""
    worker.close()
    files = options.tests or [
        path
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if re.search(r"mark\.cuda|\bbackend\b", path.read_text(encoding="utf-8"))
    ]
    command = [sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", "--color=no", "-k", "cuda or triton"]
    command += ["--continue-on-collection-errors", *(str(path.resolve()) for path in files)]
    log, seconds = options.out.with_suffix(".log"), max(0, worker.deadline - time.monotonic())
    with log.open("wb") as file:
        try:
            status = subprocess.run(command, cwd=ROOT, stdout=file, stderr=file, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            status = None
    last = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2].strip("= ")
    summary = f"stopped after {seconds:.0f} s" if status is None else last
    passed = status == 0 and "passed" in summary
    yield Row("The CUDA tests", passed, notes=(summary, "" if passed else f"see {log.name}"))


def _ms(outcome: Outcome) -> str:
    return "–" if outcome.value is None else f"{1000 * outcome.value:.4g} ms"


def _text(size: list[int]) -> str:
    return "×".join(map(str, size))


def _size(text: str) -> list[int]:
    height, width = map(int, re.split("[x×]", text.lower()))
    return [height, width]


# Each part, and the share of the time by which it must end. What one does not use goes to the next.
PARTS = {
    "kernels": (kernels, 0.15),
    "maps": (maps, 0.3),
    "sampling": (sampling, 0.55),
    "folders": (folders, 0.75),
    "tests": (tests, 1.0),
}


def parse(arguments: list[str] | None) -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS, help="the parts to run")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"), help="the table")
    parser.add_argument("--minutes", type=float, default=7.5, help="the limit for the whole run")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"), help="cpu tries the script out")
    parser.add_argument("--models", nargs="+", default=["unet", "segnet"], choices=MODELS)
    sizes = [[352, 480], [1024, 2048]]
    parser.add_argument("--sizes", nargs="+", type=_size, default=sizes, help="multiples of 32, as 352x480")
    parser.add_argument("--samples", type=int, default=20, help="T")
    parser.add_argument("--rounds", type=int, default=5, help="the timed calls, of which the median counts")
    parser.add_argument("--tests", nargs="+", type=Path, help="test files, in place of all that use CUDA")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options, start = parse(arguments), time.monotonic()
    if options.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit(
            f"There is no GPU: torch {torch.__version__} in {sys.executable} finds no CUDA device."
        )
    machine = "The CPU, not a GPU" if options.device == "cpu" else torch.cuda.get_device_name()
    lines = [f"{machine}, torch {torch.__version__}, T = {options.samples}", ""]
    lines += ["| " + " | ".join(TITLES) + " |", "|---" * len(TITLES) + "|"]
    print(*lines, sep="\n", flush=True)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text("\n".join(lines) + "\n", encoding="utf-8")

    failures, limit = 0, 60 * options.minutes
    chosen = [PARTS[name] for name in PARTS if name in options.only]
    with Worker(seconds_each=limit / 6) as worker:
        for part, share in chosen:
            worker.deadline = start + limit * (1 if part is chosen[-1][0] else share)
            for row in part(worker, options):
                failures += not row.passed
                print(row, flush=True)
                with options.out.open("a", encoding="utf-8") as file:
                    print(row, file=file)
    print(f"\n{failures} rows failed, in {time.monotonic() - start:.0f} s. The table is in {options.out}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
