"""What a step minimises: by default one loss over all variables, or several, as in a GAN."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from launcher.core.errors import InputError
from launcher.core.variables import matches, plain_name
from launcher.models.base.tower import Tower


@dataclasses.dataclass(frozen=True)
class Objective:
    """One of several losses. `build_graph` returns a list of them in place of its one loss.

    All gradients are taken at the weights with which the step began. The updates then follow in
    the list's order.

    Args:
        name: Names its loss, as NAME_loss, and its optimiser's state.
        loss: The mean over the tower's examples, as a scalar.
        variables: A regular expression, or several, for the names of the variables that it trains.
        optimizer: A `tf.compat.v1.train.Optimizer`, or a function that makes one or a Keras
            optimiser. By default it gets its own copy of the model's or the config's.
        every: It updates at the steps `every`, 2 `every`, and so on, counted from 1.
    """

    name: str
    loss: tf.Tensor
    variables: str | Sequence[str] = ""
    optimizer: Any = None
    every: int = 1

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.variables,) if isinstance(self.variables, str) else tuple(self.variables)

    def trains(self, variable_name: str) -> bool:
        """Tell whether `variables` names a variable, of whichever tower."""
        return matches(plain_name(variable_name), self.patterns)


def objectives_of(result: Any, model: object, tower: Tower) -> list[Objective]:
    """Check what `build_graph` returned, and add the losses that its Keras models have added.

    A single loss becomes an objective whose name is "".
    """
    where = f"{type(model).__name__}.build_graph"
    if _is_scalar(result):
        return [Objective("", _sum([result, *(added.loss for added in tower.added_losses)]))]
    is_list = isinstance(result, list | tuple) and result
    if not is_list or not all(isinstance(item, Objective) for item in result):
        raise InputError(
            f"{where} must return the loss as a scalar tensor, or a list of launcher.Objective."
        )
    objectives: list[Objective] = []
    for objective in result:
        if problem := _problem(objective, [other.name for other in objectives]):
            raise InputError(f"{where}: the Objective {objective.name!r} {problem}.")
        own = [added for added in tower.added_losses if any(map(objective.trains, added.variables))]
        loss = _sum([objective.loss, *(added.loss for added in own)])
        objectives.append(dataclasses.replace(objective, loss=loss))
    return objectives


def named_losses(objectives: Sequence[Objective]) -> dict[str, tf.Tensor]:
    """Give `loss`, the sum of all, and NAME_loss for each objective that has a name."""
    each = {f"{objective.name}_loss": objective.loss for objective in objectives if objective.name}
    return {"loss": _sum([objective.loss for objective in objectives])} | each


def _problem(objective: Objective, taken: Sequence[str]) -> str | None:
    if not isinstance(objective.name, str) or not re.fullmatch(
        r"[A-Za-z]\w*", objective.name, re.A
    ):
        return "needs a name of letters, digits and underscores"
    if objective.name in taken:
        return "is there twice. Give each its own name"
    if not _is_scalar(objective.loss):
        return "needs its loss as a scalar tensor"
    if type(objective.every) is not int or objective.every < 1:
        return f"has every={objective.every!r}. Make it a whole number from 1"
    try:
        for pattern in objective.patterns:
            re.compile(pattern)
    except (TypeError, re.error):
        return 'needs its variables as regular expressions, such as "^generator/"'
    return None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.rank == 0


def _sum(losses: Sequence[tf.Tensor]) -> tf.Tensor:
    return losses[0] if len(losses) == 1 else tf.add_n([tf.cast(x, tf.float32) for x in losses])
