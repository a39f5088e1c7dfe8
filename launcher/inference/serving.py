"""What a trained model offers to other programs, and `launcher.load`'s callable form of it."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorpack.tfutils.tower import PredictTowerContext

from launcher.core.arrays import Array, Weights
from launcher.core.errors import InputError, suggestion
from launcher.inference.trained import Trained
from launcher.models.base.experiment import Experiment
from launcher.models.base.predictor import TowerFunction, slot_weights
from launcher.models.base.tower import Tower


class Serving(NamedTuple):
    """The specs of the inputs, and the function that builds the outputs from them."""

    inputs: list[tf.TensorSpec]
    function: TowerFunction


def serving(model: Experiment, weights: Weights) -> Serving:
    """Return the model's own `serve`, or else its outputs with the inputs that they need.

    Without `served_outputs`, those are the reported outputs that need the first input alone or, if
    there are none, the fewest inputs. That leaves out the loss, which needs the labels too.
    """
    if type(model).serve is not Experiment.serve:
        return Serving(model.served_inputs(), model.serve)
    with tf.Graph().as_default(), PredictTowerContext("model"), slot_weights(weights):
        ids = tf.compat.v1.placeholder(tf.int64, [None])
        with Tower(model.config.trainer.seed, example_ids=ids).active():
            _, needs = model.outputs_and_needs({})
    if not needs:
        raise InputError(
            f"{type(model).__name__} has no outputs. Name its tensors in served_outputs, report "
            "them with current_tower().report, or define serve()."
        )
    if model.served_outputs:
        places = frozenset().union(*needs.values()) or {0}
    elif any(need <= {0} for need in needs.values()):
        places = {0}
    else:
        places = min(needs.values(), key=len)
    names, order = [name for name in needs if needs[name] <= places], sorted(places)

    def function(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs, _ = model.outputs_and_needs(dict(zip(order, inputs)))
        return {name: outputs[name] for name in names}

    return Serving([model.get_input_signature()[place] for place in order], function)


def serving_part(model: Experiment, name: str) -> Serving:
    """Return the part of a model that `export --part` names."""
    if not (parts := model.served_parts()):
        raise InputError(f"--part: {type(model).__name__} has no parts. Leave it out.")
    if name not in parts:
        raise InputError(f"--part: there is no part {name}. {suggestion(name, parts)}")
    return Serving(*parts[name])


class LoadedModel:
    """A trained model as a function from arrays to a dict of arrays. It computes as `export` does.

    Attributes:
        inputs: The dtype and the shape of each input, by name. None is any size.
        class_names: The name of each label, if the model has classes.
    """

    def __init__(self, trained: Trained) -> None:
        model, weights = trained.model, trained.pretrained.values
        self._specs, function = serving(model, weights)
        self.inputs = {spec.name: (spec.dtype.name, tuple(spec.shape)) for spec in self._specs}
        self.class_names = tuple(model.class_names)
        self._batch_size = model.config.trainer.eval_batch_size or model.config.trainer.batch_size
        self._predictor = model.predictor(function, weights, self._specs)
        self._predictor.build()

    def __call__(self, *arrays: Any, **named: Any) -> dict[str, Array]:
        """Run the model on any number of examples, in batches of trainer.eval_batch_size.

        Args:
            *arrays: One for each of `inputs`, with the examples along its first axis, or one dict.
                A model that takes any size also takes a list of images of different sizes.
            **named: The same, by name.

        Returns:
            Each output, with a row for each example. Rows of different shapes are objects.

        Raises:
            InputError: An input is missing, or has another shape or dtype.
        """
        if len(arrays) == 1 and isinstance(arrays[0], Mapping):
            return self(**arrays[0], **named)
        given = dict(zip(self.inputs, arrays)) | named
        if len(arrays) + len(named) != len(self.inputs) or given.keys() != self.inputs.keys():
            raise InputError(f"The model takes these inputs, each once: {', '.join(self.inputs)}.")
        if len(given) == 1 and isinstance(examples := next(iter(given.values())), list | tuple):
            alike = [list(group) for _, group in itertools.groupby(examples, np.shape)]
            if len(alike) > 1:
                return _joined([self(np.array(group)) for group in alike])
        columns = [_fitted(given[spec.name], spec) for spec in self._specs]
        if len({len(column) for column in columns}) > 1:
            raise InputError("The inputs differ in their first axis, the number of examples.")
        numbers, size = np.arange(len(columns[0])), self._batch_size
        parts = (slice(start, start + size) for start in range(0, max(len(numbers), 1), size))
        batches = ((numbers[part], [column[part] for column in columns]) for part in parts)
        results = [(len(ids), outputs) for ids, outputs in self._predictor.map(batches)]
        return {
            name: np.concatenate([_rows(outputs[name], count) for count, outputs in results])
            for name in results[0][1]
        }


def _joined(parts: list[dict[str, Array]]) -> dict[str, Array]:
    rows = {name: [row for part in parts for row in part[name]] for name in parts[0]}
    return {
        name: np.stack(own) if len(set(map(np.shape, own))) == 1 else np.fromiter(own, object)
        for name, own in rows.items()
    }


def _fitted(value: Any, spec: tf.TensorSpec) -> Array:
    array = np.asarray(value, object if spec.dtype == tf.string else None)
    if not tf.TensorShape([None, *spec.shape[1:]]).is_compatible_with(array.shape):
        raise InputError(
            f"{spec.name} has the shape {list(array.shape)}, but the model takes "
            f"{['examples', *spec.shape[1:]]}. Resize it; for one example, pass {spec.name}[None]."
        )
    fitted = array.astype(spec.dtype.as_numpy_dtype, copy=False)
    if not (spec.dtype.is_floating or fitted is array or np.array_equal(fitted, array)):
        scale = " Pixels go from 0 to 255." if spec.dtype == tf.uint8 else ""
        raise InputError(
            f"{spec.name} has {array.dtype} values that {spec.dtype.name} cannot hold.{scale}"
        )
    return fitted


def _rows(output: Any, count: int) -> Array:
    """Return a batch's output. A scalar stands for each of its examples, as in `Mean`."""
    return output if np.ndim(output) else np.full(count, output)
