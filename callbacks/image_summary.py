"""The callback that draws a picture with each evaluation."""

from collections.abc import Callable

from launcher.callbacks.base import Callback
from launcher.callbacks.inference_runner import out_of_memory
from launcher.core.arrays import Array, Weights


class ImageSummary(Callback):
    """With each evaluation, puts `draw(weights)`, a uint8 image, into images/ and TensorBoard.

    Nothing is drawn if `is_wanted` returns False, and nothing is put if `draw` returns None.
    """

    def __init__(
        self,
        name: str,
        draw: Callable[[Weights], Array | None],
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self._name, self._draw, self._is_wanted = name, draw, is_wanted

    def _trigger(self) -> None:
        if self.trainer.evaluation_is_due() and self._is_wanted():
            with out_of_memory("while drawing pictures", "Lower trainer.num_examples_to_generate."):
                picture = self._draw(self.trainer.evaluation_weights())
            if picture is not None:
                self.trainer.monitors.put_image(self._name, picture[None])
