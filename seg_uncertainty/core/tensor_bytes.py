"""Reading safetensors from bytes, so that a checksum of those bytes describes exactly what was loaded."""

import json

from torch import Tensor


def parse_safetensors(content: bytes) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors by name, and the metadata. Raises ValueError for anything else."""
    import safetensors.torch  # `EpistemicEvaluator.predict` must work without it

    try:
        tensors = safetensors.torch.load(content)
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise ValueError("not safetensors") from error
    # The library gives the metadata only for a path. The header follows its own length, in 8 bytes.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return dict(sorted(tensors.items())), header.get("__metadata__") or {}
