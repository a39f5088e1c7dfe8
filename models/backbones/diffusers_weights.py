"""diffusers' AutoencoderKL and VQModel as the weights and the config of a vqvae."""

import dataclasses
import re
from typing import Any

import numpy as np

from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.models.backbones.hub_files import from_pytorch_layout
from launcher.models.base.context import Pretrained

_QUANTIZERS = {"AutoencoderKL": "kl", "VQModel": "vq"}
_SUPPORTED = {
    "act_fn": "silu",
    "norm_type": "group",
    "down_block_types": "DownEncoderBlock2D",
    "up_block_types": "UpDecoderBlock2D",
}
_RENAMES = {
    "/to_q/": "/query/",
    "/to_k/": "/key/",
    "/to_v/": "/value/",
    "/(to_out/0|proj_attn)/": "/projection/",
    "(norm[^/]*)/weight$": r"\1/gamma",
    "(norm[^/]*)/bias$": r"\1/beta",
    "/weight$": "/W",
    "/bias$": "/b",
}
_CODEBOOK = "quantize.embedding.weight"
_FINE_TUNING = {"model": {"learning_rate": 1e-5}}


def check_autoencoder(name: str, config: dict[str, Any]) -> None:
    """Refuse weights whose config.json describes any other network."""
    if (kind := str(config.get("_class_name"))) not in _QUANTIZERS:
        raise InputError(
            f"{name}: is no AutoencoderKL or VQModel of diffusers. Give one, such as "
            "hf:stabilityai/sd-vae-ft-mse, or a vqvae run."
        )
    for key, wanted in _SUPPORTED.items():
        given = config.get(key, wanted)
        if any(each != wanted for each in (given if isinstance(given, list) else [given])):
            raise InputError(
                f"{name}: its config.json has {key} {given}. Give a {kind} with {wanted}."
            )


def convert_autoencoder(pretrained: Pretrained) -> Pretrained:
    """Return the weights under our names, with the `model` keys of their network."""
    config = pretrained.hub_config
    check_autoencoder(pretrained.name, config)
    weights = dict(_renamed(name, array) for name, array in pretrained.weights.items())
    try:
        made, taken = weights["encoder/conv_out/W"].shape[3], weights["decoder/conv_in/W"].shape[2]
        for name, count in (("quant_conv", made), ("post_quant_conv", taken)):  # Flux has neither.
            if config.get(f"use_{name}") is False:
                weights[f"{name}/W"] = np.eye(count, dtype=np.float32)[None, None]
                weights[f"{name}/b"] = np.zeros(count, np.float32)
        widths, size = config["block_out_channels"], config.get("sample_size", 256)
        model = {
            "architecture": "ldm",
            "quantizer": _QUANTIZERS[config["_class_name"]],
            "embedding_dim": weights["post_quant_conv/W"].shape[2],
            "downsample": 1 << len(widths) - 1,
            "num_layers": config.get("layers_per_block", 1),
            "image_shape": [
                *(size if isinstance(size, list) else [size, size]),
                weights["encoder/conv_in/W"].shape[2],
            ],
            "ldm": {
                "channels": widths,
                "groups": config.get("norm_num_groups", 32),
                "attention": "encoder/mid_block/attentions/0/query/W" in weights,
            },
        }
        if model["quantizer"] == "vq":
            count = len(weights["codebook"])
            weights["codebook_use"] = np.zeros(count, np.float32)
            # The uses of its codes are unknown, which moving averages and restarts would need.
            model |= {"num_embeddings": count, "use_ema": False, "restart_below": 0}
            model["ldm"]["latent_channels"] = taken
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"{pretrained.name}: its weights do not fit its config.json ({error!r}). Fetch both "
            "files again."
        ) from error
    return dataclasses.replace(
        pretrained, weights=weights, config={"model": model}, recipe=_FINE_TUNING
    )


def _renamed(name: str, array: Array) -> tuple[str, Array]:
    if name == _CODEBOOK:
        return "codebook", array
    name = name.replace(".", "/")
    for theirs, ours in _RENAMES.items():
        name = re.sub(theirs, ours, name)
    return name, from_pytorch_layout(array)
