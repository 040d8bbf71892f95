"""Upgrading the `train.json` of an earlier format, in memory."""

from typing import Any

from seg_uncertainty.core.normalization import PRESETS

FORMAT_VERSION = 2

# It took a GeoTIFF's numbers as they are stored, -9999 included, and did not correct for class weights.
_IMPLIED_IN_VERSION_1 = {"stored_values": True, "keep_fill_values": True, "match_areas": False}


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """The record in the current format. A damaged one may raise KeyError, TypeError or ValueError."""
    if record["format_version"] == 1:
        record = _from_version_1(record)
    return record


def _from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    """Releases 0.1 and 0.2 both wrote version 1. What 0.1 leaves out of the identity was off."""
    identity = dict(record["identity"])
    identity["multilabel"] = bool(identity.get("multilabel"))
    identity |= _IMPLIED_IN_VERSION_1
    for name in ("mean", "std"):
        if isinstance(identity.get(name), int | float):
            identity[name] = [identity[name]]
    moved = {
        # Release 0.1 read only the `_0000` files, and fed every pretrained encoder as for ImageNet.
        "channel_files": identity.pop("channel_files", False),
        "encoder_normalization": identity.pop("encoder_normalization", PRESETS["imagenet"].to_json()),
        "code_checksum": identity.pop("code_checksum", None),
    }
    # It is not recorded which options were given. That matters only for a default that has changed since.
    given = set(identity) - set(_IMPLIED_IN_VERSION_1)
    if identity.get("flips") == "horizontal":
        given.remove("flips")
    return {
        "device": None,
        **record,
        **moved,
        "format_version": 2,
        "identity": identity,
        "given": sorted(given),
        "written": None,
    }
