"""Reading what `torch.save` wrote with torch's `weights_only` loader, past the values beside the weights."""

import io
import threading
import warnings
from collections import OrderedDict
from typing import Any

import torch

# Training code stores these beside its weights. They are never built: a stand-in takes the place of each.
_VALUES = {
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "builtins": "bool bytes dict float frozenset int list object range slice str tuple",
    "typing": "Any",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "uuid": "UUID",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "torch.torch_version": "TorchVersion",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode PathNode StringNode",
}
_MAPPINGS = {
    "collections": "defaultdict",
    "easydict": "EasyDict",
    "lightning.fabric.utilities.data": "AttributeDict",
    "lightning_fabric.utilities.data": "AttributeDict",
    "pytorch_lightning.utilities.parsing": "AttributeDict",
}
# torch has one list of allowed names for the whole process.
_LOCK = threading.Lock()


class _Value:
    """Takes any arguments and state, and keeps none."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Mapping:
    """Gives the one kind of mapping that the loader fills and sets attributes on. It may hold the weights."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def unpickle(content: bytes) -> object:
    stand_ins: list[Any] = [
        (kind, f"{module}.{name}")
        for kind, table in ((_Value, _VALUES), (_Mapping, _MAPPINGS))
        for module, names in table.items()
        for name in names.split()
    ]
    with _LOCK, torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
