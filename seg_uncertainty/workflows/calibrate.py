"""`calibrate`: held-out images and their masks in, one calibration file out."""

import shlex
import tempfile
from contextlib import closing
from pathlib import Path

from seg_uncertainty.calibration.calibration import load_calibration
from seg_uncertainty.calibration.fitting import CalibrationFitter, check_risk
from seg_uncertainty.core.console import ExitStatus, counted, note, say, waiting
from seg_uncertainty.core.errors import InputError, NewerFormatError
from seg_uncertainty.core.hardware import resolve_device
from seg_uncertainty.core.settings.run import CalibrateSettings
from seg_uncertainty.data.inputs import OpenItem, read_ahead
from seg_uncertainty.data.masks import decide_masks
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.workflows.progress import Progress
from seg_uncertainty.workflows.ranks import launched
from seg_uncertainty.workflows.segmenter import Segmenter


def calibrate(settings: CalibrateSettings) -> int:
    """Fit and save a calibration, and return the exit status. Under torchrun the first process does it."""
    if launched()[0] > 0:
        return ExitStatus.DONE
    items = find_items(settings)
    check_risk(settings.risk, len(items))
    _check_destination(settings.out)
    segmenter = Segmenter(settings, resolve_device(settings.device))
    decoder = decide_masks(items, settings, segmenter.checkpoint.classes, segmenter.checkpoint.ignore_index)
    note(decoder.description)
    fitter = None
    if segmenter.rehearse(items):
        fitter = CalibrationFitter(segmenter.predictor.binding(), settings.risk, settings.seed)
    with (
        closing(Progress("sampling", len(items))) as progress,
        closing(read_ahead(items, lambda item: segmenter.open(item, decoder))) as openings,
    ):
        for item, opening in openings:
            progress.start_image()
            with progress.guard(item), closing(opening.result()) as opened:
                _add_image(opened, segmenter, fitter, progress)
    used = len(items) - len(progress.failed)
    if fitter is None or not used:
        raise InputError(f"no image in {settings.images} could be used, so nothing was written")
    with waiting("fitting the calibration"):
        calibration = fitter.finish()
    calibration.save(settings.out)
    sets = "" if settings.risk is None else f", label sets at a risk of {settings.risk:g}"
    say(f"Calibrated on {counted(used, 'image')}: temperature {calibration.temperature:.3f}{sets}")
    say(f"Give predict or evaluate the same network, and {_bound_flags(settings)}")
    if progress.failed:
        note(f"error: {len(progress.failed):,} of {counted(len(items), 'image')} failed and were left out")
    return ExitStatus.FILES_FAILED if progress.failed else ExitStatus.DONE


def _add_image(
    opened: OpenItem, segmenter: Segmenter, fitter: CalibrationFitter | None, progress: Progress
) -> None:
    """Without a fitter no image is usable, and sampling one only finds out why."""
    kept = len(fitter.images) if fitter else 0
    try:
        for number, block in enumerate(segmenter.blocks(opened)):
            if fitter and (target := opened.target(block)) is not None:
                fitter.add(block.prediction, target, block.valid, same_image=number > 0)
            progress.advance(block.window, opened.source.shape)
    except BaseException:
        if fitter:
            del fitter.images[kept:]
        raise


def _bound_flags(settings: CalibrateSettings) -> str:
    """The flags without which the calibration would be refused, ready to paste into a shell."""
    words = ["--calibration", str(settings.out), "--samples", str(settings.samples)]
    if settings.draws != CalibrateSettings.draws:
        words += ["--draws", settings.draws]
    if settings.flips != "none":
        words += ["--flips", str(settings.flips)]
    return shlex.join(words)


def _check_destination(out: Path) -> None:
    """Refuse, before the work, a place that cannot be written or holds another file, such as the weights."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder; name a file, such as {out / 'calibration.safetensors'}")
    if out.exists() and out.stat().st_size:
        try:
            load_calibration(out)
        except NewerFormatError:
            raise
        except InputError as error:
            raise InputError(f"{out} exists and is not a calibration; remove it or choose another") from error
    out.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out.parent).close()
