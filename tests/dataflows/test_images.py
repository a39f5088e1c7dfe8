import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from launcher.core.arrays import generator
from launcher.dataflows.augmentation import Colour, RandomResizedCrop
from launcher.dataflows.datasets.probe import index_inputs, probed_decoding, with_decoding
from launcher.dataflows.formats.images import UnreadableImage, decode, read_header
from launcher.dataflows.formats.samples import Decoding
from tests.support import picture, save_image


def encoded(image, format, **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, format, **options
    )
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def test_every_png_of_the_suite_decodes_as_pypng_does(public_data):
    import png

    files = sorted((public_data / "pngsuite").glob("*.png"))
    assert len(files) == 161
    for path in files:
        reader = png.Reader(bytes=path.read_bytes())
        reader.preamble()
        reader.sbit = None  # the stored samples, not the significant bits
        width, height, rows, info = reader.asDirect()
        samples = np.vstack(list(rows)).reshape(height, width, -1) / (2 ** info["bitdepth"] - 1)
        colour, alpha = (samples[..., :-1], samples[..., -1:]) if info["alpha"] else (samples, 1)
        expected = 255 * (colour * alpha + 1 - alpha)
        found = decode(path.read_bytes(), path.name, Decoding(16))
        assert found.shape == expected.shape, path.name
        assert np.abs(found - expected).max() <= (1 if info["alpha"] else 0.5), path.name


def test_the_four_orientations_of_one_scene_come_out_upright(public_data):
    first, *others = (
        decode(path.read_bytes(), "")
        for path in sorted((public_data / "exif-orientation").glob("*.jpg"))
    )
    assert len(others) == 3
    for image in others:
        assert image.shape == first.shape == (1200, 1800, 3)
        assert np.abs(image.astype(int) - first).mean() < 8


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_exif_orientation_is_applied_once(orientation, format):
    stored = picture(0, (4, 6))
    expected = np.asarray(
        ImageOps.exif_transpose(
            Image.open(io.BytesIO(encoded(stored, "PNG", exif=turned(orientation))))
        )
    )
    content = encoded(stored, format, exif=turned(orientation), lossless=True)
    assert np.array_equal(decode(content, ""), expected)
    assert read_header(io.BytesIO(content), "")[:2] == expected.shape[:2]


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("CMYK", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("CMYK", "TIFF", {}),
        ("P", "GIF", {}),
        ("RGBA", "WEBP", {}),
        ("RGB", "BMP", {}),
    ],
)
def test_red_is_red_in_every_format_whatever_the_name(mode, format, options):
    content = encoded(Image.new("RGB", (8, 8), "red").convert(mode), format, **options)
    assert np.abs(decode(content, "wrong.PNG").astype(int) - [255, 0, 0]).max() <= 3


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_twelve_bits_in_sixteen_are_scaled_alike_in_bright_and_dim_images(
    channels, suffix, tmp_path
):
    for name, value in (("bright", 4095), ("dim", 200)):
        pixels = np.full((4, 4, channels), value, np.uint16)
        pixels[..., 1:] = 0
        cv2.imwrite(name + suffix, pixels[..., ::-1])
    split = index_inputs([tmp_path])
    split = with_decoding(split, probed_decoding([split], Decoding()))
    assert [split.image(index)[0, 0].tolist() for index in (0, 1)] == [
        [value, 0, 0][:channels] for value in (255, 12)
    ]


def test_a_float_tiff_of_0_to_1_is_scaled_and_one_with_negative_values_refused():
    def tiff(value):
        file = io.BytesIO()
        tifffile.imwrite(file, np.full((4, 4), value, np.float32))
        return file.getvalue()

    assert decode(tiff(0.2), "").max() == 51
    with pytest.raises(UnreadableImage, match="ct.tif"):
        decode(tiff(-1000), "ct.tif")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF"])
def test_a_truncated_file_is_refused_by_name_in_training_too(format, tmp_path):
    content = encoded(picture(0, (64, 64)), format)
    (tmp_path / "cut.jpg").write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(UnreadableImage, match="cut.jpg"):
        RandomResizedCrop((8, 8, 3), 0.08, True, Colour())(
            index_inputs([tmp_path]), 0, generator(0)
        )


@pytest.mark.parametrize(("orientation", "mode"), [(1, "RGB"), (6, "RGB"), (1, "L"), (1, "CMYK")])
def test_a_crop_of_a_jpeg_is_that_of_the_whole_decoded_image(orientation, mode, tmp_path):
    smooth = Image.fromarray(picture(0, (5, 6))).resize((403, 301), Image.BICUBIC).convert(mode)
    jpeg = save_image("a.jpg", smooth, quality=95, exif=turned(orientation))
    save_image("b.png", decode(jpeg.read_bytes(), "").squeeze())
    split, crop = (
        index_inputs([tmp_path]),
        RandomResizedCrop((48, 48, 3), 0.08, True, Colour(0.4, 0.1)),
    )
    for seed in range(10):
        assert (
            np.abs(
                crop(split, 0, generator(seed))[0].astype(int) - crop(split, 1, generator(seed))[0]
            ).mean()
            < 4
        )
