"""The PyTorch scripts that a user would write: `TASK FOLDER SEED` prints the final score.

Each fine-tunes timm's ResNet-18 for ten epochs, with AdamW and a one-cycle schedule, and evaluates
once, at the end. The heads are narrow, as suits a CPU. No setting was searched for.
"""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import timm
import torch
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import datasets, ops, tv_tensors
from torchvision.io import decode_image
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, mask_rcnn
from torchvision.transforms import v2

from benchmarks.contestants import work
from benchmarks.contestants.pytorch_networks import double_conv

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EPOCHS, PYRAMID_WIDTH = 10, 64
NORMALISE = [
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
]


def resnet(**options: Any) -> Any:
    return timm.create_model(work.PUBLISHED_RESNET, pretrained=True, **options)


def on_device(images: torch.Tensor) -> torch.Tensor:
    return images.to(DEVICE, memory_format=torch.channels_last)


def fit(model: nn.Module, batches: DataLoader, loss_of: Callable[..., torch.Tensor]) -> None:
    model.to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, EPOCHS * len(batches))
    for _ in range(EPOCHS):
        for batch in batches:
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=work.BFLOAT16):
                loss = loss_of(*batch)
            loss.backward()
            optimizer.step()
            schedule.step()
    model.eval()
    torch.set_grad_enabled(False)


def flowers(folder: Path) -> float:
    """Return the top-1 error."""

    def photos(split: str, *steps: Any) -> datasets.ImageFolder:
        return datasets.ImageFolder(folder / split, v2.Compose([*steps, v2.ToImage(), *NORMALISE]))

    train = photos("train", v2.RandomResizedCrop(224), v2.RandomHorizontalFlip())
    val = photos("val", v2.Resize(256), v2.CenterCrop(224))
    model = resnet(num_classes=len(train.classes))
    batches = DataLoader(train, 16, shuffle=True, drop_last=True)
    fit(model, batches, lambda x, y: functional.cross_entropy(model(on_device(x)), y.to(DEVICE)))
    wrong = [model(on_device(x)).argmax(1).cpu() != y for x, y in DataLoader(val, 32)]
    return torch.cat(wrong).float().mean().item()


class UNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.encoder = resnet(features_only=True)
        widths = ((512 + 256, 128), (128 + 128, 64), (64 + 64, 32), (32 + 64, 32))
        self.joins = nn.ModuleList(double_conv(*pair) for pair in widths)
        self.head = nn.Conv2d(32, classes, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        *skips, x = self.encoder(images)
        for join, skip in zip(self.joins, reversed(skips)):
            x = join(torch.cat([functional.interpolate(x, skip.shape[2:]), skip], 1))
        return functional.interpolate(self.head(x), images.shape[2:], mode="bilinear")


class Transformed(torch.utils.data.Dataset):
    def __init__(self, examples: list[Any], *steps: Any) -> None:
        self.examples, self.transform = examples, v2.Compose(steps)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, number: int) -> Any:
        return self.transform(self.examples[number])


def camvid(folder: Path, classes: int = 11) -> float:
    """Return the mean IoU. The label after the last class marks unlabelled pixels."""

    def frames(split: str) -> list[tuple[torch.Tensor, tv_tensors.Mask]]:
        files = (sorted((folder / split / kind).iterdir()) for kind in ("images", "masks"))
        return [(decode_image(x), tv_tensors.Mask(decode_image(y)[0])) for x, y in zip(*files)]

    def loss_of(images: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        logits = model(on_device(images))
        return functional.cross_entropy(logits, masks.to(DEVICE).long(), ignore_index=classes)

    model, train = (
        UNet(classes),
        Transformed(frames("train"), v2.RandomHorizontalFlip(), *NORMALISE),
    )
    fit(model, DataLoader(train, 8, shuffle=True, drop_last=True), loss_of)
    counts = torch.zeros((classes + 1) * classes)
    for images, masks in DataLoader(Transformed(frames("val"), *NORMALISE), 8):
        pairs = masks.long() * classes + model(on_device(images)).argmax(1).cpu()
        counts += pairs.flatten().bincount(minlength=len(counts))
    confusion = counts.view(-1, classes)[:classes]
    hits = confusion.diag()
    return (hits / (confusion.sum(0) + confusion.sum(1) - hits)).mean().item()


class Pyramid(nn.Module):
    """Strides 8 to 32. The stem and the first group are frozen, as in torchvision's detectors."""

    out_channels = PYRAMID_WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.body = resnet(features_only=True, out_indices=(2, 3, 4))
        for frozen in (self.body.conv1, self.body.bn1, self.body.layer1):
            frozen.requires_grad_(False)
        self.pyramid = ops.FeaturePyramidNetwork([128, 256, 512], PYRAMID_WIDTH)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.pyramid(dict(zip("012", self.body(on_device(images)))))


def rcnn_options(classes: int, short_side: int) -> dict[str, Any]:
    anchors = detection.rpn.AnchorGenerator(((16, 32), (48, 64), (128, 256)), ((0.5, 1, 2),) * 3)
    return {
        "backbone": Pyramid(),
        "min_size": short_side,
        "rpn_anchor_generator": anchors,
        "rpn_pre_nms_top_n_train": 500,
        "rpn_post_nms_top_n_test": 300,
        "box_head": faster_rcnn.TwoMLPHead(PYRAMID_WIDTH * 7 * 7, 256),
        "box_predictor": faster_rcnn.FastRCNNPredictor(256, classes),
        "box_batch_size_per_image": 128,
    }


def fit_rcnn(model: nn.Module, train: Any, val: Any, truth: COCO, kind: str) -> float:
    """Return COCO's average precision of this kind."""

    def loss_of(images: Any, targets: Any) -> torch.Tensor:
        moved = [{key: value.to(DEVICE) for key, value in target.items()} for target in targets]
        return sum(model([image.to(DEVICE) for image in images], moved).values())

    fit(model, DataLoader(train, 4, shuffle=True, collate_fn=lambda x: tuple(zip(*x))), loss_of)
    results = []
    for image_id, (image, _) in zip(sorted(truth.imgs), val):
        (found,) = model([image.to(DEVICE)])
        boxes = ops.box_convert(found["boxes"], "xyxy", "xywh").tolist()
        for at, (label, score) in enumerate(zip(found["labels"].tolist(), found["scores"])):
            result = {"image_id": image_id, "category_id": label, "score": score.item()}
            if kind == "bbox":
                results.append(result | {"bbox": boxes[at]})
            else:
                mask = (found["masks"][at, 0] > 0.5).byte().cpu().numpy()
                results.append(result | {"segmentation": rle.encode(mask.copy("F"))})
    evaluation = COCOeval(truth, truth.loadRes(results), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def bccd(folder: Path) -> float:
    """Return the mAP of Faster R-CNN, on images of half their size."""
    names, corners = ["", "RBC", "WBC", "Platelets"], ("xmin", "ymin", "xmax", "ymax")

    def example(name: str) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        image = decode_image(folder / f"JPEGImages/{name}.jpg")
        objects = ElementTree.parse(folder / f"Annotations/{name}.xml").findall("object")
        boxes = torch.tensor(
            [[float(x.findtext(f"bndbox/{at}")) for at in corners] for x in objects]
        )
        boxes[:, :2] -= 1  # VOC counts from 1, and includes the last pixel.
        return image, {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[1:]),
            "labels": torch.tensor([names.index(x.findtext("name")) for x in objects]),
        }

    train, val = (
        list(map(example, (folder / f"ImageSets/Main/{split}.txt").read_text().split()))
        for split in ("train", "val")
    )
    objects = [
        {"image_id": number, "category_id": label, "bbox": box, "area": box[2] * box[3]}
        for number, (_, target) in enumerate(val)
        for label, box in zip(
            target["labels"].tolist(), ops.box_convert(target["boxes"], "xyxy", "xywh").tolist()
        )
    ]
    truth = COCO()
    truth.dataset = {
        "images": [{"id": number} for number in range(len(val))],
        "categories": [{"id": label} for label in range(1, len(names))],
        "annotations": [x | {"id": number, "iscrowd": 0} for number, x in enumerate(objects, 1)],
    }
    truth.createIndex()
    model = detection.FasterRCNN(**rcnn_options(len(names), 240))
    flipped = Transformed(train, v2.RandomHorizontalFlip(), NORMALISE[0])
    return fit_rcnn(model, flipped, Transformed(val, NORMALISE[0]), truth, "bbox")


def facades(folder: Path) -> float:
    """Return the mask mAP of Mask R-CNN."""

    def photos(split: str, *steps: Any) -> datasets.CocoDetection:
        transforms = v2.Compose([v2.ToImage(), *steps, NORMALISE[0]])
        file = folder / split / "_annotations.coco.json"
        return datasets.CocoDetection(folder / split, file, transforms=transforms)

    train, val = (
        photos("train", v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()),
        photos("valid"),
    )
    classes, keys = len(train.coco.cats), ("boxes", "labels", "masks")
    model = detection.MaskRCNN(
        **rcnn_options(classes, 384),
        mask_head=mask_rcnn.MaskRCNNHeads(PYRAMID_WIDTH, [PYRAMID_WIDTH] * 2, 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(PYRAMID_WIDTH, PYRAMID_WIDTH, classes),
    )
    with_objects = [at for at, image in enumerate(train.ids) if train.coco.imgToAnns[image]]
    wrapped = torch.utils.data.Subset(
        datasets.wrap_dataset_for_transforms_v2(train, keys), with_objects
    )
    return fit_rcnn(model, wrapped, val, val.coco, "segm")


if __name__ == "__main__":
    task, data, seed = sys.argv[1:]
    torch.manual_seed(int(seed))
    with contextlib.redirect_stdout(sys.stderr):
        final = {x.__name__: x for x in (flowers, camvid, bccd, facades)}[task](Path(data))
    print(final)
