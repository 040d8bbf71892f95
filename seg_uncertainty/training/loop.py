"""A run's steps and saves, and the optimiser that takes the steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seg_uncertainty.core.console import note, progress_bar
from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.core.hardware import is_out_of_memory, may_be_out_of_memory
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.models import methods
from seg_uncertainty.models.batch_norm import batch_norms
from seg_uncertainty.models.bayesian import variational_parameters
from seg_uncertainty.training.crops import CropBatch, RandomCrops
from seg_uncertainty.training.folder import TrainingFolder
from seg_uncertainty.training.history import History
from seg_uncertainty.training.objective import Objective, Validation

_WARM_UP = 0.15


def one_cycle(step: int, steps: int) -> float:
    """The share of the peak rate: a straight rise, then half a cosine down. No step gets 0."""
    rise = math.ceil(_WARM_UP * steps)
    if step < rise:
        return (step + 1) / rise
    return (1 + math.cos(math.pi * (step + 1 - rise) / (steps + 1 - rise))) / 2


class Optimizer:
    """Updates the weights. Decay stays off biases and norms, and off μ and ρ, which have a prior."""

    def __init__(self, model: nn.Module, options: TrainOptions) -> None:
        self._model, self._steps, self._cycles = model, options.steps, options.schedule == "one-cycle"
        self._peak = options.learning_rate or (2e-3 if options.init is None else 2e-4)
        means, rhos = map(set, variational_parameters(model))
        trained = [parameter for parameter in methods.parameters(model) if parameter.requires_grad]
        if not trained:
            raise ModelError("the network has no weights that require a gradient; unfreeze some")
        decayed: dict[str, Any] = {"params": [], "weight_decay": options.weight_decay}
        plain: dict[str, Any] = {"params": []}
        # ρ is a logarithm with small, noisy gradients: it needs a high rate for the whole run, and the
        # usual epsilon would be as large as the pull of the prior.
        spreads: dict[str, Any] = {"params": [], "lr": options.rho_learning_rate, "eps": 1e-14}
        for parameter in trained:
            if parameter in rhos:
                spreads["params"].append(parameter)
            elif parameter in means or parameter.ndim < 2:
                plain["params"].append(parameter)
            else:
                decayed["params"].append(parameter)
        self._rule: torch.optim.Optimizer
        if options.optimizer == "sgd":
            self._rule = torch.optim.SGD([decayed, plain], momentum=0.9)
        else:
            self._rule = torch.optim.AdamW(
                [decayed, plain, spreads], betas=(0.9, 0.99), weight_decay=0.0, fused=True
            )

    def step(self, loss: Tensor, step: int) -> float:
        """Descend `loss`, and return the learning rate that was used."""
        rate = self._peak * (one_cycle(step, self._steps) if self._cycles else 1)
        for group in self._rule.param_groups[:2]:
            group["lr"] = rate
        loss.backward()
        self._rule.step()
        methods.call(self._model, "zero_grad")
        return rate

    def state(self) -> dict[str, Tensor]:
        held = self._rule.state_dict()["state"]
        return {f"{index}.{name}": tensor for index in held for name, tensor in held[index].items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        parameters = [parameter for group in self._rule.param_groups for parameter in group["params"]]
        for key, tensor in tensors.items():
            index, name = key.split(".")
            parameter = parameters[int(index)]
            # The fused kernel walks memory, so each moment must have its parameter's strides.
            like = parameter.new_empty((), dtype=tensor.dtype) if name == "step" else parameter
            self._rule.state[parameter][name] = torch.empty_like(like).copy_(tensor)


_DRAWS = 2  # a stream of the seed that the crops do not use


class Loop:
    """Takes a run's steps and saves them. `save_model` writes the checkpoint; `saved` steps are on disk."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        validation: Validation | None,
        folder: TrainingFolder,
        save_model: Callable[[Path], None],
        options: TrainOptions,
    ) -> None:
        self._model = model
        self._objective = objective
        self._validation = validation
        self._folder = folder
        self._save_model = save_model
        self._options = options
        self._optimizer = Optimizer(model, options)
        self.history = History(options.steps)
        self.saved = 0

    def restore(self) -> None:
        with self._folder.reading_state() as state:
            methods.call(self._model, "load_state_dict", _section(state, "model."))
            self._optimizer.restore(_section(state, "optimizer."))
            self.saved = len(state["history"])
            self.history.values[: self.saved] = state["history"].numpy()
        note(f"resuming {self._folder.path} after step {self.saved}")

    def run(self, crops: RandomCrops, workers: int, last_changes: Sequence[Callable[[], None]]) -> None:
        """`last_changes` are made to the network, in eval mode, before the last save."""
        options = self._options
        steps = range(self.saved, options.steps)
        if not self.saved:
            self.history.record(0, self._objective.median_sigma())
        self._set_training()
        with (
            self._explaining_failures(),
            closing(crops.batches(steps, workers)) as batches,
            progress_bar(
                desc="training", unit="step", initial=self.saved, total=options.steps, leave=True
            ) as bar,
        ):
            for step, batch in zip(steps, batches, strict=True):
                bar.set_postfix(loss=f"{self._step(step, batch):.3f}", refresh=False)
                bar.update()
                if (step + 1) % options.save_every == 0 or step + 1 == options.steps:
                    self._save(step + 1, batch, last_changes)
        self._folder.finish()

    def _step(self, step: int, batch: CropBatch) -> float:
        # Seeding each step, not the run, gives a resumed run the same dropout masks and weight draws.
        _seed(self._options.seed, step, self._objective.weights.device)
        terms = self._objective(*batch)
        rate = self._optimizer.step(terms["loss"], step)
        figures = {name: term.item() for name, term in terms.items()}
        if not math.isfinite(figures["loss"]):
            raise _diverged(step + 1)
        self.history.record(step, {"learning_rate": rate, **figures})
        return figures["loss"]

    def _save(self, done: int, batch: CropBatch, last_changes: Sequence[Callable[[], None]]) -> None:
        methods.call(self._model, "eval")
        # The last loss was taken before the last update, and says nothing of batch norm's statistics.
        weights = methods.call(self._model, "state_dict")
        with torch.no_grad():
            loss = self._objective(*batch)["loss"]
        if not all(tensor.isfinite().all() for tensor in (loss, *weights.values())):
            raise _diverged(done)
        if done == self._options.steps:
            for change in last_changes:
                change()
        figures = self._objective.median_sigma() | (self._validation() if self._validation else {})
        self.history.record(done - 1, figures)
        with self._folder.saving() as folder:
            self._save_model(folder.model)
            self.history.write_table(folder.table, done)
            self.history.write_curve(folder.curve, done)
            if done < self._options.steps:
                state = {f"model.{name}": tensor for name, tensor in weights.items()}
                state |= {f"optimizer.{name}": tensor for name, tensor in self._optimizer.state().items()}
                folder.write_state({**state, "history": torch.from_numpy(self.history.values[:done])})
        note(f"step {done}/{self._options.steps}: {self.history.summary(self.saved, done)}")
        self.saved = done
        self._set_training()

    def _set_training(self) -> None:
        methods.call(self._model, "train")
        if self._options.freeze_batch_norm:
            for layer in batch_norms(self._model).values():
                layer.eval()

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            try:
                yield
            except (RuntimeError, ValueError, MemoryError) as error:
                if is_out_of_memory(error):
                    raise ModelError("out of memory; lower --batch-size or --crop") from error
                if may_be_out_of_memory(error):
                    raise ModelError(f"{error}; if memory is short, lower --batch-size or --crop") from error
                if "more than 1 value per channel" in str(error):
                    raise ModelError("this network's batch norm needs a --batch-size of 2 or more") from error
                raise
        except BaseException as error:
            if self.saved:
                command = "the same command"
                if self._options.overwrite:
                    command += " without --overwrite"
                again = "" if isinstance(error, ModelError) else f", and {command} resumes from it"
                error.add_note(f"{self._folder.model} holds step {self.saved}{again}")
            raise


def _seed(seed: int, step: int, device: torch.device) -> None:
    value = int(np.random.default_rng([seed, _DRAWS, step]).integers(2**63))
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)


def _section(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _diverged(step: int) -> ModelError:
    return ModelError(f"the loss or the weights became NaN or infinite at step {step}; lower --learning-rate")
