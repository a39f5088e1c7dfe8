"""Slides give the objects of the whole image, and videos the results of their frames."""

import csv
import json
import signal
import struct
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from skimage.measure import points_in_poly

import launcher
from launcher.dataflows.box_results import Detections
from launcher.dataflows.formats import slides
from launcher.dataflows.formats.samples import Decoding
from launcher.dataflows.masks import from_distances
from launcher.inference import tiling, video
from tests.support import sets, tiny_config

TILES = sets("model.tile_size=64")


def blobs(size, seed=0, smoothness=3):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=size), smoothness)
    return noise / noise.std()


def scene(size=(200, 330)):
    planes = [blobs(size, seed) for seed in range(3)]
    return (
        np.where(planes[0][..., None] > 0.7, 128 + 60 * np.dstack(planes), 20)
        .clip(0, 255)
        .astype(np.uint8)
    )


def write_slide(path, pixels, description="Aperio Image Library|AppMag = 40|MPP = 0.25"):
    """Two levels, as an SVS file has them."""
    options = {"tile": (64, 64), "compression": "zlib", "metadata": None, "photometric": "rgb"}
    with tifffile.TiffWriter(path) as file:
        file.write(pixels, description=description, **options)
        file.write(pixels[::16, ::16], description="Aperio thumbnail", metadata=None)
        file.write(pixels[::4, ::4], description="Aperio level", **options)
    return path


def objects(ids):
    """Each instance's pixels, whatever its number."""
    found = ndimage.value_indices(ids, ignore_value=0).values()
    return sorted(np.ravel_multi_index(where, ids.shape).tolist() for where in found)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def hovernet(tmp_path_factory):
    """One that has learnt enough to find some objects."""
    folder = tmp_path_factory.mktemp("hovernet") / "run"
    sections = {
        "trainer": {"steps_per_epoch": 150, "max_epochs": 1},
        "model": {"learning_rate": 0.01},
    }
    launcher.run("hovernet", config=tiny_config("hovernet", **sections), dir=folder)
    return folder


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(16, 90), st.sampled_from([-0.3, 0.3, 1.0]))
def test_instances_in_tiles_are_those_of_the_whole_image(seed, side, level):
    field = blobs((150, 170), seed)
    outputs = {"foreground": field > level, "distances": field[..., None] - level}
    grid = tiling.Grid(field.shape, (side, side))

    def segment(own):
        return from_distances(own["foreground"], own["distances"], 10), None

    def of_cell(number):
        return {name: each[grid.window(number)] for name, each in outputs.items()}

    found = []
    for number in range(len(grid)):
        for (rows, columns), pixels, _ in tiling.instances_of_cell(grid, number, of_cell, segment):
            y, x = np.nonzero(pixels)
            found.append(((y + rows.start) * 170 + x + columns.start).tolist())
    assert sorted(found) == objects(segment(outputs)[0])


@settings(max_examples=40)
@given(st.integers(0, 1000), st.integers(40, 400), st.integers(40, 400))
def test_a_detector_that_sees_what_is_in_its_tile_finds_each_object_once_and_whole(
    seed, height, width
):
    rng, tiles = np.random.default_rng(seed), tiling.OverlappingTiles((height, width), (96, 96))
    sides = rng.uniform(8, 38, (60, 2))
    corners = rng.uniform(0, 1, (60, 2)) * ((width, height) - sides)
    truth = np.hstack([corners, corners + sides])

    def seen(number):
        rows, columns = tiles.window(number)
        boxes = truth + rng.uniform(-0.4, 0.4, truth.shape) - [columns.start, rows.start] * 2
        boxes = boxes.clip(0, tiling.size_of((rows, columns))[::-1] * 2)
        found = Detections(boxes, rng.random(60), np.arange(60))
        return tiles.owned(number, found.take((boxes[:, 2:] > boxes[:, :2]).all(axis=1)))

    found = Detections.joined(list(tiles.merged(map(seen, range(len(tiles))))))
    assert sorted(found.classes) == list(range(60))
    assert np.abs(found.boxes - truth[found.classes]).max() <= 0.4


def test_a_slides_mask_and_outlines_are_the_whole_images_after_any_stop(
    cli, hovernet, stop_at_part
):
    Image.fromarray(pixels := scene()).save("whole.png")
    command = ["predict", hovernet, "whole.png", write_slide("slide.svs", pixels), *TILES, "--out"]
    cli(*command, "out")
    ids = tifffile.imread("out/slide-mask.tif")
    assert ids.max() > 20 and objects(ids) == objects(np.asarray(Image.open("out/whole-mask.png")))
    features = json.loads(Path("out/slide-objects.geojson").read_text())["features"]
    assert [x["properties"]["measurements"]["id"] for x in features] == [*range(1, ids.max() + 1)]
    centres = np.indices(ids.shape)[::-1].reshape(2, -1).T + 0.5
    for number, feature in list(enumerate(features, 1))[::5]:
        inside = (
            sum(points_in_poly(centres, ring) for ring in feature["geometry"]["coordinates"]) % 2
        )
        assert np.array_equal(inside.reshape(ids.shape), ids == number)

    for part in (5, 14):
        stop_at_part(part)
        cli(*command, "again", status=128 + signal.SIGTERM)
    original = Path("slide.svs").read_bytes()
    Path("slide.svs").write_bytes(original.replace(b"AppMag = 40", b"AppMag = 20"))
    assert "slide.svs has changed" in cli(*command, "again", status=2).err
    Path("slide.svs").write_bytes(original)
    cli(*command, "again")
    assert contents("again") == contents("out")


def test_empty_tiles_are_skipped_and_get_the_class_of_their_colour(cli, trained, monkeypatch):
    from launcher.models.base.predictor import Predictor

    pixels, computed, original = np.full((640, 640, 3), 240, np.uint8), [], Predictor.map
    pixels[:100, :100] = scene((100, 100))
    Image.fromarray(pixels).save("whole.png")
    cli("predict", trained("segmentation"), "whole.png", "--out", "out")
    monkeypatch.setattr(
        Predictor, "map", lambda x, batches: original(x, (computed.append(b) or b for b in batches))
    )
    cli(
        "predict", trained("segmentation"), write_slide("slide.svs", pixels), *TILES, "--out", "out"
    )
    assert sum(len(numbers) for numbers, _ in computed) == 4 + 1  # and one picture of that colour
    mask, whole = (
        tifffile.imread("out/slide-mask.tif"),
        np.asarray(Image.open("out/whole-mask.png")),
    )
    assert np.array_equal(mask[:128, :128], whole[:128, :128])
    assert (mask[128:] == whole[320, 320]).all()


def test_a_level_or_micrometres_choose_the_scale(cli, hovernet):
    path = Path(write_slide("slide.svs", pixels := scene((512, 640))))
    whole = (slice(0, 256), slice(0, 320))
    with slides.opened(path, Decoding(), None, 1.0) as slide:
        assert np.array_equal(slide.region(whole), pixels[::4, ::4]) and slide.mpp == 1
    with slides.opened(path, Decoding(), None, 0.5) as slide:
        halved = np.asarray(Image.fromarray(pixels).resize((320, 256), Image.Resampling.BILINEAR))
        assert np.array_equal(slide.region(whole), halved)
        assert np.array_equal(slide.region((slice(30, 99), slice(7, 320))), halved[30:99, 7:])
    cli("predict", hovernet, path, "--mpp", 0.5, "--out", "out")
    ids = tifffile.imread("out/slide-mask.tif")
    first = json.loads(Path("out/slide-objects.geojson").read_text())["features"][0]
    y, x = np.nonzero(ids == 1)
    assert np.max(first["geometry"]["coordinates"][0], 0).tolist() == [
        2 * x.max() + 2,
        2 * y.max() + 2,
    ]
    assert (
        "the last of slide.svs is 1" in cli("predict", hovernet, path, "--level", 2, status=2).err
    )
    tifffile.imwrite("plain.tif", pixels, tile=(64, 64), resolution=(300, 300))
    assert "Use --level" in cli("predict", hovernet, "plain.tif", "--mpp", 1, status=2).err


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImageWidth": 1 << 21, "ImageLength": 256}, "past the limit of"),
        ({"ImageWidth": 1 << 19, "ImageLength": 1 << 19}, "past the limit of"),
        ({"ImageWidth": 30_000, "ImageLength": 30_000}, "fewer tiles than its size needs"),
        (
            dict.fromkeys(["ImageWidth", "ImageLength", "TileWidth", "TileLength"], 32_768),
            "stored tile",
        ),
    ],
)
def test_a_slide_that_claims_too_much_is_refused_before_any_tile(cli, hovernet, tags, message):
    tifffile.imwrite("huge.tif", scene((64, 64)), tile=(64, 64), compression="zlib", metadata=None)
    with tifffile.TiffFile("huge.tif") as file, Path("huge.tif").open("r+b") as raw:
        for name, value in tags.items():
            raw.seek(file.pages[0].tags[name].valueoffset)
            raw.write(struct.pack("<I", value))
    assert message in cli("predict", hovernet, "huge.tif", "--out", "out", status=2).err
    assert not list(Path().glob("out/*"))


@pytest.mark.parametrize("name", ["instances", "pose"])
def test_a_slides_detections_are_those_of_the_image_in_tiles(cli, trained, name):
    Image.fromarray(pixels := scene((70, 90))).save("whole.png")
    inputs = ["whole.png", write_slide("slide.svs", pixels), "--tile", 32]
    cli("predict", trained(name), *inputs, *sets("model.score_threshold=0"), "--out", "out")
    with Path("out/detections.csv").open() as file:
        scores = [float(row["score"]) for row in csv.DictReader(file)]
    features = json.loads(Path("out/slide-objects.geojson").read_text())["features"]
    own = [each["properties"]["measurements"]["score"] for each in features]
    assert scores and sorted(own) == pytest.approx(sorted(scores), abs=2e-4)
    assert Path("out/slide-mask.tif").exists() == (name == "instances")
    assert "model of masks or boxes" in cli("predict", trained("vae"), "slide.svs", status=2).err


@pytest.mark.parametrize("name", ["hovernet", "segmentation", "detection"])
def test_a_damaged_tile_is_listed_and_the_rest_of_the_slide_is_done(cli, trained, name):
    with tifffile.TiffFile(write_slide("slide.svs", scene((64, 200)))) as file:
        offset = file.pages[0].dataoffsets[-1]
    with Path("slide.svs").open("r+b") as file:
        file.seek(offset)
        file.write(bytes(20))
    flags = TILES if name != "detection" else sets("model.score_threshold=0")
    message = cli("predict", trained(name), "slide.svs", *flags, "--out", "out", status=1).err
    assert "slide.svs: the tile at x" in message
    if name == "detection":
        assert json.loads(Path("out/slide-objects.geojson").read_text())["features"]
    else:
        assert tifffile.imread("out/slide-mask.tif").shape == (64, 200)


def test_a_slide_that_cannot_be_opened_for_a_while_keeps_its_progress(
    cli, hovernet, stop_at_part, monkeypatch
):
    command = ["predict", hovernet, write_slide("slide.svs", scene()), *TILES, "--out", "out"]
    stop_at_part(3)
    cli(*command, status=128 + signal.SIGTERM)

    def away(*_, **__):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patched:
        patched.setattr(tifffile, "TiffFile", away)
        assert "Input/output error" in cli(*command, status=2).err
    assert "Resuming" in cli(*command).err


def test_a_frame_and_an_image_never_share_a_file(cli, trained):
    Image.fromarray(scene((20, 20))).save("clip-000001.png")
    cli(
        "predict",
        trained("segmentation"),
        write_video("clip.mp4", 2),
        "clip-000001.png",
        "--out",
        "out",
    )
    assert Image.open("out/clip-000001-mask.png").size == (20, 20)
    assert Image.open("out/clip-video-000001-mask.png").size == (48, 34)


def write_video(path, count, codec="libx264", size=(34, 48)):
    """Its frames come at uneven times."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25)
        stream.height, stream.width = size
        stream.codec_context.time_base = Fraction(1, 1000)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(np.roll(scene(size), number, 1), "rgb24")
            frame.pts, frame.time_base = 40 * number + 10 * (number % 2), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def frames(path):
    with av.open(path) as container:
        return [(x.time, x.to_ndarray(format="rgb24")) for x in container.decode(video=0)]


@pytest.mark.parametrize("name", ["detection", "segmentation", "resnet"])
def test_a_video_gives_its_frames_results_and_a_copy_after_any_stop(
    cli, trained, stop_at_part, monkeypatch, name
):
    monkeypatch.setattr(video, "SEGMENT_FRAMES", 8)
    clip = (
        write_video("clip.mkv", 20, "ffv1", (33, 47))
        if name == "resnet"
        else write_video("clip.mp4", 20)
    )
    command = ["predict", trained(name), clip, "--out"]
    cli(*command, "out")
    times, pictures = zip(*frames(clip))
    drawn = frames("out/clip-overlay.mp4")
    assert [time for time, _ in drawn] == pytest.approx(times) and drawn[0][1].shape == (34, 48, 3)
    alone = launcher.predict(
        trained(name), pictures[13], set=["model.score_threshold=0"] * (name == "detection")
    )[0]
    if name == "segmentation":
        assert np.array_equal(Image.open("out/clip-000013-mask.png"), alone["mask"])
    elif name == "resnet":
        assert f"{clip}#13,{alone['top1']}," in Path("out/clip-predictions.csv").read_text()
    else:
        results = json.loads(Path("out/clip-coco-results.json").read_text())
        scores = [each["score"] for each in results if each["file_name"] == f"{clip}#13"]
        assert scores and scores == pytest.approx(alone["scores"], abs=1e-5)
    stop_at_part(2)
    cli(*command, "again", status=128 + signal.SIGTERM)
    cli(*command, "again")
    assert contents("again") == contents("out")


@pytest.mark.parametrize(("extra", "module"), [("slides", "zarr"), ("video", "av")])
def test_a_missing_extra_is_named_before_any_work(extra, module, cli, hovernet, monkeypatch):
    given = write_slide("a.svs", scene()) if extra == "slides" else write_video("a.mp4", 3)
    monkeypatch.setitem(sys.modules, module, None)
    said = cli("predict", hovernet, given, "--out", "out", status=2).err
    assert f"pip install 'tensorpack-launcher[{extra}]'" in said
    assert not Path("out").exists()


def test_a_playlist_is_no_video_and_opens_no_other_file(cli, trained):
    write_video("clip.mp4", 3)
    Path("list.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    message = cli(
        "predict", trained("resnet"), "list.mp4", "clip.mp4", "--out", "out", status=1
    ).err
    assert "list.mp4: cannot be read" in message and Path("out/clip-overlay.mp4").exists()
