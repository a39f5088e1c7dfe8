"""The dataset formats whose images have boxes."""
