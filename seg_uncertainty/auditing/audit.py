"""`audit`: labelled images in, and a result folder out that puts the masks most likely to be wrong first."""

from seg_uncertainty.auditing.inspection import Audit
from seg_uncertainty.auditing.judge import CrossFitted, JudgeOptions
from seg_uncertainty.core.errors import recording_warnings
from seg_uncertainty.core.hardware import resolve_device
from seg_uncertainty.core.options.base import Options
from seg_uncertainty.core.options.results import FolderOptions
from seg_uncertainty.data.masks import decide_masks
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.pipeline.mapping import FolderJob, as_resumed, check_none_failed, map_folder
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.results.reader import Results


def audit_masks(options: Options) -> Results:
    """Judge the masks that the folder lacks. `options` are all those of the command."""
    with recording_warnings({}) as warnings:
        options = as_resumed(options)
        judged = options.group(JudgeOptions)
        items, device = find_items(judged), resolve_device(judged.device)
        if judged.probabilities:
            judge = Pipeline(judged, device)
        else:
            classes = judged.classes or decide_masks(items, judged, None, judged.ignore).classes
            judge = CrossFitted(judged.replace(classes=classes), device)
        # With this key, whatever its value, suggestions/ is ours.
        judge.identity.setdefault("second_opinion", None)
        items = judge.inputs(items)
        decoder = judge.decide_masks(items)
        description = judge.try_out(items)
        results = map_folder(FolderJob(options, judge, items, decoder, description, Audit(), warnings))
    check_none_failed(results, len(items), options.group(FolderOptions).out)
    return results
