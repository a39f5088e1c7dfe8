"""The `list` command."""

import argparse
from typing import Any

from launcher.cli import flags
from launcher.models import registry
from launcher.models.backbones.published import EXAMPLES
from launcher.reporting.summary import text_table


def add_command(commands: Any) -> None:
    """Add `list` to the parser's subcommands."""
    parser = flags.command_parser(commands, "list", list_experiments)
    parser.add_argument("--weights", action="store_true", help="list the weights that --load takes")


def list_experiments(arguments: argparse.Namespace) -> None:
    """List the experiments, or the families of pretrained weights."""
    if arguments.weights:
        _list_weights()
        return
    for name, entry in registry.entries().items():
        print(f"{name:<13} {entry.summary}")


def _list_weights() -> None:
    rows = [["family", "example for --load", "parameters", "ImageNet top-1"]]
    for family, name, millions, top1, side in EXAMPLES:
        accuracy = f"{top1}% at {side} px" if top1 else "no head"
        rows.append([family, f"hf:{name}", f"{millions} M", accuracy])
    print(text_table(rows))
    print(
        "\nThe accuracies are timm's. Other sizes load too, as do transformers' ResNet and ViT, "
        "the files of\nkeras.applications, torchvision's ResNets as .safetensors, and "
        "tensorpack's.\nA detector trained on COCO: detection --load hf:facebook/detr-resnet-50"
        "\nStable Diffusion's autoencoder: vqvae --load hf:stabilityai/sd-vae-ft-mse"
    )
