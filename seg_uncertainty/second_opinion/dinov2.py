"""DINOv2 (Oquab et al., arXiv 2304.07193), run from the files that Transformers saves.

Importing that library takes longer than encoding twenty pictures, and its layers are slower on a CPU.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.second_opinion.products import linear

_PARTS = ("embeddings.", "encoder.", "layernorm.")
_WITH_REGISTERS = "dinov2_with_registers"


@dataclass(frozen=True)
class Dinov2Config:
    """The entries of config.json that the weights do not show."""

    model_type: str
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu"
    use_swiglu_ffn: bool = False
    qkv_bias: bool = True


def read_dinov2(folder: Path, name: str) -> tuple[Dinov2Config, dict[str, Tensor]]:
    """The settings and the float32 weights, without any classifier's."""
    import safetensors.torch  # `EpistemicEvaluator.predict` must work without it

    stored = json.loads((folder / "config.json").read_bytes())
    config = Dinov2Config(
        **{each.name: stored[each.name] for each in fields(Dinov2Config) if each.name in stored}
    )
    if config.model_type not in ("dinov2", _WITH_REGISTERS):
        raise InputError(f"{name} is a {config.model_type} model; --opinion-model takes one of DINOv2")
    if config.hidden_act != "gelu":
        raise InputError(f"{name} uses {config.hidden_act}; --opinion-model takes a DINOv2 that uses gelu")
    weights = {}
    for file in sorted(folder.glob("model-*-of-*.safetensors")) or [folder / "model.safetensors"]:
        for key, tensor in safetensors.torch.load_file(file).items():
            if (own := key.removeprefix(f"{config.model_type}.")).startswith(_PARTS):
                weights[own] = tensor.float()
    return config, weights


class Dinov2:
    """A vision transformer for inference. A weight that is missing raises KeyError when it is first used.

    Attributes:
        patch: A patch's side, in pixels.
        width: The features of one layer.
    """

    def __init__(
        self, config: Dinov2Config, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._config = config
        self._weights = {key: tensor.to(device, dtype) for key, tensor in weights.items()}
        self.width, _, self.patch, _ = weights["embeddings.patch_embeddings.projection.weight"].shape
        self._positions = lru_cache(8)(self._resized_positions)

    def layers(self, pixels: Tensor, depths: Collection[int]) -> Iterator[Tensor]:
        """For normalised `(B, 3, H, W)` pixels, the `(B, patches, width)` features after so many blocks."""
        tokens = self._embedded(pixels)
        patches = pixels[0, 0].numel() // self.patch**2
        for index in range(max(depths)):
            block = f"encoder.layer.{index}"
            attended = self._attention(self._norm(tokens, f"{block}.norm1"), f"{block}.attention")
            tokens = tokens.addcmul(attended, self._weights[f"{block}.layer_scale1.lambda1"])
            mixed = self._perceptron(self._norm(tokens, f"{block}.norm2"), f"{block}.mlp")
            tokens = tokens.addcmul(mixed, self._weights[f"{block}.layer_scale2.lambda1"])
            if index + 1 in depths:
                yield self._norm(tokens[:, -patches:], "layernorm")

    def _embedded(self, pixels: Tensor) -> Tensor:
        """The class token, any registers, and a token for each patch."""
        weights = self._weights
        projection = "embeddings.patch_embeddings.projection"
        kernel, bias = weights[f"{projection}.weight"], weights[f"{projection}.bias"]
        patches = F.conv2d(pixels.to(kernel.dtype), kernel, bias, stride=self.patch)
        patches += self._positions(*patches.shape[2:])
        first = [weights["embeddings.cls_token"] + weights["embeddings.position_embeddings"][:, :1]]
        if self._config.model_type == _WITH_REGISTERS:
            first.append(weights["embeddings.register_tokens"])
        return torch.cat(
            [*(each.expand(len(pixels), -1, -1) for each in first), patches.flatten(2).mT], dim=1
        )

    def _resized_positions(self, rows: int, columns: int) -> Tensor:
        stored = self._weights["embeddings.position_embeddings"][:, 1:]
        square = stored.mT.unflatten(2, (round(stored.shape[1] ** 0.5), -1)).float()
        smooth = self._config.model_type == _WITH_REGISTERS
        return F.interpolate(square, (rows, columns), mode="bicubic", antialias=smooth).to(stored.dtype)

    def _attention(self, tokens: Tensor, name: str) -> Tensor:
        heads = self._config.num_attention_heads
        query, key, value = (
            self._linear(tokens, f"{name}.attention.{part}", bias=self._config.qkv_bias)
            .unflatten(2, (heads, -1))
            .transpose(1, 2)
            for part in ("query", "key", "value")
        )
        attend = _attend_by_head if tokens.is_cpu and _has_avx512() else F.scaled_dot_product_attention
        return self._linear(attend(query, key, value).transpose(1, 2).flatten(2), f"{name}.output.dense")

    def _perceptron(self, tokens: Tensor, name: str) -> Tensor:
        if self._config.use_swiglu_ffn:
            gate, values = self._linear(tokens, f"{name}.weights_in").chunk(2, dim=-1)
            return self._linear(F.silu(gate) * values, f"{name}.weights_out")
        return self._linear(F.gelu(self._linear(tokens, f"{name}.fc1")), f"{name}.fc2")

    def _linear(self, tokens: Tensor, name: str, *, bias: bool = True) -> Tensor:
        return linear(
            tokens, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"] if bias else None
        )

    def _norm(self, tokens: Tensor, name: str) -> Tensor:
        scale, shift = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return F.layer_norm(tokens, (self.width,), scale, shift, self._config.layer_norm_eps)


def _attend_by_head(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """With AVX-512, plain products are quicker than torch's fused attention: twice as quick in bf16."""
    heads = zip(*(each.flatten(0, 1) for each in (query * query.shape[-1] ** -0.5, key, value)), strict=True)
    outputs = [linear(linear(queries, keys).softmax(dim=1), values.T) for queries, keys, values in heads]
    return torch.stack(outputs).unflatten(0, query.shape[:2])


def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"
