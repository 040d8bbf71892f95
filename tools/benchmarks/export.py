"""Time an exported file against its bare network, and hold its outputs to the package's.

    python -m tools.benchmarks export prepare FOLDER CHECKPOINT CALIBRATION PICTURE
    python -m tools.benchmarks export run FOLDER

`prepare` exports, and saves the package's maps of the picture at three sizes. `run` needs only ONNX Runtime
and NumPy. Run it on an idle machine.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import numpy as np

# The first is timed. It needs no padding, so the bare network does the same work.
SHAPES = ((1, 352, 480), (2, 181, 243), (1, 720, 960))


def prepare(options: argparse.Namespace) -> None:
    import torch
    from PIL import Image

    import seg_uncertainty as su
    from seg_uncertainty.exporting.graph import outputs_of

    checkpoint, calibration = su.load_checkpoint(options.checkpoint), su.load_calibration(options.calibration)
    su.export(checkpoint=checkpoint, calibration=calibration, out=options.folder / "model.onnx")
    # Torch's own export of the network: logits at one size, with no padding and no maps.
    example = torch.zeros(1, checkpoint.in_channels, *SHAPES[0][1:])
    bare = su.load_checkpoint(options.bare or options.checkpoint).model
    torch.onnx.export(bare, (example,), options.folder / "bare.onnx", input_names=["image"], verbose=False)
    evaluator = su.EpistemicEvaluator(checkpoint.model, one_pass=True, calibration=calibration, device="cpu")
    for index, (batch, height, width) in enumerate(SHAPES):
        image = checkpoint.preprocess(np.asarray(Image.open(options.picture).resize((width, height))))
        images = torch.cat([image, image.flip(-1)][:batch])
        np.savez(options.folder / f"{index}.npz", image=images, **outputs_of(evaluator.predict(images)))


def time_both(options: argparse.Namespace) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    # One session's threads would spin through the other's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    bare, model = (
        onnxruntime.InferenceSession(options.folder / name, settings) for name in ("bare.onnx", "model.onnx")
    )
    print(f"ONNX Runtime {onnxruntime.__version__}, {options.threads} threads")
    clock, image = getattr(time, options.clock), np.load(options.folder / "0.npz")["image"]

    def seconds(session: onnxruntime.InferenceSession) -> float:
        start = clock()
        session.run(None, {"image": image})
        return clock() - start

    turns = [(seconds(bare), seconds(model)) for _ in range(2 + options.rounds)][2:]
    alone, whole = map(statistics.median, zip(*turns, strict=True))
    print(f"{image.shape}: bare network {alone:.3f} s, every output {whole:.3f} s, {whole / alone:.2f}×")
    names = [output.name for output in model.get_outputs()]
    for index in range(len(SHAPES)):
        ours = np.load(options.folder / f"{index}.npz")
        for name, found in zip(names, model.run(names, {"image": ours["image"]}), strict=True):
            gaps = np.abs(found - ours[name])
            print(f"{found.shape} {name}: at most {gaps.max():.1e} apart, {(gaps > 1e-3).sum()} above 0.001")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(required=True)
    first, second = steps.add_parser("prepare"), steps.add_parser("run")
    for name in ("folder", "checkpoint", "calibration", "picture"):
        first.add_argument(name, type=Path)
    first.add_argument("--bare", type=Path, help="for a distilled checkpoint: the one that it was made from")
    first.set_defaults(step=prepare)
    second.add_argument("folder", type=Path)
    second.add_argument("--threads", type=int, default=2)
    second.add_argument("--rounds", type=int, default=15, help="the timed turns of each file")
    second.add_argument("--clock", choices=("perf_counter", "process_time"), default="perf_counter")
    second.set_defaults(step=time_both)


def run(options: argparse.Namespace) -> None:
    options.step(options)
