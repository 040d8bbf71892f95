"""A tiny DINOv2 with random weights, saved as the hub would hold it."""

import torch


def tiny_encoder(folder, seed=0, **options):
    from transformers import Dinov2Config, Dinov2Model

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 1}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        Dinov2Model(Dinov2Config(**sizes, **options, patch_size=14, image_size=56)).save_pretrained(folder)
    return folder
