"""Print transformers' losses and matching for a COCO file's images, as one training batch.

With auxiliary_loss, its decoder feeds each layer's normalised output to the next layer, and so is
not the published network. The layers' outputs are therefore taken without that option.

Usage, with a Python that has transformers: python detr_oracle.py FILE.json IMAGES
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image
from transformers.loss.loss_for_object_detection import HungarianMatcher

NAME = "facebook/detr-resnet-50"


def main(file, folder):
    tree = json.loads(file.read_text())
    model = transformers.DetrForObjectDetection.from_pretrained(NAME, dropout=0.0)
    rows = [model.config.label2id[each["name"]] for each in tree["categories"]]
    head = model.class_labels_classifier
    head.weight.data, head.bias.data = head.weight[[*rows, -1]], head.bias[[*rows, -1]]
    model.config.num_labels = len(rows)

    images = [Image.open(folder / each["file_name"]) for each in tree["images"]]
    labels = [
        {
            "image_id": each["id"],
            "annotations": [a for a in tree["annotations"] if a["image_id"] == each["id"]],
        }
        for each in tree["images"]
    ]
    processor = transformers.AutoImageProcessor.from_pretrained(NAME, do_resize=False)
    batch = processor(images, labels, return_tensors="pt")
    decoder, states = model.model.decoder, []
    for layer in decoder.layers:
        layer.register_forward_hook(lambda _, __, state: states.append(state))
    outputs = model.train()(batch["pixel_values"])
    normed = decoder.layernorm(torch.stack(states))
    model.config.auxiliary_loss = True
    total, parts, layers = model.loss_function(
        *(outputs.logits, batch["labels"], "cpu", outputs.pred_boxes, model.config),
        *(head(normed), model.bbox_predictor(normed).sigmoid()),
    )

    matcher = HungarianMatcher(class_cost=1, bbox_cost=5, giou_cost=2)
    layers.append({"logits": outputs.logits, "pred_boxes": outputs.pred_boxes})
    queries = [
        [found[objects.argsort()].tolist() for found, objects in matcher(layer, batch["labels"])]
        for layer in layers
    ]
    losses = {
        ours: sum(x.item() for name, x in parts.items() if name.startswith(theirs))
        for ours, theirs in [
            ("class_loss", "loss_ce"),
            ("l1_loss", "loss_bbox"),
            ("box_loss", "loss_giou"),
        ]
    }
    print(json.dumps({"losses": losses | {"loss": total.item()}, "queries": queries}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
