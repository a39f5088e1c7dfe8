"""Save networks of timm with random weights, and their outputs. Run it with a Python that has timm.

Usage: python timm_oracle.py FOLDER ARCHITECTURE[@SIDE][:headless]...
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch


def save(folder, case):
    name, _, headless = case.partition(":")
    name, _, side = name.partition("@")
    torch.manual_seed(0)
    options = {"dynamic_img_size": True} if side and "patch" in name else {}
    model = timm.create_model(name, num_classes=0 if headless else 7, **options)
    config = {"architecture": name, "pretrained_cfg": model.pretrained_cfg}
    side = int(side or model.pretrained_cfg["input_size"][1])
    images = np.random.default_rng(0).integers(0, 256, (3, side // 7 + 1, side // 7 + 1, 3), "u1")
    images = images.repeat(7, 1).repeat(7, 2)[:, :side, :side]
    mean, std = (np.array(model.pretrained_cfg[key]) for key in ("mean", "std"))
    x = torch.from_numpy((images / 255 - mean) / std).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        # First values such as zero scales would hide whole branches.
        for key, weight in model.named_parameters():
            if weight.ndim == 1 or "token" in key or "pos_embed" in key:
                weight += 0.2 * torch.randn_like(weight)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model.train()(x)
        outputs = model.eval()(x[:2]).numpy()
    folder.mkdir(parents=True)
    safetensors.torch.save_model(model, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    np.savez(folder / "expected.npz", images=images[:2], outputs=outputs)


if __name__ == "__main__":
    for case in sys.argv[2:]:
        save(Path(sys.argv[1], case), case)
