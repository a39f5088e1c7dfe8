"""TIFFs with any bands and pages, and one scale for a whole data set."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile

import launcher
from launcher import InputError
from launcher.config.schema import DatasetSettings, MaskDataset
from launcher.dataflows import questions
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.probe import probed_decoding, with_decoding
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import LABEL, MASK
from launcher.dataflows.formats.images import decode, read_header
from launcher.dataflows.formats.samples import Decoding
from tests.harness.layouts import put
from tests.support import picture, save_image, sets, tiny_config

BANDS = np.random.default_rng(0).integers(0, 256, (20, 18, 13), np.uint8)
PLANAR = {"planarconfig": "separate"}
GREY = {"photometric": "minisblack"}


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def first(array):
    return np.moveaxis(array, 2, 0)


def pixels(path="data", **keys):
    dataset = DatasetSettings(path=path, train_val_split=0, prevent_leaks=False, **keys)
    splits = load_dataset(dataset, LABEL, Purpose.TRAIN).splits
    decoding = probed_decoding(splits, Decoding.of(dataset))
    decoded = [with_decoding(split, decoding) for split in splits]
    return [split.image(index) for split in decoded for index in range(len(split))]


@pytest.mark.parametrize(
    ("count", "write"),
    [
        (3, lambda x: tiff(first(x * np.uint16(257)), photometric="rgb", **PLANAR)),
        (3, lambda x: tiff(x / 255, photometric="rgb", compression="lzw", byteorder=">")),
        (3, lambda x: tiff(first(x / 255).astype(np.float16), photometric="rgb", **PLANAR)),
        (1, lambda x: tiff(x[..., 0] * np.uint32(257), tile=(16, 16), bigtiff=True)),
        (2, lambda x: tiff(x, planarconfig="contig", **GREY)),
        (4, lambda x: tiff(x, photometric="rgb", extrasamples=["unspecified"])),
        (13, lambda x: tiff(first(x), compression="zstd", **PLANAR, **GREY)),
        (13, tiff),  # a page for each row
        (5, lambda x: tiff(first(x))),
        (3, lambda x: tiff(first(x), imagej=True, metadata={"axes": "CYX"})),
        (6, lambda x: tiff(first(x), ome=True, metadata={"axes": "CYX"})),
    ],
)
def test_every_band_comes_back_however_it_is_stored(count, write):
    content = write(BANDS[..., :count])
    assert np.array_equal(decode(content, ""), BANDS[..., :count])
    assert read_header(io.BytesIO(content), "")[:3] == (20, 18, count)
    picked = decode(content, "", Decoding(bands=(count - 1, 0)))
    assert np.array_equal(picked, BANDS[..., [count - 1, 0]])


def test_a_thumbnail_is_no_band():
    with tifffile.TiffWriter("a.tif") as file:
        file.write(BANDS[..., 0])
        file.write(BANDS[::2, ::2, 1], subfiletype=1)
    assert np.array_equal(decode(Path("a.tif").read_bytes(), ""), BANDS[..., :1])


@pytest.mark.parametrize(("kind", "red"), [("unassalpha", 214), ("assocalpha", 254)])
def test_a_band_that_the_file_calls_alpha_is_refused_unless_a_run_has_begun_with_it(kind, red, cli):
    stored = np.full((4, 4, 4), (50, 0, 0, 51), np.uint8)
    put("data/a.tif", tiff(stored, photometric="rgb", extrasamples=[kind]))
    with questions.settled(True):
        assert pixels()[0][0, 0].tolist() == [red, 204, 204]
    assert "dataset.bands to [0, 1, 2, 3]" in cli("check-data", "data", status=2).err
    assert np.array_equal(pixels(bands=[0, 1, 2, 3])[0], stored)


def test_missing_and_differing_bands_are_refused_by_name():
    put("data/a.tif", tiff(first(BANDS[..., :5])))
    with pytest.raises(InputError, match="band 5, but .*a.tif has only the bands 0 to 4"):
        pixels(bands=[5])
    save_image("data/b.png")
    with pytest.raises(InputError, match="a.tif has 5 bands, but .*b.png has 3"):
        pixels()


@pytest.mark.parametrize(
    ("values", "keys", "expected"),
    [
        ([1.08, 0.2, -0.03, np.nan], {}, [255, 51, 0, 0]),
        ([263.0, 1.0, 0.2, 9.0], {}, [255, 1, 0, 9]),
        ([4000.0, 200.0], {}, [249, 12]),
        ([-1.0, 0.2, 1.0], {"pixel_range": [-1, 1]}, [0, 153, 255]),
        (np.int16([-2000, -100, 3000]), {"pixel_range": [-200, 300]}, [0, 51, 255]),
        (np.uint16([4095, 255]), {}, [255, 16]),
        (np.uint16([4095, 255]), {"bit_depth": 10}, [255, 64]),
    ],
)
def test_one_scale_holds_for_all_files_and_for_all_arrays(values, keys, expected):
    images = np.array(values)[:, None, None].repeat(4, 1).repeat(4, 2)
    for number, image in enumerate(images):
        put(f"data/{'val' if number else 'train'}/{number}.tif", tiff(image))
    np.savez("data.npz", x_train=images[:1], x_val=images[1:])
    for path in ("data", "data.npz"):
        assert [image[0, 0, 0] for image in pixels(path, **keys)] == expected


def test_the_scale_of_arrays_is_kept_for_other_data():
    np.savez("bright.npz", images=np.full((1, 4, 4), 4000, np.uint16))
    np.savez("dim.npz", images=np.full((2, 4, 4), 800, np.uint16))
    splits = load_dataset(DatasetSettings(path="bright.npz"), LABEL, Purpose.TRAIN).splits
    depth = probed_decoding(splits, Decoding()).bit_depth
    assert (depth, pixels("dim.npz", bit_depth=depth)[0].max()) == (12, 50)
    assert pixels("dim.npz", pixel_range=[0, 1])[0].max() == 199  # which is a range for floats


def test_the_value_for_no_data_is_black_and_sets_no_scale():
    put("data/a.tif", tiff(np.uint16([[1023, 65535]]), extratags=[(42113, "s", 0, "65535", True)]))
    assert pixels()[0].ravel().tolist() == [255, 0]


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_noise_below_zero_is_black_but_negative_data_names_the_key(dtype):
    put("data/ct.tif", tiff(np.array([[-20, 4095]], dtype)))
    assert pixels()[0].ravel().tolist() == [0, 255]
    put("data/ct.tif", tiff(np.array([[-1000, 4095]], dtype)))
    with pytest.raises(InputError, match="ct.tif.*dataset.pixel_range"):
        pixels()


def test_each_slice_is_an_example_with_its_own_mask_and_a_volume_stays_on_one_side():
    for volume in range(4):
        stack = np.arange(10, dtype=np.uint16).reshape(5, 2, 1, 1) + np.full((6, 6), 10 * volume)
        axes = {"imagej": True, "metadata": {"axes": "ZCYX"}}
        put(f"data/images/{volume}.tif", tiff(stack.astype(np.uint8), **axes))
        put(f"data/masks/{volume}.tif", tiff(stack[:, 0], compression="zlib", **GREY))
    data = load_dataset(MaskDataset(path="data", train_val_split=0.25), MASK, Purpose.TRAIN)
    assert (len(data.train), len(data.val)) == (15, 5)
    seen = []
    for split in data.splits:
        for index, row in enumerate(split.rows):
            value = split.image_source.annotation(row).values[0, 0]
            assert split.image(index)[0, 0].tolist() == [value, value + 1]
            seen.append(value)
    assert sorted(seen) == list(range(0, 40, 2))
    assert len({value // 10 for value in seen[15:]}) == 1


def test_a_stack_with_one_mask_is_refused():
    put("data/images/a.tif", tiff(first(BANDS), imagej=True, metadata={"axes": "ZYX"}))
    save_image("data/masks/a.png", BANDS[..., 0])
    with pytest.raises(InputError, match="a.tif has 13 slices, but its mask .* has 1"):
        load_dataset(MaskDataset(path="data"), MASK, Purpose.TRAIN)


def test_unnamed_pages_follow_the_key():
    put("data/a.tif", tiff(first(BANDS)))
    assert [image.shape for image in pixels()] == [(20, 18, 13)]
    assert np.array_equal(np.dstack(pixels(tiff_pages="slices")), BANDS)


def test_five_bands_train_resume_and_predict(cli, resumes_exactly):
    for number in range(8):
        bands = np.dstack([picture(number, (40, 40)), picture(9, (40, 40))])[..., :5] / 250
        put(f"data/images/{number}.tif", tiff(first(bands), **PLANAR, **GREY))
        save_image(f"data/masks/{number}.png", np.uint8(bands[..., 4] > 0.5))
    config = tiny_config("segmentation", trainer={"max_epochs": 1, "batch_size": 2})
    resumes_exactly("segmentation", 2, config=config, data="data")
    assert json.loads(Path("run/config.json").read_text())["model"]["image_shape"] == [32, 32, 5]
    assert launcher.load("run").inputs["image"][1][3] == 5
    cli("predict", "run", "data/images/0.tif")
    assert Path("predictions/0-overlay.png").exists()
    refused = cli("eval", "run", *sets("dataset.bands=[0,1]"), status=2)
    assert "2 bands, but the model takes 5" in refused.err
