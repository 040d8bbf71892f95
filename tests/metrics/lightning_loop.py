"""A Lightning validation loop on two processes. It prints what was logged for each number of images."""

import json
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import seg_uncertainty as su


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(8, 3, 1))


def loader(count):
    images = 4 * torch.randn(count, 3, 16, 16, generator=torch.Generator().manual_seed(1))
    masks = images.argmax(dim=1)
    masks[:, 0] = 255
    return DataLoader(TensorDataset(images, masks), batch_size=2)


def main():
    import pytorch_lightning as lightning

    class Validated(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()
            self.evaluator = su.EpistemicEvaluator(self.network, samples=4, plan=False)
            self.metrics = su.UncertaintyMetrics(classes=3, ignore_index=255)

        def validation_step(self, batch):
            images, masks = batch
            self.metrics.update(self.evaluator.predict(images), masks)

        def on_validation_epoch_end(self):
            self.log_dict(self.metrics.compute())
            self.metrics.reset()

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer, module = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **quiet), Validated()
    logged = {count: trainer.validate(module, loader(int(count)), verbose=False)[0] for count in sys.argv[1:]}
    if trainer.is_global_zero:
        print(json.dumps(logged))


if __name__ == "__main__":
    main()
