"""Where a split's images and masks are read from, by row."""
