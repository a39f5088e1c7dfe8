"""Save what diffusers, lpips and torch-fidelity compute for images, and any random weights.

Run it with a Python that has benchmarks/peers.txt: python generative_oracle.py CASE FOLDER [NPY]
The cases vq, kl and pth made the folders in tests/models/from_pytorch.
"""

import sys
from pathlib import Path

import numpy as np
import torch


def shaken(model):
    """First values such as BatchNorm's ones and zeros would hide mistakes."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
    return model.eval()


def autoencoder(case, folder, x):
    import diffusers

    levels = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
        "block_out_channels": [4, 8],
        "norm_num_groups": 2,
        "latent_channels": 3,
        "sample_size": 16,
    }
    if case == "sd":
        model = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    elif case == "kl":
        bare = dict.fromkeys(["use_quant_conv", "use_post_quant_conv"], False)
        model = shaken(diffusers.AutoencoderKL(**levels, **bare, mid_block_add_attention=False))
    else:
        model = shaken(diffusers.VQModel(**levels, num_vq_embeddings=16, vq_embed_dim=2))
        model.quantize.embedding.weight.normal_(0, 0.3)
    if case != "sd":
        model.save_pretrained(folder)
    encoded = model.encode(x / 127.5 - 1)
    z = encoded.latents if case == "vq" else encoded.latent_dist.mean
    found = {"latents": z, "reconstruction": (model.decode(z).sample / 2 + 0.5).clamp(0, 1)}
    found = {name: value.permute(0, 2, 3, 1) for name, value in found.items()}
    if case == "vq":
        found["codes"] = model.quantize(z)[2][2].view(len(z), *z.shape[2:])
    return found


def perceptual(_case, _folder, x):
    """Of each image and the next. The package would fetch the same VGG from torchvision."""
    import lpips
    import timm

    model = lpips.LPIPS(net="vgg", pnet_rand=True)
    published = timm.create_model("vgg16.tv_in1k", pretrained=True).features.state_dict()
    for name, weight in model.net.named_parameters():
        weight.copy_(published[name.partition(".")[2]])
    return {"lpips": model(x / 255, x.roll(-1, 0) / 255, normalize=True).flatten()}


def inception(_case, folder, x):
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3 as Network
    from torch_fidelity.metric_prc import calculate_precision_recall_full

    load, Network.load_state_dict = torch.load, lambda *_: None
    torch.load = lambda *_, **__: {}
    model = shaken(Network("inception", ["2048"], feature_extractor_weights_path="none"))
    torch.load = load
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
    model(x)
    torch.save(model.state_dict(), folder / "inception.pth", _use_new_zipfile_serialization=False)
    real, generated = torch.randn(300, 4), torch.randn(300, 4) / 2 + 1
    scores = calculate_precision_recall_full(generated, real)
    found = {"real": real, "generated": generated, "scores": scores}
    return found | {"features": model.eval()(x)[0]}


def state_dicts(_case, folder, _x):
    numbers = torch.arange(12.0)
    tensors = torch.nn.BatchNorm1d(2).state_dict()
    tensors.update(view=numbers[2:8].view(2, 3).T, half=torch.nn.Parameter(numbers.half()))
    for name, is_zip in (("zip", True), ("stream", False)):
        torch.save(tensors, folder / f"{name}.pth", _use_new_zipfile_serialization=is_zip)
    return tensors


if __name__ == "__main__":
    case, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    images = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), "u1")
    images = np.load(sys.argv[3]) if sys.argv[3:] else images
    make = {"lpips": perceptual, "inception": inception, "pth": state_dicts}.get(case, autoencoder)
    with torch.no_grad():
        # On channels-last tensors, PyTorch's own latents are 3e-3 from its float64 ones.
        found = make(case, folder, torch.from_numpy(images).permute(0, 3, 1, 2).contiguous())
        np.savez(folder / "expected.npz", images=images, **{k: np.asarray(found[k]) for k in found})
