"""The examples that an export is calibrated and evaluated on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from launcher.assembly.data_loader import DataLoader
from launcher.assembly.request import Request
from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.inference.evaluator import Evaluator
from launcher.inference.serving import serving
from launcher.inference.trained import Trained, open_with_splits

_CALIBRATED = 200  # examples


class ExportData(NamedTuple):
    """A model's data, for its export.

    Attributes:
        validation: What `eval` would take.
        training: The training split, if there is one.
        dtypes: The export's inputs, by their places among those that the data gives.
    """

    validation: Evaluator
    training: DataLoader | None
    dtypes: dict[int, type]

    def inputs(self, batch: Sequence[Array]) -> list[Array]:
        """Return what the export takes of a batch. Only TensorFlow would cast it by itself."""
        return [np.asarray(batch[place], dtype) for place, dtype in self.dtypes.items()]

    def calibration(self) -> tuple[list[list[Array]], str]:
        """Return the export's inputs for single examples, and words for where they are from."""
        batches = (self.training or self.validation).sample(_CALIBRATED)
        source = "training examples" if self.training else "of the examples that it is evaluated on"
        return list(map(self.inputs, batches)), f"{len(batches)} {source}"


def open_with_data(target: str, request: Request) -> tuple[Trained, ExportData]:
    """Open a trained model, and its own data or the request's."""
    trained, validation, training = open_with_splits(target, request)
    given = [spec.name for spec in trained.model.get_input_signature()]
    taken = serving(trained.model, trained.pretrained.values).inputs
    if unknown := [spec.name for spec in taken if spec.name not in given]:
        raise InputError(
            f"The export takes {unknown[0]}, but the model's data gives {', '.join(given)}. So it "
            "can be exported only without --int8 and --data."
        )
    dtypes = {given.index(spec.name): spec.dtype.as_numpy_dtype for spec in taken}
    return trained, ExportData(validation, training, dtypes)
