"""Sizes past which a file is refused before it can exhaust memory or time.

Each lies well above real use.
"""

CONFIG_BYTES = 1 << 20
CONFIG_DEPTH = 32
CONFIG_VALUES = 100_000  # counted after YAML aliases are expanded
IMAGE_PIXELS = 1 << 28
IMAGE_SAMPLES = 4 * IMAGE_PIXELS  # pixels times bands
ARRAY_BYTES = 32 << 30  # one array of an IDX, npy, npz, mat or safetensors file
RECORD_BYTES = 256 << 20  # one TFRecord
TABLE_BYTES = 2 << 30
TABLE_ROWS = 1 << 27  # of one Parquet file
ROW_GROUP_BYTES = 2 << 30  # the images of one row group of a Parquet file
ARCHIVE_BYTES = 256 << 30  # that one .zip or compressed tar unpacks to
ARCHIVE_FILES = 1 << 22
