"""The examples that an export is calibrated and evaluated on."""

from typing import NamedTuple

from launcher.config.request import Request
from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.inference.loader import DataLoader
from launcher.inference.serving import serving
from launcher.inference.trained import Trained, open_with_splits

_CALIBRATED = 200  # examples


class ExportData(NamedTuple):
    """A model's data, for its export.

    Attributes:
        validation: What `eval` would take.
        training: The training split, if there is one.
        places: Where the export's inputs are among those that the data gives.
    """

    validation: DataLoader
    training: DataLoader | None
    places: list[int]

    def calibration(self) -> tuple[list[list[Array]], str]:
        """Return the export's inputs for single examples, and words for where they are from."""
        batches = (self.training or self.validation).sample(_CALIBRATED)
        source = "training examples" if self.training else "of the examples that it is evaluated on"
        examples = [[batch[place] for place in self.places] for batch in batches]
        return examples, f"{len(batches)} {source}"


def open_with_data(target: str, request: Request) -> tuple[Trained, ExportData]:
    """Open a trained model, and its own data or the request's."""
    trained, validation, training = open_with_splits(target, request)
    given = [spec.name for spec in trained.model.get_input_signature()]
    taken = [spec.name for spec in serving(trained.model, trained.pretrained.values).inputs]
    if unknown := [name for name in taken if name not in given]:
        raise InputError(
            f"The export takes {unknown[0]}, but the model's data gives {', '.join(given)}. So it "
            "can be exported only without --int8 and --data."
        )
    return trained, ExportData(validation, training, list(map(given.index, taken)))
