"""Which files and folders belong to a data set, and which of them were not read."""
