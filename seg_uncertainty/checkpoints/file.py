"""A weights file, ours or another program's, and the steps from it to a working network."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from seg_uncertainty.checkpoints.foreign import saved_architecture, weights_file, with_current_names
from seg_uncertainty.checkpoints.keys import load_tensors, tensors_under, warn_of_scaling
from seg_uncertainty.checkpoints.preprocessor import saved_preprocessing
from seg_uncertainty.checkpoints.record import Record
from seg_uncertainty.checkpoints.tensors import read_tensors
from seg_uncertainty.core.classes import ClassTable, count_advice
from seg_uncertainty.core.errors import ModelError, SegUncertaintyError
from seg_uncertainty.core.normalization import Normalization, usual_normalization
from seg_uncertainty.models import methods
from seg_uncertainty.models.architectures import Architecture
from seg_uncertainty.models.blueprint import build_quietly
from seg_uncertainty.models.distilled import DistilledHead, named_layers, set_head
from seg_uncertainty.models.inspection import spatial_dims, unwrap

HEAD_PREFIX = "distilled_head/"


@dataclass(frozen=True)
class CheckpointFile:
    """The tensors of a file of weights, and its `record`, which is None for a file that is not ours."""

    path: Path
    tensors: dict[str, Tensor] = field(repr=False)
    record: Record | None
    sha256: str | None = None

    @classmethod
    def read(cls, path: str | os.PathLike[str], weights_key: str | None = None) -> "CheckpointFile":
        file = weights_file(Path(os.path.expanduser(path)))
        tensors, metadata, sha256 = read_tensors(file)
        record = Record.from_metadata(metadata, file)
        if weights_key is not None and record is None:  # one of ours holds one network
            tensors = tensors_under(str(weights_key), tensors, file)
        return cls(file, tensors, record, sha256)

    def architecture(self) -> Architecture | None:
        return self.record.blueprint.architecture if self.record else saved_architecture(self.path)

    def network(self, model: nn.Module | None = None) -> nn.Module:
        """`model`, or else the network that the file describes, with the file's weights, in eval mode."""
        if model is not None and not isinstance(model, nn.Module):
            raise ModelError(f"model= takes a torch.nn.Module, not a {type(model).__name__}")
        architecture = self.architecture() if model is None else None
        try:
            if architecture is not None:
                model = build_quietly(architecture)
            if model is not None and self.record:
                self.record.blueprint.complete(unwrap(model))
        except SegUncertaintyError as error:
            raise ModelError(f"{self.path}: {error}") from error
        if model is None and self.record:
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
        if not (record := self.record and self.record.distilled):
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
        self, count: int | None, given: ClassTable | None, ignore: int | None = None, multilabel: bool = False
    ) -> ClassTable:
        """The given classes, else the stored ones, else numbered ones. The network predicts `count`."""
        stored = self.record.classes if self.record else None
        count = count or (len(stored) if stored else None)
        if multilabel or any(table and table.multilabel for table in (stored, given)):
            numbered = None if stored or given or count is None else ClassTable.of(count)
            stored, given = (table and table.overlapping() for table in (stored, given or numbered))
        if table := given or stored:
            if count not in (None, len(table)):
                raise ModelError(
                    f"the network in {self.path} predicts {count} classes, but {len(table)} were given; "
                    + count_advice(count, table, ignore)
                )
            return _reconciled(stored, table) if stored and len(stored) == count else table
        if count is None:
            raise ModelError(f"{self.path} does not name its classes; give --classes (classes= in Python)")
        return ClassTable.of(count)

    @cached_property
    def preprocessing(self) -> tuple[Normalization | None, tuple[int, ...] | None]:
        """The normalisation and size that the file, or its folder, states."""
        return (
            (self.record.normalization, self.record.resize) if self.record else saved_preprocessing(self.path)
        )

    def assumed_normalization(self, model: nn.Module, in_channels: int | None) -> Normalization:
        """For a file that stores none."""
        warn_of_scaling(self.tensors, model, self.path)
        return usual_normalization(in_channels, spatial_dims(model))


def _reconciled(stored: ClassTable, given: ClassTable) -> ClassTable:
    """A bare count changes nothing, and a table that lists the same names in another order is reordered."""
    if replace(given, multilabel=False) == ClassTable.of(len(given)):
        return stored
    rows = {name.casefold(): row for row, name in enumerate(given.names)}
    if len(rows) < len(given) or rows.keys() != {name.casefold() for name in stored.names}:
        return given
    table = given.rows([rows[name.casefold()] for name in stored.names])
    kept = ("colors", "void_colors", "regions")
    return replace(table, **{name: getattr(table, name) or getattr(stored, name) for name in kept})
