"""Predicts on each frame of a video, and writes an annotated copy.

The copy is encoded in segments that each start with a key frame, and are joined at the end. So a
kill loses one segment at most, and changes no byte.
"""

import contextlib
import io
import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np

from launcher.core import limits
from launcher.core.arrays import Array, viewable
from launcher.core.errors import InputError
from launcher.dataflows.formats.images import UnreadableImage
from launcher.dataflows.images import with_channels
from launcher.inference.journal import Record, Records, Step, Writer
from launcher.inference.outputs import MARK
from launcher.inference.tasks import Task

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts")
PICTURE = "overlay.mp4"
SEGMENT_FRAMES = 64

# No playlists, which would open other files or the network.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegts,mpegvideo,asf"
_TICK = Fraction(1, 90_000)  # of a second
_ENCODER = {"crf": "20", "preset": "veryfast", "threads": "1", "bf": "0"}


@contextlib.contextmanager
def opened(task: Task, path: Path, stem: str) -> Iterator["Video"]:
    """Yield the work on a video. A file that is none raises `UnreadableImage`."""
    import av

    with contextlib.ExitStack() as stack:
        try:
            file, options = stack.enter_context(path.open("rb")), {"format_whitelist": _CONTAINERS}
            container = stack.enter_context(av.open(file, "r", container_options=options))
            stream = container.streams.video[0]
        except (av.FFmpegError, OSError, IndexError) as error:
            raise UnreadableImage(str(path), "it is no video that FFmpeg reads", "") from error
        if stream.width * stream.height > limits.FRAME_PIXELS:
            raise InputError(
                f"{path}: a frame has more than {limits.FRAME_PIXELS:,} pixels. Reduce it."
            )
        yield Video(task, stream, str(path), stem)


class Video:
    """The work on one video. Each step is a segment."""

    def __init__(self, task: Task, stream: Any, name: str, stem: str) -> None:
        self._task, self._stream, self._name, self._stem = task, stream, name, stem
        self._rate, self._fault = stream.average_rate or stream.guessed_rate or Fraction(25), ""
        self._size: tuple[int, int] | None = None  # of the first frame, as stored

    def __len__(self) -> int:
        """Return the number of frames that the file states, or 0."""
        return self._stream.frames

    def steps(self, start: int) -> Iterator[Step]:
        """Yield the segments. The frames before `start` are decoded too, as a seek is inexact."""
        frames = itertools.islice(self._frames(), start, None)
        while first := next(frames, None):
            rest = itertools.islice(frames, SEGMENT_FRAMES - 1)
            yield (step := self._segment(start, itertools.chain([first], rest)))
            start = step.end
        if self._fault or not start:
            reason = f"frame {start} is damaged or missing: {self._fault or 'it has none'}"
            if not start:
                raise UnreadableImage(self._name, reason, "")
            yield Step(start, records=[{"faults": [reason]}])

    def writers(self) -> dict[str, Writer]:
        return self._task.writers() | ({PICTURE: _join} if self._task.draws else {})

    def _frames(self) -> Iterator[tuple[int, Any]]:
        """Yield each frame with its time, in ticks that only rise."""
        import av

        ticks, first, count = -1, None, 0
        try:
            for frame in self._stream.container.decode(self._stream):
                seconds = count / self._rate if frame.pts is None else frame.pts * frame.time_base
                first, count = seconds if first is None else first, count + 1
                ticks = max(round((seconds - first) / _TICK), ticks + 1)
                self._size = self._size or (frame.width, frame.height)
                yield ticks, frame
        except av.FFmpegError as error:
            self._fault = error.strerror

    def _segment(self, start: int, frames: Iterator[tuple[int, Any]]) -> Step:
        task, files, records, times = self._task, dict[str, bytes](), list[Record](), list[int]()

        def items() -> Iterator[Any]:
            for number, (ticks, frame) in enumerate(frames, start):
                times.append(ticks)
                width, height = self._size or (None, None)
                pixels = frame.to_ndarray(width=width, height=height, format="rgb24")
                upright = np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
                yield task.item(f"{self._name}#{number}", f"{self._stem}-{number:06d}", upright)

        def pictures() -> Iterator[Array]:
            for batch in task.results(items(), keeps_images=True):
                records.append(task.record(batch))
                for item, result in batch:
                    files.update(task.files(item, result))
                    yield from [task.draw(item, result)] if task.draws else ()

        video = _encoded(pictures(), self._rate)
        return Step(start + len(times), files, [*records, {"video": video, "times": times}])


def _encoded(pictures: Iterator[Array], rate: Fraction) -> bytes:
    """Return pictures as H.264 in MP4, which needs even sides."""
    import av

    if (first := next(pictures, None)) is None:
        return b""
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", rate.limit_denominator(1001), _ENCODER)
        below, right = (side % 2 for side in first.shape[:2])
        stream.height, stream.width = first.shape[0] + below, first.shape[1] + right
        for picture in itertools.chain([first], pictures):
            rgb = with_channels(viewable(picture), 3)
            even: Any = cv2.copyMakeBorder(rgb, 0, below, 0, right, cv2.BORDER_REPLICATE)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _join(records: Records, file: IO[bytes]) -> None:
    """Write the segments as one video, with the times of the original's frames."""
    import av

    with av.open(file, "w", format="mp4") as whole:
        whole.metadata["comment"], stream = MARK.decode(), None
        for record in (each for each in records() if "video" in each):
            with av.open(io.BytesIO(record["video"].tobytes()), "r", format="mp4") as segment:
                if stream is None:
                    stream = whole.add_stream_from_template(segment.streams.video[0])
                    stream.time_base = _TICK
                for ticks, packet in zip(record["times"].tolist(), segment.demux(video=0)):
                    packet.duration = round((packet.duration or 0) * packet.time_base / _TICK)
                    packet.stream, packet.time_base, packet.pts, packet.dts = (
                        stream,
                        _TICK,
                        ticks,
                        ticks,
                    )
                    whole.mux(packet)
