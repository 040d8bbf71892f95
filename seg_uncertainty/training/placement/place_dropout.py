"""`place-dropout`: a network and a few labelled images in, a checkpoint with the best dropout out."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.checkpoints.networks import check_new, flags_for, given_spec, load_network, save_copy
from seg_uncertainty.core.console import counted, note, say, waiting
from seg_uncertainty.core.errors import FilesFailedError, InputError
from seg_uncertainty.core.hardware import resolve_device
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.core.options.sources import Network, NetworkOptions
from seg_uncertainty.core.resolution import chosen_mpp
from seg_uncertainty.core.windows import evenly_spaced
from seg_uncertainty.data.channel_files import join_channels
from seg_uncertainty.data.classes import load_with_classes
from seg_uncertainty.data.inputs import OpenItem, check_scale
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.masks import decide_masks
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.models import methods
from seg_uncertainty.models.distilled import set_head
from seg_uncertainty.models.inspection import refuse_sigmoids, spatial_dims
from seg_uncertainty.pipeline.normalization_check import check_assumed
from seg_uncertainty.pipeline.progress import Progress
from seg_uncertainty.training.placement.search import SearchRound, described, search, table
from seg_uncertainty.training.placement.trials import LabelledCrop, LabelledCropReader

_MASKS_READ = 256  # to decide what the masks hold


def place_by_trial(options: Network, data: MaskOptions, out: Path) -> Checkpoint:
    items = find_items(data)
    device = resolve_device(options.device)
    check_new(out)
    with waiting("loading the network"):
        load = partial(
            load_network,
            next(iter(options.checkpoint), None),
            options.group(NetworkOptions),
            asked=given_spec(options),
        )
        loaded = load_with_classes(load, options.classes or None, options.ignore)
    refuse_sigmoids(loaded.model, "place-dropout")
    mpp = chosen_mpp(data.mpp, loaded.mpp)
    items = [replace(item, mpp=mpp) for item in items]
    crops, failed = _crops(join_channels(items, loaded.in_channels), loaded, options, data)
    sampling = options.replace(device=str(device), **loaded.spec.reading)
    ids = loaded.classes.ids
    void = ids.index(loaded.ignore_index) if loaded.ignore_index in ids else None
    model = methods.call(loaded.model, "to", device)
    set_head(model, None)
    winner = search(model, crops, sampling, classes=len(ids), void=void, show=_show)
    methods.call(model, "to", "cpu")
    stands_alone = save_copy(loaded, out)
    say(f"Chose dropout: {described(winner.placement)}")
    say(f"Give predict or evaluate {flags_for(options, out, stands_alone)}")
    if failed:
        raise FilesFailedError(f"{counted(failed, 'image')} failed; {out} rests on the others")
    return loaded


def _crops(
    items: list[Item], loaded: Checkpoint, options: Network, data: MaskOptions
) -> tuple[list[LabelledCrop], int]:
    """The crops, and the number of images that failed."""
    reader = LabelledCropReader(spatial_dims(loaded.model), options.tile, loaded.resize, options.seed)
    items = evenly_spaced(items, _MASKS_READ)
    decoder = decide_masks(items, data, loaded.classes, loaded.ignore_index)
    note(decoder.description)
    check_scale(items, loaded.spec)
    check_assumed(loaded, items)
    crops: list[LabelledCrop] = []
    items = evenly_spaced(items, reader.count)
    with closing(Progress("reading", len(items), shown=False)) as progress:
        for done, item in enumerate(items):
            with progress.guard(item), closing(OpenItem(item, loaded.spec, decoder)) as image:
                crops += reader.cut(image, (reader.count - len(crops)) // (len(items) - done))
    if not crops:
        raise InputError(f"no non-void pixel in {data.images} could be used, so nothing was written")
    return crops, len(progress.failed)


def _show(search_round: SearchRound) -> None:
    for line in table(search_round):
        say(line)
