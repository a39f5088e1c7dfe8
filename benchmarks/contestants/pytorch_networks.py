"""The launcher's default networks and their losses, in PyTorch. Each takes uint8 NHWC images."""

import itertools

import torch
from torch import nn
from torch.nn import functional
from torchvision.models import resnet18


class Residual(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.ReLU(), nn.Conv2d(128, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 128, 1)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class VQVAE(nn.Module):
    """The launcher's default model, without its restart of dead codes."""

    def __init__(self) -> None:
        super().__init__()
        down = [
            nn.Conv2d(1, 64, 4, 2, 1),
            nn.ReLU(),
            nn.Conv2d(64, 128, 4, 2, 1),
            nn.ReLU(),
            nn.Conv2d(128, 128, 3, padding=1),
        ]
        up = [nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(64, 1, 4, 2, 1)]
        self.encoder = nn.Sequential(
            *down, Residual(), Residual(), nn.ReLU(), nn.Conv2d(128, 64, 1)
        )
        self.decoder = nn.Sequential(
            nn.Conv2d(64, 128, 3, padding=1), Residual(), Residual(), nn.ReLU(), *up
        )
        self.register_buffer("sums", torch.randn(512, 64) / 20)
        self.register_buffer("counts", torch.ones(512))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = images.permute(0, 3, 1, 2).float() / 255 - 0.5
        z = self.encoder(x).permute(0, 2, 3, 1).float()
        with torch.no_grad():
            flat, codebook = z.reshape(-1, 64), self.sums / (self.counts[:, None] + 1e-5)
            codes = torch.addmm(-0.5 * codebook.square().sum(1), flat, codebook.T).argmax(1)
            quantised = codebook[codes].view_as(z)
            self.sums.mul_(0.99).index_add_(0, codes, flat, alpha=0.01)
            self.counts.mul_(0.99).index_add_(0, codes, torch.ones_like(flat[:, 0]), alpha=0.01)
        made = self.decoder((z + (quantised - z).detach()).permute(0, 3, 1, 2))
        return functional.mse_loss(made, x) / 0.1 + 0.25 * functional.mse_loss(z, quantised)


def conv_bn(inputs: int, outputs: int, size: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def conv_bn_relu(inputs: int, outputs: int, size: int = 3) -> nn.Sequential:
    return conv_bn(inputs, outputs, size).append(nn.ReLU(inplace=True))


def double_conv(inputs: int, outputs: int) -> nn.Sequential:
    return conv_bn_relu(inputs, outputs) + conv_bn_relu(outputs, outputs)


def normalised(images: torch.Tensor) -> torch.Tensor:
    return (images.permute(0, 3, 1, 2).float() - 114) / 58


class UNet(nn.Module):
    """The experiment `segmentation`, with cross-entropy and the Dice loss."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        widths = (16, 32, 64, 128)
        self.down = nn.ModuleList(double_conv(*pair) for pair in itertools.pairwise((3, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.join = nn.ModuleList(double_conv(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        x, skips = normalised(images), []
        for level, block in enumerate(self.down):
            skips.append(x := block(functional.max_pool2d(x, 2) if level else x))
        for up, join, skip in zip(self.up, self.join, skips[-2::-1]):
            x = join(torch.cat([up(x), skip], 1))
        logits = self.head(x)
        probs = logits.softmax(1)
        targets = functional.one_hot(masks, logits.shape[1]).permute(0, 3, 1, 2)
        shared, total = (part.sum((0, 2, 3)) for part in (probs * targets, probs + targets))
        return functional.cross_entropy(logits, masks) + 1 - ((2 * shared + 1) / (total + 1)).mean()


def overlaps(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Give the IoU and the GIoU of boxes whose shapes broadcast."""

    def area(corner: torch.Tensor, opposite: torch.Tensor) -> torch.Tensor:
        sides = (opposite - corner).clamp(min=0)
        return sides[..., 0] * sides[..., 1]

    (a0, a1), (b0, b1) = a.split(2, -1), b.split(2, -1)
    shared, hull = area(a0.maximum(b0), a1.minimum(b1)), area(a0.minimum(b0), a1.maximum(b1))
    union = area(a0, a1) + area(b0, b1) - shared + 1e-9
    return shared / union, shared / union - (hull - union) / (hull + 1e-9)


class Detector(nn.Module):
    """The experiment `detection`: ResNet-18, a feature pyramid, and task-aligned assignment."""

    def __init__(self, classes: int, shape: tuple[int, int]) -> None:
        super().__init__()
        net = resnet18()
        self.stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1)
        self.stages = nn.ModuleList([net.layer2, net.layer3, net.layer4])
        self.lateral = nn.ModuleList(conv_bn(inputs, 64, 1) for inputs in (128, 256, 512))
        self.smooth = nn.ModuleList(conv_bn_relu(64, 64) for _ in range(2))
        self.classes, self.boxes = (
            nn.ModuleList(conv_bn_relu(64, 64).append(nn.Conv2d(64, outputs, 1)) for _ in range(3))
            for outputs in (classes, 4)
        )
        cells = [
            (x + stride / 2, y + stride / 2, stride)
            for stride in (8, 16, 32)
            for y in range(0, shape[0], stride)
            for x in range(0, shape[1], stride)
        ]
        self.register_buffer("cells", torch.tensor(cells))

    def forward(
        self, images: torch.Tensor, boxes: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        x, lateral = self.stem(normalised(images)), []
        for stage, narrow in zip(self.stages, self.lateral):
            lateral.append(narrow(x := stage(x)))
        pyramid = [lateral.pop().relu()]
        for smooth in self.smooth:
            coarse = functional.interpolate(pyramid[0], scale_factor=2, mode="bilinear")
            pyramid.insert(0, smooth(lateral.pop() + coarse))
        logits, numbers = (
            torch.cat(
                [head(x).permute(0, 2, 3, 1).flatten(1, 2) for head, x in zip(heads, pyramid)], 1
            )
            for heads in (self.classes, self.boxes)
        )
        logits, (centres, sides) = logits - 4.6, self.cells.split(2, 1)
        middle, half = (
            centres - numbers[..., :2] * sides,
            numbers[..., 2:].clamp(max=8).exp() * 2 * sides,
        )
        found = torch.cat([middle - half, middle + half], 2)
        scores, matched, weights = self.assign(logits.sigmoid(), found, boxes, labels)
        entropy = functional.binary_cross_entropy_with_logits(logits, scores, reduction="none")
        focal = (entropy * (scores - logits.sigmoid()).square()).sum()
        misfit = (weights * (1 - overlaps(found, matched)[1])).sum()
        return (0.4 * focal + 2 * misfit) / labels.numel()

    @torch.no_grad()
    def assign(
        self, probs: torch.Tensor, found: torch.Tensor, boxes: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        classes, centres = functional.one_hot(labels, probs.shape[2]).float(), self.cells[:, :2]
        inside = ((boxes[:, :, None, :2] <= centres) & (centres <= boxes[:, :, None, 2:])).all(3)
        iou = overlaps(boxes[:, :, None], found[:, None])[0].clamp(min=1e-3)
        fit = inside * (classes @ probs.mT).clamp(min=1e-6).sqrt() * iou**6
        chosen = inside & (fit >= fit.topk(10).values[..., -1:])
        owner = (chosen * iou).argmax(1)
        chosen = chosen * functional.one_hot(owner, labels.shape[1]).mT
        relative = fit * chosen / ((fit * chosen).amax(2, keepdim=True) + 1e-30)
        quality = relative * (chosen * iou).amax(2, keepdim=True)
        weights = relative / (relative.sum(2, keepdim=True) + 1e-30)
        return quality.mT @ classes, boxes.take_along_dim(owner[..., None], 1), weights.sum(1)


def modulated(x: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(shift, functional.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


class DiTBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.modulation = heads, nn.Linear(width, 6 * width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        parts = self.modulation(condition)[:, None].chunk(6, 2)
        qkv = self.qkv(modulated(x, *parts[:2])).unflatten(2, (3, self.heads, -1))
        mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = torch.addcmul(x, self.projection(mixed.transpose(1, 2).flatten(2)), parts[2])
        return torch.addcmul(x, self.mlp(modulated(x, *parts[3:5])), parts[5])


class DiT(nn.Module):
    """The launcher's default model for Fashion-MNIST."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.patches, self.output = nn.Linear(16, width), nn.Linear(width, 16)
        self.time = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        self.classes, self.modulation = nn.Embedding(11, width), nn.Linear(width, 2 * width)
        self.blocks = nn.ModuleList(DiTBlock(width, 4) for _ in range(4))
        self.register_buffer("positions", torch.randn(49, width))
        self.register_buffer("frequencies", torch.logspace(0, 2, 128))

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        data = functional.pixel_unshuffle(images.permute(0, 3, 1, 2) / 127.5 - 1, 4).flatten(2).mT
        noise, times = torch.randn_like(data), torch.randn_like(data[:, 0, :1]).sigmoid()
        labels = torch.where(torch.rand_like(times[:, 0]) < 0.1, 10, labels)
        angles = times * self.frequencies
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1))
        condition = functional.silu(time + self.classes(labels))
        x = self.patches(torch.lerp(noise, data, times[:, None])) + self.positions
        for block in self.blocks:
            x = block(x, condition)
        x = modulated(x, *self.modulation(condition)[:, None].chunk(2, 2))
        return functional.mse_loss(self.output(x), data - noise)
