"""`distill`: a network that can be sampled and unlabelled images in, a checkpoint that needs one pass out."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.checkpoints.model_factory import digest_layers, factory_code
from seg_uncertainty.checkpoints.networks import check_new, flags_for, save_copy
from seg_uncertainty.core.console import counted, say, waiting
from seg_uncertainty.core.errors import FilesFailedError
from seg_uncertainty.core.hardware import resolve_device
from seg_uncertainty.core.options.data import ImageOptions
from seg_uncertainty.core.options.sources import Network
from seg_uncertainty.core.resize_rule import fixed_sides
from seg_uncertainty.core.resolution import chosen_mpp
from seg_uncertainty.core.version import __version__
from seg_uncertainty.data.channel_files import join_channels
from seg_uncertainty.data.inputs import OpenItem, check_scale
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.inference.crops import CropReader
from seg_uncertainty.models import methods
from seg_uncertainty.models.distilled import set_head
from seg_uncertainty.models.inspection import refuse_sigmoids, spatial_dims, weights_sha256
from seg_uncertainty.pipeline.progress import Progress
from seg_uncertainty.pipeline.sources.sampled import load_members
from seg_uncertainty.training.distillation.run import Distillation, ImageCrops
from seg_uncertainty.training.distillation.work import working

_SIDE = {2: 512, 3: 64}


def distill_network(
    options: Network, images: ImageOptions, out: Path, crops: int | None, steps: int | None
) -> Checkpoint:
    items = find_items(images)
    device = resolve_device(options.device)
    check_new(out)
    with waiting("loading the network"):
        members = load_members(options)
    refuse_sigmoids(members[0].model, "distill")
    first, mpp = members[0], chosen_mpp(images.mpp, members[0].mpp)
    items = [replace(item, mpp=mpp) for item in join_channels(items, first.in_channels)]
    dims = spatial_dims(first.model)
    progress = Progress("reading", len(items), shown=False)
    sides = options.tile or fixed_sides(first.resize) or (_SIDE[dims],)
    reader = CropReader(dims, sides, first.resize, options.seed)
    check_scale(items, first.spec)
    opening = partial(OpenItem, spec=first.spec)
    sampling = options.replace(device=str(device), **first.spec.reading)
    with closing(progress), working(out, _identity(sampling, members)) as work:
        networks = [methods.call(member.model, "to", device) for member in members]
        run = Distillation(networks, sampling, ImageCrops(items, reader, opening, progress.guard), work)
        set_head(first.model, run.fit(crops, steps))
        lines = run.test()
        methods.call(first.model, "to", "cpu")
        stands_alone = save_copy(first, out)
    for line in (*lines, f"Give predict, evaluate or export {flags_for(options, out, stands_alone)}"):
        say(line)
    if progress.failed:
        raise FilesFailedError(f"{counted(len(progress.failed), 'image')} failed; {out} rests on the others")
    return first


def _identity(options: Network, members: list[Checkpoint]) -> dict[str, object]:
    """All that decides a crop's example, but for the crop itself."""
    return {
        **options.identity(),
        "version": __version__,
        "weights_checksum": [weights_sha256([member.model]) for member in members],
        "layers_checksum": [digest_layers(member.model) for member in members],
        "code_checksum": [factory_code(member.model, options.model_factory) for member in members],
    }
