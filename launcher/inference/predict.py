"""The command `predict`: running a model on images, slides and videos, or decoding codes."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import xxhash

from launcher.core import paths
from launcher.core.arrays import Array, digest
from launcher.core.bucket import Refusal
from launcher.core.errors import Failure, InputError, listing
from launcher.core.extras import require_extra
from launcher.core.objects import OBJECTS, as_requests
from launcher.core.threads import in_parallel
from launcher.dataflows.datasets import checksums
from launcher.dataflows.datasets.probe import as_trained_on
from launcher.dataflows.datasets.sources.file_index import FileSource, stamp_of
from launcher.dataflows.datasets.splits import Subset, checksum
from launcher.dataflows.fetching import fetched_ahead
from launcher.dataflows.formats import slides as slide_files
from launcher.dataflows.formats.arrays import read_npz
from launcher.dataflows.formats.images import UnreadableImage, encode_png, to_pixels
from launcher.dataflows.formats.samples import Decoding, StoredPixels, least_depth
from launcher.inference import slides, video
from launcher.inference.journal import Journal, Step
from launcher.inference.outputs import is_earlier_output
from launcher.inference.samples import sample_stem
from launcher.inference.tasks import TASKS, Boxes, DataSet, Features, Found, Item, Masks, Task
from launcher.inference.trained import Trained
from launcher.models.base.box_experiment import BoxExperiment
from launcher.models.base.capabilities import BLOCK, FeatureExtractor, Tokenizer
from launcher.models.base.code_experiment import CodeExperiment
from launcher.models.base.context import Frozen
from launcher.models.base.dataset_experiment import DatasetExperiment

_IMAGES = "images"  # the section of the journal
_MOST_NAMED = 5  # of one slide's faults
_RESULT = re.compile(r"-(overlay|mask|reconstruction|decoded)\.(png|tif)$")


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags of `predict`, each under its flag's name."""

    features: bool = False
    format: str | None = None
    tile: int | None = None
    level: int | None = None
    mpp: float | None = None


def task_of(trained: Trained, options: Options) -> Task:
    """Return what is to be computed, or raise `InputError` if the options do not fit the model."""
    model, name = trained.model, type(trained.model).__name__
    if options.features and not isinstance(model, FeatureExtractor):
        raise InputError(f"--features: {name} has no vector for an image. Use classifier.")
    if not isinstance(model, DatasetExperiment):
        raise InputError(f"{name} does not predict from images.")
    for flag, is_given in (("--format coco", options.format), ("--tile", options.tile)):
        if is_given and (options.features or not isinstance(model, BoxExperiment)):
            raise InputError(f"{flag}: is for detections, and {name} gives none. Leave it out.")
    tile = 32 if options.tile is None else options.tile
    if options.format not in (None, "coco") or not isinstance(tile, int) or tile < 32:
        raise InputError("--format should be coco, and --tile a whole number of at least 32.")
    if options.level is not None and (options.level < 0 or options.mpp is not None):
        raise InputError("--level should be 0 or more, and cannot go with --mpp.")
    if options.mpp is not None and not 0 < options.mpp < np.inf:
        raise InputError(f"--mpp {options.mpp}: should be micrometres a pixel, above 0.")
    OBJECTS.limit_cache(model.config.dataset.cache_gb)
    kind = Features if options.features else DataSet if options.format else TASKS[model.predicts]
    task = kind(trained)
    if isinstance(task, Boxes):
        task.tile = options.tile
    return task


def predict_files(trained: Trained, inputs: Subset, out: Path, options: Options) -> None:
    """Write a model's results for `inputs` into the folder `out`, or go on doing so.

    Raises:
        Failure: Some inputs cannot be read. The results of all others are written.
    """
    task, source = task_of(trained, options), inputs.image_source
    assert isinstance(source, FileSource)
    names = _without_outputs(dict(enumerate(source.names())), out, options)
    apart = _slides_and_videos(task, names, options)
    images = Subset.whole(source.select(sorted(names.keys() - apart)), None)
    images = as_trained_on(images, task.model.config) if len(images) else images
    every_name = [*map(images.name, range(len(images))), *(names[row] for row in apart)]
    stems = _stems_of(every_name)
    job = trained.job(options) | {"the input": digest(*names.values(), source.sizes[list(names)])}
    with Journal(out, trained.outputs("--out", names.values()), job) as journal:
        files = _ImageFiles(task, images, stems)
        others = dict(zip(stems[len(images) :], map(paths.as_path, every_name[len(images) :])))
        files.check_unchanged(journal)
        planned, unusable = list(files.planned()), {}
        for stem, path in others.items():
            _check_unchanged(journal, stem, path)
            try:
                with _opened(task, path, stem, options) as work:
                    planned += (f"{stem}-{ending}" for ending in work.writers())
            except InputError as error:
                if journal.done[f"work/{stem}"]:  # It has opened before, so its progress must stay.
                    raise
                unusable[stem] = _fault(str(path), error)
        journal.begin(planned)
        faults = files.run(journal) if len(images) else []
        for stem, path in others.items():
            fault = unusable.get(stem) or _run_apart(journal, task, path, stem, options)
            faults += [fault] if fault else []
        written = journal.written
    for name in written:
        print(out / name)
    if faults and not written and len(faults) == len(every_name):
        raise InputError(faults[0] + listing(faults[1:]))
    if faults:
        raise Failure(
            f"{len(faults):,} of {len(every_name):,} inputs could not be read, or not all of "
            f"them. All other results are in {out}.{listing(faults, len(faults))}"
        )


def predict_in_memory(task: Task, inputs: Sequence[Subset | Array]) -> list[dict[str, Any]]:
    """Return the result for each image of some files, and for each array."""
    config = task.model.config
    arrays = [each for each in inputs if not isinstance(each, Subset)]
    decoding = _with_one_scale(arrays, Decoding.of(config.dataset))

    def items_of(number: int, given: Subset | Array) -> Iterable[Item]:
        if not isinstance(given, Subset):
            channels = config.model.image_shape[2]
            return [task.item("", "", _pixels(given, f"input {number}", decoding, channels))]
        for name in map(given.name, range(len(given))):
            if name.lower().endswith((*video.SUFFIXES, ".svs")):
                raise InputError(f"{name}: the results of a slide or a video are files. Give out.")
        own = as_trained_on(given, config)
        ready = fetched_ahead(range(len(own)), own.fetches)
        return in_parallel(lambda at: task.item(own.name(at), "", own.image(at)), ready)

    items = itertools.chain.from_iterable(itertools.starmap(items_of, enumerate(inputs)))
    found = itertools.chain.from_iterable(task.results(items))
    return [({"file": x.name} if x.name else {}) | task.plain(x, result) for x, result in found]


def _with_one_scale(arrays: list[Array], decoding: Decoding) -> Decoding:
    """Return the run's decoding, with the scale of all arrays together where it gives none."""
    for number, array in enumerate(arrays):
        if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "uif":
            raise InputError(
                f"input {number}: is {array.dtype} of shape {list(array.shape)}. Give numbers of "
                "the shape [height, width] or [height, width, channels]."
            )
    floats = [array for array in arrays if array.dtype.kind == "f"]
    if floats and not decoding.pixel_range:
        low, high = min(map(np.nanmin, floats)), max(map(np.nanmax, floats))
        if low < 0 or high > 255:
            raise InputError(
                f"The arrays have floats of {low:g} to {high:g}. Give pixels of 0 to 1 or of 0 to "
                "255, without normalising them, or set dataset.pixel_range."
            )
        decoding = dataclasses.replace(decoding, pixel_range=(0, 1 if high <= 1 else 255))
    deep = [array for array in arrays if array.dtype.kind != "f" and array.dtype != np.uint8]
    if deep and not (decoding.bit_depth or decoding.range_of_whole_numbers):
        try:
            decoding = dataclasses.replace(decoding, bit_depth=max(map(least_depth, deep)))
        except ValueError as error:
            raise InputError(f"An array: {error}.") from error
    return decoding


def _pixels(array: Array, name: str, decoding: Decoding, channels: int) -> Array:
    samples = StoredPixels(bands := np.atleast_3d(array))
    if bands.shape[2] in (2, 4) and bands.shape[2] != channels and bands.dtype == np.uint8:
        samples = StoredPixels(bands[..., :-1], bands[..., -1:])
    return to_pixels(decoding.chosen(samples, name), name, decoding)


class _ImageFiles:
    """The work on ordinary images. Each step is a batch."""

    def __init__(self, task: Task, inputs: Subset, stems: list[str]) -> None:
        self._task, self._inputs, self._stems = task, inputs, stems[: len(inputs)]
        self._source = inputs.image_source
        self._listed = self._source.listed_checksums(inputs.rows)
        self._version = self._source.version() or ""
        self._suffixes: list[str | None] = [None] * len(inputs)  # of the files that are copied
        if isinstance(task, DataSet):
            # Not every tool would turn an image as its EXIF asks, or find a TIFF's page.
            for at, header in enumerate(self._source.headers(inputs.rows.tolist())):
                if header and header.orientation == 1 and paths.is_file(name := inputs.name(at)):
                    self._suffixes[at] = PurePath(name).suffix

    def planned(self) -> Iterator[str]:
        """Yield the names of the files to come."""
        task = self._task
        for stem, suffix in zip(self._stems, self._suffixes):
            yield from (f"{stem}-{ending}" for ending in (*task.endings, task.picture) if ending)
            yield from [task.name_of(stem, suffix)] if isinstance(task, DataSet) else ()
        yield from task.writers() if self._stems else ()

    def check_unchanged(self, journal: Journal) -> None:
        """Compare the images that are done. They are read again only if one has been touched."""
        done = [
            (at, own)
            for record in journal.records(_IMAGES)
            if "checksums" in record and not (self._version and record["version"] == self._version)
            for at, own in enumerate(record["checksums"].tolist(), int(record["start"]))
        ]
        ready = fetched_ahead(
            (at for at, _ in done), lambda at: () if self._listed[at] else self._inputs.fetches(at)
        )
        for (at, own), found in zip(done, in_parallel(self._checksum, ready)):
            if own != found:
                raise journal.changed(self._inputs.name(at))

    def run(self, journal: Journal) -> list[str]:
        """Do what is left, and return why each unreadable file is so."""
        journal.run(_IMAGES, self._steps(journal.done[_IMAGES]), "images", len(self._inputs))
        faults = _faults(journal, _IMAGES)
        journal.finish(_IMAGES, self._task.writers() if len(faults) < len(self._inputs) else {})
        return faults

    def _steps(self, start: int) -> Iterator[Step]:
        ready = fetched_ahead(range(start, len(self._inputs)), self._inputs.fetches)
        for batch in self._task.results(in_parallel(self._load, ready)):
            found: Found = [(item, result) for item, result in batch if result is not None]
            files = {k: x for own in in_parallel(self._files, found) for k, x in own.items()}
            sums, faults = zip(*(item.note for item, _ in batch))
            record = {"start": start, "version": self._version, "checksums": np.array(sums, "u8")}
            record |= {"faults": list(filter(None, faults))} if any(faults) else {}
            start += len(batch)
            yield Step(start, files, [record, self._task.record(found) if found else {}])

    def _load(self, at: int) -> Item:
        name, own, suffix = self._inputs.name(at), self._checksum(at), self._suffixes[at]
        try:
            item = self._task.item(name, self._stems[at], self._inputs.image(at))
            content = suffix is not None and self._source.encoded(int(self._inputs.rows[at]))
        except InputError as error:
            return Item(name, note=(own, _fault(name, error)))
        return item._replace(note=(own, ""), copy=(suffix or "", content) if content else None)

    def _checksum(self, at: int) -> int:
        try:
            return int(self._listed[at]) or checksum(
                self._source.content(int(self._inputs.rows[at]))
            )
        except UnreadableImage:
            return checksums.UNREADABLE

    def _files(self, found: tuple[Item, Any]) -> dict[str, bytes]:
        task, files = self._task, self._task.files(*found)
        if task.picture:
            files[f"{found[0].stem}-{task.picture}"] = encode_png(task.draw(*found))
        return files


def _slides_and_videos(task: Task, names: dict[int, str], options: Options) -> list[int]:
    """Return the rows of the inputs that are no ordinary images."""
    takes_slides = isinstance(task, Masks | Boxes) and not options.format
    has_scale = options.level is not None or options.mpp is not None

    def is_slide(row: int) -> bool:
        if has_scale or names[row].lower().endswith(".svs"):
            return True
        return takes_slides and slide_files.is_slide(paths.as_path(names[row]))

    tiffs = [row for row, name in names.items() if name.lower().endswith(slide_files.SUFFIXES)]
    found = list(itertools.compress(tiffs, as_requests(is_slide, tiffs)))
    if found and not takes_slides:
        raise InputError(
            f"{names[found[0]]}: a slide needs a model of masks or boxes, and no --format. Give "
            "patches of it."
        )
    if has_scale and not found:
        raise InputError("--level and --mpp are for slides, and no input is a TIFF or an SVS file.")
    if found:
        require_extra("slides", "zarr", names[found[0]])
    videos = [row for row, name in names.items() if name.lower().endswith(video.SUFFIXES)]
    if videos and options.format:
        raise InputError(f"{names[videos[0]]}: --format coco takes no video. Give its frames.")
    if videos:
        require_extra("video", "av", names[videos[0]])
    return found + videos


def _without_outputs(names: dict[int, str], out: Path, options: Options) -> dict[int, str]:
    """Leave out the command's own results, which a folder of inputs may hold."""
    real = functools.cache(lambda folder: paths.as_path(folder).resolve())
    out, folders = out.resolve(), {row: os.path.dirname(name) for row, name in names.items()}  # noqa: PTH120
    ours = {row for row in names if options.format and real(folders[row]) == out / "images"}
    near = [row for row in names if real(folders[row]) == out and _RESULT.search(names[row])]
    are_ours = as_requests(lambda row: is_earlier_output(paths.as_path(names[row])), near)
    ours.update(itertools.compress(near, are_ours))
    return {row: name for row, name in names.items() if row not in ours} or names


def _stems_of(names: list[str]) -> list[str]:
    """Return the start of each input's files. No frame of a video gets that of an image."""
    stems = [PurePath(name).stem for name in names]
    numbered = {re.sub(r"-[0-9]{6,}$", "/", stem).casefold() for stem in stems}
    return _distinct_stems(
        f"{stem}-video"
        if name.lower().endswith(video.SUFFIXES) and f"{stem.casefold()}/" in numbered
        else stem
        for name, stem in zip(names, stems)
    )


@contextlib.contextmanager
def _opened(task: Any, path: Path, stem: str, options: Options) -> Iterator[Any]:
    if path.suffix.lower() in video.SUFFIXES:
        with video.opened(task, path, stem) as work:
            yield work
        return
    decoding = Decoding.of(task.model.config.dataset)
    with slide_files.opened(path, decoding, options.level, options.mpp) as slide:
        yield (slides.Segmenter if isinstance(task, Masks) else slides.Detector)(task, slide)


def _run_apart(journal: Journal, task: Task, path: Path, stem: str, options: Options) -> str:
    """Do what is left of a slide or a video, and return a line about its faults, if it has any."""
    section, identity = f"work/{stem}", f"file/{stem}"
    try:
        with _opened(task, path, stem, options) as work:
            if not journal.done[identity]:
                record = {"stamp": stamp_of(str(path)), "checksum": _content_of(path)}
                journal.run(identity, [Step(1, records=[record])], "", 1)
            if section not in journal.finished:
                journal.run(
                    section, work.steps(journal.done[section]), path.name, len(work) or None
                )
            writers = work.writers()
            journal.finish(section, {f"{stem}-{ending}": writers[ending] for ending in writers})
    except UnreadableImage as error:
        if journal.done[section]:
            raise
        return _fault(str(path), error)
    faults = _faults(journal, section)
    more = f", and {len(faults) - _MOST_NAMED:,} more" * (len(faults) > _MOST_NAMED)
    return f"{path}: {'; '.join(faults[:_MOST_NAMED])}{more}" if faults else ""


def _check_unchanged(journal: Journal, stem: str, path: Path) -> None:
    for record in journal.records(f"file/{stem}"):
        is_touched = record["stamp"].tolist() != stamp_of(str(path))
        if is_touched and record["checksum"] != _content_of(path):
            raise journal.changed(str(path))


def _content_of(path: Path) -> str:
    """Return a digest of a large file, or an object's ETag."""
    if etag := paths.listed_md5(str(path)):
        return etag
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _fault(name: str, error: InputError) -> str:
    """Return the line about a bad input. A store that refuses is no fault of one input."""
    if isinstance(error, Refusal):
        raise error
    if isinstance(error, UnreadableImage):
        return f"{name}: cannot be read ({error.reason})"
    return str(error) if name in str(error) else f"{name}: {error}"


def _faults(journal: Journal, section: str) -> list[str]:
    return [str(fault) for record in journal.records(section) for fault in record.get("faults", ())]


def decode_codes(trained: Trained, path: Path, out: Path) -> None:
    """Write a PNG for each grid in the `codes` of an .npz."""
    model = trained.model
    tokenizer = (
        model.tokenizer if isinstance(model, CodeExperiment) else Frozen(model, trained.pretrained)
    )
    if not isinstance(tokenizer.model, Tokenizer):
        raise InputError(f"{path}: {type(model).__name__} has no codes to decode. Give it images.")
    arrays = read_npz(path)
    codes = _checked_codes(arrays.get("codes"), tokenizer.model, path)
    files = arrays.get("files", np.zeros(0))
    is_named = files.dtype.kind == "U" and files.shape == codes.shape[:1]
    given = (
        (PurePath(file).stem for file in files) if is_named else map(sample_stem, range(len(codes)))
    )
    names = [f"{stem}-decoded.png" for stem in _distinct_stems(given)]

    def steps(start: int) -> Iterator[Step]:
        network = tokenizer.predictor(lambda grids: {"images": tokenizer.model.decode(grids)})
        blocks = np.split(np.arange(start, len(codes)), range(BLOCK, len(codes) - start, BLOCK))
        for rows, outputs in network.map((rows, [codes[rows]]) for rows in blocks if len(rows)):
            files = {names[row]: encode_png(image) for row, image in zip(rows, outputs["images"])}
            yield Step(int(rows[-1]) + 1, files)

    job = trained.job(None) | {"the input": digest(codes, *names)}
    with Journal(out, trained.outputs("--out", [path]), job) as journal:
        journal.begin(names)
        journal.run(_IMAGES, steps(journal.done[_IMAGES]), "images", len(codes))
    for name in names:
        print(out / name)


def _checked_codes(codes: Array | None, tokenizer: Tokenizer, path: Path) -> Array:
    shape, count = tuple(tokenizer.grid_shape()), tokenizer.num_codes()
    if codes is None or codes.dtype.kind not in "iu" or codes.shape[-2:] != shape or codes.ndim > 3:
        found = "none" if codes is None else f"{codes.dtype} of shape {list(codes.shape)}"
        raise InputError(
            f"{path}: should have `codes`, whole numbers of shape {['images', *shape]}, but has "
            f"{found}. Give the codes of this tokenizer."
        )
    if not codes.size or codes.min() < 0 or codes.max() >= count:
        raise InputError(f"{path}: should have codes of 0 to {count - 1}. Give this tokenizer's.")
    return codes.reshape(-1, *shape).astype(np.int32)


def _distinct_stems(given: Iterable[str]) -> list[str]:
    """Return the same names, with a number after each that clashes with an earlier one."""
    taken: set[str] = set()
    stems = []
    for index, stem in enumerate(given):
        choices = itertools.chain(
            [stem], (f"{stem}-{number}" for number in itertools.count(index + 1))
        )
        stems.append(next(choice for choice in choices if choice.casefold() not in taken))
        taken.add(stems[-1].casefold())
    return stems
