"""The names of a checkpoint's variables, and of graph collections. None depends on the trainer."""

import re

from launcher.core.arrays import Array, Weights

BATCH_NORMS = "launcher_batch_norms"  # the names of the layers that can give their moments
BATCH_MOMENTS = "launcher_batch_moments"  # (name, [mean, variance]), outside the training step
MIXED_INPUTS = "launcher_mixed_inputs"  # a tower's inputs as the model altered them, for a teacher
OPTIMIZER_STATE = "launcher_optimizer_state"  # names of a custom optimiser's, outside optimizer/
FIRST_VALUES = "launcher_first_values"  # (variable, function that gives its initial array)
BATCH_NOISE = "launcher_batch_noise"  # ops by which a Keras layer draws outside training

GLOBAL_STEP = "global_step"
OPTIMIZER = "optimizer/"  # slots, the count of updates and the loss scale
AVERAGE = "average/"  # the moving average of the variable named by the rest
HYPERPARAMETER = "hyperparameter/"
UPSTREAM = "upstream/"  # upstream/ROLE/NAME: a frozen model that this one builds on
MOVING_SUMMARY = "EMA/"  # of tensorpack's add_moving_summary

_NOT_THE_MODEL = (AVERAGE, HYPERPARAMETER, UPSTREAM, MOVING_SUMMARY)
# A tf.train.AdamOptimizer that runs inside a cond loses its scope.
_OF_THE_OPTIMIZER = re.compile(rf"{OPTIMIZER}|beta[12]_power(_[0-9]+)?$")
_TOWER = re.compile(r"^tower[0-9]+/")


def plain_name(name: str) -> str:
    """Return a variable's name without its replica's prefix."""
    return _TOWER.sub("", name).removesuffix(":0")


def is_model_variable(name: str) -> bool:
    """Tell the model's own variables from the optimiser's, the averages and the like."""
    if name in (GLOBAL_STEP, "learning_rate"):
        return False
    return not name.startswith(_NOT_THE_MODEL) and not is_optimizer_state(name)


def is_optimizer_state(name: str) -> bool:
    """Tell the variables that a new phase, or another optimiser, starts afresh."""
    return bool(_OF_THE_OPTIMIZER.match(name))


def with_prefix(arrays: Weights, prefix: str) -> dict[str, Array]:
    """Return the arrays whose names start with `prefix`, under the rest of their names."""
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def evaluation_weights(arrays: Weights) -> dict[str, Array]:
    """Return the model's own variables, or their moving averages where the run keeps them."""
    return {name: array for name, array in arrays.items() if is_model_variable(name)} | with_prefix(
        arrays, AVERAGE
    )


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Return whether any of the regular expressions is found in `name`."""
    return any(re.search(pattern, name) for pattern in patterns)
