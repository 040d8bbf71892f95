"""A weights file, ours or another program's, and the steps from it to a working network."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from seg_uncertainty.checkpoints.foreign import (
    INDEX_FILES,
    read_shards,
    saved_architecture,
    saved_classes,
    weights_file,
    with_current_names,
)
from seg_uncertainty.checkpoints.keys import load_tensors, tensors_under
from seg_uncertainty.checkpoints.metadata import Metadata
from seg_uncertainty.checkpoints.processor import reduces_labels, saved_preprocessing
from seg_uncertainty.checkpoints.tensors import read_tensors
from seg_uncertainty.core.classes import ClassCountError, ClassTable, count_advice
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, ModelError, SegUncertaintyError
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.models import methods
from seg_uncertainty.models.architectures import Architecture
from seg_uncertainty.models.blueprint import build_quietly
from seg_uncertainty.models.distilled import DistilledHead, named_layers, set_head
from seg_uncertainty.models.hugging_face import HUGGING_FACE, HuggingFaceNetwork
from seg_uncertainty.models.inspection import unwrap

HEAD_PREFIX = "distilled_head/"


@dataclass(frozen=True)
class CheckpointFile:
    """The tensors of a file of weights, and its `metadata`, which is None for a file that is not ours."""

    path: Path
    tensors: dict[str, Tensor] = field(repr=False)
    metadata: Metadata | None
    sha256: str | None = None
    named_classes: ClassTable | None = None  # see `self_describing`

    @classmethod
    def read(cls, path: str | os.PathLike[str], weights_key: str | None = None) -> "CheckpointFile":
        file = weights_file(Path(os.path.expanduser(path)))
        if file.name in INDEX_FILES:
            tensors, sha256 = read_shards(file)
            metadata = None
        else:
            tensors, entries, sha256 = read_tensors(file)
            metadata = Metadata.from_entries(entries, file)
        if weights_key is not None and metadata is None:  # one of ours holds one network
            tensors = tensors_under(str(weights_key), tensors, file)
        return cls(file, tensors, metadata, sha256)

    def architecture(self) -> Architecture | None:
        return self.metadata.blueprint.architecture if self.metadata else saved_architecture(self.path)

    def self_describing(self) -> "CheckpointFile":
        """With the classes that its folder names. They hold for the network that the folder builds."""
        return self if self.metadata else replace(self, named_classes=saved_classes(self.path))

    def network(self, model: nn.Module | None = None) -> nn.Module:
        """`model`, or else the network that the file describes, with the file's weights, in eval mode."""
        if model is not None and not isinstance(model, nn.Module):
            raise ModelError(f"model= takes a torch.nn.Module, not a {type(model).__name__}")
        architecture = self.architecture() if model is None else None
        try:
            if architecture and architecture.name == HUGGING_FACE and not self.metadata:
                return HuggingFaceNetwork.pretrained(architecture.options, self.tensors).eval()
            if architecture is not None:
                model = build_quietly(architecture)
            if model is not None and self.metadata:
                self.metadata.blueprint.complete(unwrap(model))
        except SegUncertaintyError as error:
            raise ModelError(f"{self.path}: {error}") from error
        if model is None and self.metadata:
            raise ModelError(
                f"{self.path} holds a network that only your code can build; give it with "
                "--model-factory package.module:function (model= in Python)"
            )
        if model is None:
            raise ModelError(
                f"{self.path} holds weights but no architecture; give --model and --encoder, or "
                "--model-factory package.module:function (model= in Python)"
            )
        own = {name: value for name, value in self.tensors.items() if not name.startswith(HEAD_PREFIX)}
        load_tensors(unwrap(model), with_current_names(own, unwrap(model)), self.path)
        if self.sha256:  # not a caller's own network, which keeps the head that it has
            set_head(model, self._head(unwrap(model)))
        return methods.call(model, "eval")

    def _head(self, model: nn.Module) -> DistilledHead | None:
        record = self.metadata.distilled if self.metadata else None
        if record is None:
            return None
        if lacking := {tap.layer for tap in record.taps} - named_layers(model).keys():
            raise ModelError(f"{self.path} reads the layer {min(lacking):.80}, which this network lacks")
        own = {name: value for name, value in self.tensors.items() if name.startswith(HEAD_PREFIX)}
        try:
            with torch.device("meta"):
                head = DistilledHead(record)
            head.load_state_dict(
                {n.removeprefix(HEAD_PREFIX): v.float() for n, v in own.items()}, assign=True
            )
        except (RuntimeError, TypeError) as error:
            raise ModelError(
                f"the distilled head in {self.path} is damaged; copy it, or distill again"
            ) from error
        return head.requires_grad_(False)

    def classes(
        self, count: int | None, given: ClassTable | None, ignore: int | None = None, overlap: bool = False
    ) -> ClassTable:
        """The given classes, else the stored ones, else numbered ones. The network predicts `count`."""
        stored = self.metadata.classes if self.metadata else self.named_classes
        count = count or (len(stored) if stored else None)
        if overlap or any(table and table.overlap for table in (stored, given)):
            numbered = None if stored or given or count is None else ClassTable.of(count)
            stored, given = (table and table.overlapping() for table in (stored, given or numbered))
        if table := given or stored:
            if count not in (None, len(table)):
                raise ClassCountError(
                    f"the network in {self.path} predicts {count} classes, but {len(table)} were given; "
                    + count_advice(count, table, ignore),
                    stored if stored and len(stored) == count else ClassTable.of(max(2, count)),
                    table,
                )
            return _reconciled(stored, table) if stored and len(stored) == count else table
        if count is None:
            raise ModelError(f"{self.path} does not name its classes; give --classes (classes= in Python)")
        return ClassTable.of(count)

    def classes_and_void(
        self, count: int | None, given: ClassTable | None, ignore: int | None, overlap: bool
    ) -> tuple[ClassTable, int | None]:
        """`classes`, with the ids that masks have for them, and the id of void pixels."""
        if ignore is None and self.metadata:
            ignore = self.metadata.ignore_index
        classes = self.classes(count, given, ignore, overlap)
        if self.metadata is None and reduces_labels(self.path):
            if ignore in (None, 0) and min(classes.ids) in (0, 1):
                note(f"{self.path}: as its processor reduces labels, 0 is void and the first class is 1")
                ids = tuple(number + 1 - min(classes.ids) for number in classes.ids)
                return replace(classes, ids=ids), 0
        elif given and not (self.metadata and self.metadata.classes.ids == given.ids):
            _refuse_stepped_count(given, ignore)
        return classes, ignore

    def stored_spec(self, asked: InputSpec) -> InputSpec:
        """What the file, or its folder, states. A damaged config is no fault once the caller replaces it."""
        return self.metadata.spec if self.metadata else saved_preprocessing(self.path, asked)


def _refuse_stepped_count(classes: ClassTable, ignore: int | None) -> None:
    """A count steps over the void id, and the weights cannot say whether their network did."""
    count = len(classes)
    if ignore in range(count) and classes[-1] == f"class_{count}":
        raise InputError(
            f"--classes {count} --ignore {ignore} does not say whether the network has an output for "
            f"{ignore}; if so, give --classes a name for each output, and if not, a table of names whose ids "
            f"leave out {ignore}"
        )


def _reconciled(stored: ClassTable, given: ClassTable) -> ClassTable:
    """A bare count changes nothing, and a table that lists the same names in another order is reordered."""
    if replace(given, overlap=False) == ClassTable.of(len(given)):
        return stored
    rows = {name.casefold(): row for row, name in enumerate(given.names)}
    if len(rows) < len(given) or rows.keys() != {name.casefold() for name in stored.names}:
        return given
    table = given.rows([rows[name.casefold()] for name in stored.names])
    kept = ("colors", "void_colors", "regions")
    return replace(table, **{name: getattr(table, name) or getattr(stored, name) for name in kept})
