"""Examples of images with boxes, and their augmentation."""
