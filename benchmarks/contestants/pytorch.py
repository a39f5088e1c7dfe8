"""PyTorch, Lightning, torchvision and timm, with channels-last tensors and fused optimisers."""

import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.contestants import rounds, work
from benchmarks.contestants.pytorch_networks import VQVAE, Detector, DiT, UNet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAST = {"memory_format": torch.channels_last}


def fashion_batches() -> Iterator[torch.Tensor]:
    images = torch.from_numpy(work.fashion_mnist())
    while True:
        yield from (
            images[rows].to(DEVICE) for rows in torch.randperm(len(images)).split(work.BATCH)
        )


def photo_batches(transform: Any, batch: int = work.BATCH) -> Iterator[list[torch.Tensor]]:
    from torchvision.datasets import ImageFolder

    data = ImageFolder(work.photos(), transform)
    sampler = torch.utils.data.RandomSampler(data, num_samples=10**7)
    loader = torch.utils.data.DataLoader(
        data, batch, sampler=sampler, num_workers=work.CPUS, pin_memory=DEVICE == "cuda"
    )
    return ([tensor.to(DEVICE) for tensor in pair] for pair in loader)


def crop_and_flip() -> Any:
    from torchvision import transforms

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.PILToTensor(),
        ]
    )


def prepared(model: nn.Module) -> Any:
    model = model.to(DEVICE, **LAST)
    return torch.compile(model) if "compiled" in sys.argv else model


def train(
    loss_of: Callable,
    optimizer: torch.optim.Optimizer,
    batches: Iterator,
    steps: int,
    size: int = work.BATCH,
) -> None:
    def one_round() -> int:
        for batch in itertools.islice(batches, steps):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=work.BFLOAT16):
                loss = loss_of(batch)
            loss.backward()
            optimizer.step()
        loss.item()
        return steps * size

    rounds.serve(one_round)


def vqvae() -> None:
    model = prepared(VQVAE())
    train(
        model,
        torch.optim.Adam(model.parameters(), 3e-4, fused=True),
        fashion_batches(),
        work.VQVAE_STEPS,
    )


def lightning() -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = prepared(VQVAE())

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            return self.model(batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), 3e-4, fused=True)

        def on_train_epoch_start(self) -> None:
            self.started = rounds.wait_for_turn()

        def on_train_epoch_end(self) -> None:
            rounds.report(work.VQVAE_STEPS * work.BATCH, self.started)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_epochs=1000,
        limit_train_batches=work.VQVAE_STEPS,
        devices=1,
        precision="bf16-mixed" if work.BFLOAT16 else 32,
        **quiet,
    )
    trainer.fit(Module(), fashion_batches())


def resnet() -> None:
    from torchvision.models import resnet18

    model = prepared(resnet18())
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=1e-4, fused=True)

    def loss_of(batch: list[torch.Tensor]) -> torch.Tensor:
        return functional.cross_entropy(
            model((batch[0].to(torch.float32, **LAST) - 114) / 58), batch[1]
        )

    train(loss_of, optimizer, photo_batches(crop_and_flip()), work.RESNET_STEPS)


def train_on_one_batch(network: nn.Module, steps: int, *batch: torch.Tensor) -> None:
    """The peer is spared loading and augmentation, which the launcher is not."""
    model, on_device = prepared(network), [tensor.to(DEVICE) for tensor in batch]
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    batches = itertools.repeat(on_device)
    train(lambda inputs: model(*inputs), optimizer, batches, steps, work.SMALL_BATCH)


def noise(shape: tuple[int, int]) -> torch.Tensor:
    return torch.randint(256, (work.SMALL_BATCH, *shape, 3), dtype=torch.uint8)


def segmentation() -> None:
    images = noise(work.SEGMENTATION_SHAPE)
    masks = torch.randint(work.SEGMENTATION_CLASSES, images.shape[:3])
    train_on_one_batch(UNet(work.SEGMENTATION_CLASSES), work.SEGMENTATION_STEPS, images, masks)


def detection() -> None:
    corners = 128 * torch.rand(work.SMALL_BATCH, work.OBJECTS, 2)
    boxes = torch.cat([corners, corners + 48], 2)
    labels = torch.randint(work.DETECTION_CLASSES, boxes.shape[:2])
    network = Detector(work.DETECTION_CLASSES, work.DETECTION_SHAPE)
    train_on_one_batch(network, work.DETECTION_STEPS, noise(work.DETECTION_SHAPE), boxes, labels)


def diffusion() -> None:
    """With the launcher's clipping and moving average."""
    network, size = DiT(), work.DIFFUSION_BATCH
    model, weights = prepared(network), list(network.parameters())
    averages = [weight.detach().clone() for weight in weights]
    optimizer = torch.optim.AdamW(weights, 2e-3, (0.9, 0.95), weight_decay=0, fused=True)

    def clip(*_: Any) -> None:
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)

    @torch.no_grad()
    def average(*_: Any) -> None:
        torch._foreach_lerp_(averages, weights, 0.001)

    optimizer.register_step_pre_hook(clip)
    optimizer.register_step_post_hook(average)
    batch = torch.from_numpy(work.fashion_mnist()[:size]), torch.randint(10, (size,))
    batches = itertools.repeat([tensor.to(DEVICE) for tensor in batch])
    train(lambda inputs: model(*inputs), optimizer, batches, work.DIFFUSION_STEPS, size)


def evaluate() -> None:
    import timm

    job = work.EVALUATIONS[sys.argv[2]]
    model = timm.create_model(job.timm_name).eval()  # the weights' values do not change the speed
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    model, batches = prepared(model), photo_batches(transform, job.batch)

    @torch.inference_mode()
    def one_round() -> int:
        return sum(
            len(model(images.to(**LAST)).argmax(1).cpu())
            for images, _ in itertools.islice(batches, job.batches)
        )

    rounds.serve(one_round)


def detr() -> None:
    import transformers
    from PIL import Image

    processor = transformers.AutoImageProcessor.from_pretrained(work.DETR)
    model = transformers.DetrForObjectDetection.from_pretrained(work.DETR).to(DEVICE, **LAST)

    @torch.inference_mode()
    def detect(image: Image.Image) -> Any:
        pixels = processor(image, return_tensors="pt")["pixel_values"].to(DEVICE, **LAST)
        return processor.post_process_object_detection(model(pixels), 0.5, [image.size[::-1]])

    files = work.detr_photos()
    rounds.serve(lambda: len([detect(Image.open(file).convert("RGB")) for file in files]))


def export() -> None:
    """timm's own ONNX export, which is spared the normalisation of the pixels."""
    import onnxruntime
    import timm
    from timm.utils.onnx import onnx_export

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = work.CPUS
    model = timm.create_model(
        work.EVALUATIONS["resnet"].timm_name, pretrained=True, exportable=True
    )
    with tempfile.TemporaryDirectory() as folder:
        onnx_export(model, f"{folder}/model.onnx", batch_size=1)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    feeds = {"input0": torch.randn(1, 3, 224, 224).numpy()}
    rounds.serve(lambda: len([session.run(None, feeds) for _ in range(work.EXPORT_CALLS)]))


def load() -> None:
    batches = photo_batches(crop_and_flip())
    rounds.serve(
        lambda: sum(len(labels) for _, labels in itertools.islice(batches, work.LOADER_BATCHES))
    )


if __name__ == "__main__":
    training = (vqvae, lightning, resnet, segmentation, detection, diffusion)
    contests = (*training, evaluate, detr, export, load)
    {contest.__name__: contest for contest in contests}[sys.argv[1]]()
