"""Sizes past which a file is refused before it can exhaust memory or time.

Each lies well above real use.
"""

CONFIG_BYTES = 1 << 20
CONFIG_DEPTH = 32
CONFIG_VALUES = 100_000  # counted after YAML aliases are expanded
IMAGE_PIXELS = 1 << 28
IMAGE_SAMPLES = 4 * IMAGE_PIXELS  # pixels times bands
ARRAY_BYTES = 32 << 30  # one array of an IDX, npy, npz, mat or safetensors file
SAMPLE_STEPS = 10_000  # of a diffusion model's solver
RECORD_BYTES = 256 << 20  # one TFRecord
TABLE_BYTES = 2 << 30
TABLE_ROWS = 1 << 27  # of one Parquet file
ROW_GROUP_BYTES = 2 << 30  # the images of one row group of a Parquet file
ARCHIVE_BYTES = 256 << 30  # that one .zip or compressed tar unpacks to
ARCHIVE_FILES = 1 << 22
SLIDE_PIXELS, SLIDE_SIDE = 1 << 36, 1 << 20  # of the level that is read
SLIDE_TILE_SAMPLES, SLIDE_BANDS = 1 << 26, 256  # of a tile or a strip, as it is stored
FRAME_PIXELS = 1 << 26  # of a video
