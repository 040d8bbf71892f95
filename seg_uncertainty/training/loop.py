"""The steps of a run, and the saves between them."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from seg_uncertainty.core.budget import is_out_of_memory, may_be_out_of_memory
from seg_uncertainty.core.console import note, progress_bar
from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.models import methods
from seg_uncertainty.training.crops import Batch, Crops
from seg_uncertainty.training.folder import TrainingFolder
from seg_uncertainty.training.history import History
from seg_uncertainty.training.objective import Objective
from seg_uncertainty.training.optimizer import Optimizer
from seg_uncertainty.training.validation import Validation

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
        settings: TrainOptions,
    ) -> None:
        self._model, self._objective, self._validation = model, objective, validation
        self._folder, self._save_model, self._settings = folder, save_model, settings
        self._optimizer = Optimizer(model, settings)
        self.history = History(settings.steps)
        self.saved = 0

    def restore(self) -> None:
        with self._folder.reading_state() as state:
            methods.call(self._model, "load_state_dict", _section(state, "model."))
            self._optimizer.restore(_section(state, "optimizer."))
            self.saved = len(state["history"])
            self.history.values[: self.saved] = state["history"].numpy()
        note(f"resuming {self._folder.path} after step {self.saved}")

    def run(self, crops: Crops, workers: int) -> None:
        settings = self._settings
        steps = range(self.saved, settings.steps)
        if not self.saved:
            self.history.record(0, self._objective.median_sigma())
        methods.call(self._model, "train")
        with (
            self._explaining_failures(),
            closing(crops.batches(steps, workers)) as batches,
            progress_bar(
                desc="training", unit="step", initial=self.saved, total=settings.steps, leave=True
            ) as bar,
        ):
            for step, batch in zip(steps, batches, strict=True):
                bar.set_postfix(loss=f"{self._step(step, batch):.3f}", refresh=False)
                bar.update()
                if (step + 1) % settings.save_every == 0 or step + 1 == settings.steps:
                    self._save(step + 1, batch)
        self._folder.finish()

    def _step(self, step: int, batch: Batch) -> float:
        # Seeding each step, not the run, gives a resumed run the same dropout masks and weight draws.
        _seed(self._settings.seed, step, self._objective.weights.device)
        terms = self._objective(*batch)
        rate = self._optimizer.step(terms["loss"], step)
        figures = {name: term.item() for name, term in terms.items()}
        if not math.isfinite(figures["loss"]):
            raise _diverged(step + 1)
        self.history.record(step, {"learning_rate": rate, **figures})
        return figures["loss"]

    def _save(self, done: int, batch: Batch) -> None:
        methods.call(self._model, "eval")
        # The last loss was taken before the last update, and says nothing of batch norm's statistics.
        weights = methods.call(self._model, "state_dict")
        with torch.no_grad():
            loss = self._objective(*batch)["loss"]
        if not all(tensor.isfinite().all() for tensor in (loss, *weights.values())):
            raise _diverged(done)
        figures = self._objective.median_sigma() | (self._validation() if self._validation else {})
        self.history.record(done - 1, figures)
        with self._folder.saving() as folder:
            self._save_model(folder.model)
            self.history.write_table(folder.table, done)
            self.history.write_curve(folder.curve, done)
            if done < self._settings.steps:
                state = {f"model.{name}": tensor for name, tensor in weights.items()}
                state |= {f"optimizer.{name}": tensor for name, tensor in self._optimizer.state().items()}
                folder.write_state({**state, "history": torch.from_numpy(self.history.values[:done])})
        note(f"step {done}/{self._settings.steps}: {self.history.summary(self.saved, done)}")
        self.saved = done
        methods.call(self._model, "train")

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
                command = "the same command" + " without --overwrite" * self._settings.overwrite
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
