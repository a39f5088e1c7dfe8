"""The base class of every experiment."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, Self

import tensorflow as tf
from tensorpack import Callback, DataFlow, Inferencer, ModelDesc, ModelDescBase
from typing_extensions import TypeVar

from launcher.callbacks.metrics.base import Columns, Mean, Metric, exact
from launcher.config import schema
from launcher.config.schema import Config, ModelSettings
from launcher.config.trainer import Schedule
from launcher.core.arrays import Weights
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows.examples import Examples
from launcher.distributed.devices import Devices
from launcher.models.base.context import Context, Dependency, FromContext, Frozen
from launcher.models.base.predictor import Predictor, TowerFunction
from launcher.models.base.tower import Tower, current_tower, named_losses, objectives_of

# The teacher's role in `upstream`, and the config key that names it.
TEACHER, TEACHER_KEY = "teacher", "trainer.distillation.teacher"

S = TypeVar("S", bound=ModelSettings, default=Any)  # the class of an experiment's settings

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Experiment(ModelDesc, Generic[S]):
    """A tensorpack `ModelDesc` that also declares its settings, its data and its metrics.

    Define `inputs`, `build_graph` (which returns the mean loss of its examples, or a list of
    `Objective`) and `dataflow`. The rest is optional, such as tensorpack's `optimizer`.
    Derive from `Experiment[MySettings]` to have `settings` type-checked.

    Attributes:
        Settings: The class of the config's `model` section.
        DatasetSettings: The class of its `dataset` section.
        defaults: The experiment's default config, as a dict of sections.
        best_metric: The validation metric that selects the best checkpoint. With None there is no
            best checkpoint, and commands use the newest.
        best_mode: Whether its lowest or its highest value is the best.
        error_rates: The metrics that are 1 less an accuracy.
        hyperparameters: The settings that trainer.schedules may vary.
        head: Patterns of the variables whose size follows the number of classes.
        class_axis: Their axis of classes, along which --load keeps the rows that it knows by name.
        optional_weights: Patterns of the variables that either --load or the model may lack.
        derived_keys: Dotted keys whose default follows from the data or from an upstream run. A
            resumed run keeps their values. Other data to evaluate on sizes those of `model` anew.
        served_outputs: The reported outputs or named tensors that export and `load` give.
        output_meanings: The units, order and padding of served outputs, for an export's JSON.
        config: The whole config. It does not change after construction.
        devices, upstream, class_names, data_layout: See `Context`.
    """

    Settings: ClassVar[type[ModelSettings]] = ModelSettings
    DatasetSettings: ClassVar[type[schema.DatasetSettings]] = schema.DatasetSettings
    defaults: ClassVar[dict[str, Any]] = {}
    best_metric: str | None = "loss"
    best_mode: ClassVar[Literal["min", "max"]] = "min"
    error_rates: ClassVar[tuple[str, ...]] = ("top1_error",)
    hyperparameters: ClassVar[tuple[str, ...]] = ()
    head: ClassVar[tuple[str, ...]] = ()
    class_axis: ClassVar[int] = -1
    optional_weights: ClassVar[tuple[str, ...]] = ()
    derived_keys: ClassVar[tuple[str, ...]] = ()
    served_outputs: ClassVar[tuple[str, ...]] = ()
    output_meanings: ClassVar[dict[str, str]] = {}

    _launch_context = Context()
    devices = FromContext[Devices]("devices")
    upstream = FromContext[Mapping[str, Frozen]]("upstream")
    class_names = FromContext[tuple[str, ...]]("class_names", ())
    data_layout = FromContext[str]("data_layout", "the experiment's own")

    def __init_subclass__(cls, **options: Any) -> None:
        """Use a subclass's `class_names` attribute where the data names no classes."""
        super().__init_subclass__(**options)
        if isinstance(vars(cls).get("class_names"), Sequence):
            cls.class_names = FromContext("class_names", cls.class_names)

    def __init__(self, config: Config | None = None) -> None:
        if config is not None:  # an existing ModelDesc's super().__init__() has none to give
            self.config = config

    @classmethod
    def with_context(cls, config: Config, context: Context) -> Self:
        """Construct the model as the launcher does.

        The context is in place before `__init__` runs, so a subclass's `__init__(self, config)`
        can read it and need not pass it on.

        Args:
            config: The final config.
            context: The devices, the upstream models, the class names and the data.

        Returns:
            A model that needs nothing more.
        """
        model = cls.__new__(cls)
        model._launch_context = context
        construct(model, config, Experiment, context.call_base_init)
        return model

    @property
    def settings(self) -> S:
        """The config's `model` section."""
        return self.config.model

    @property
    def training(self) -> bool:
        """Whether the graph under construction is for training."""
        return current_tower().training

    # Data

    @classmethod
    def dependencies_of(cls, config: Config) -> dict[str, Dependency]:
        """Return the runs to load into `upstream`, by role. This run's checkpoints copy them."""
        return {}

    def dependencies(self) -> dict[str, Dependency]:
        """Return `dependencies_of` this model's config."""
        return self.dependencies_of(self.config)

    def dataflow(self, training: bool) -> Examples | DataFlow | None:
        """Return the examples of one split.

        Args:
            training: True for the training split, and False for validation.

        Returns:
            Examples with an array for each of `inputs`, or None if there is no validation data. A
            tensorpack DataFlow works too, and is replayed when a run resumes.
        """
        raise NotImplementedError(f"{type(self).__name__} must define dataflow(self, training).")

    def check_batch(self, batch_size: int, microbatch_size: int) -> None:
        """Raise `InputError` if the model cannot take the total batch in parts of this size."""

    def check_graph(self, inputs: Sequence[tf.Tensor]) -> None:
        """Raise `InputError` if what `build_graph` has made of `inputs` cannot fit the data."""

    # Training and evaluation

    def hyperparameter(self, name: str) -> tf.Tensor:
        """Read a setting that trainer.schedules may vary.

        Args:
            name: One of `hyperparameters`.

        Returns:
            A float32 scalar: the scheduled value in training, and otherwise the setting's.
        """
        scheduled = current_tower().hyperparameters
        if name in scheduled:
            return scheduled[name]
        return tf.constant(getattr(self.settings, name), tf.float32)

    @classmethod
    def needs_float32(cls, config: Config) -> bool:
        """Return whether trainer.precision auto must not stand for bfloat16."""
        return False

    def schedules(self) -> dict[str, Schedule]:
        """Return the schedules of `hyperparameters` to use where trainer.schedules gives none."""
        return {}

    def final_epochs_without(self) -> dict[str, int]:
        """Return for how many of the run's last epochs some of `hyperparameters` are 0."""
        return {}

    def rate_factor(self, variable: str) -> float:
        """Return the factor on the learning rate of the variable with this name."""
        return 1

    def row_names(
        self, variable: str, class_names: Sequence[str], settings: Mapping[str, Any]
    ) -> Sequence[str]:
        """Return what the rows of a `head` variable are, under these classes and `model` keys."""
        return class_names

    def score_notes(self) -> dict[str, str]:
        """Return notes to show beside the metrics, by name, such as FID's backbone."""
        return {}

    def advice(self, score: float) -> str | None:
        """Return what to do if a finished run's `best_metric` shows that it learned nothing."""
        return None

    def metrics(self) -> list[Inferencer]:
        """Return what evaluation computes from reported outputs or named tensors.

        The output `loss` is the cost, unless the model reports its own.
        """
        return [Mean(self.best_metric or "loss")]

    def predictions(self) -> Metric:
        """Return the metric whose kept values are the columns of --predictions."""
        means = [metric for metric in exact(self.metrics()) if isinstance(metric, Mean)]
        return Columns(*(name for metric in means for name in metric.fetches))

    def worst_by(self, columns: Collection[str]) -> list[str]:
        """Return those of the metrics' `columns` whose sum ranks the examples as mistakes."""
        return [name for name in ("loss", self.best_metric) if name and name in columns][:1]

    def uninformative_metrics(self) -> tuple[str, ...]:
        """Return the metrics that say nothing about this data, and stay out of the epoch's line."""
        return ()

    def tuned_settings(self) -> dict[str, Any]:
        """Return keys of `model` that the latest evaluation has chosen. Checkpoints keep them."""
        return {}

    def callbacks(self) -> list[Callback]:
        """Return the experiment's own callbacks. They run after each epoch's evaluation."""
        return []

    def outputs(self, names: Sequence[str] | None, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """Build the graph in the current tower, and pick tensors from it.

        Args:
            names: Of inputs, reported outputs or the tower's tensors; None for all reported.
            inputs: A tensor for each of `inputs()`.

        Returns:
            The tensors by name.
        """
        scope = tf.compat.v1.get_default_graph().get_name_scope()
        result, tower = self.build_graph(*inputs), current_tower()
        if names is None:
            return tower.outputs
        found = {spec.name: tensor for spec, tensor in zip(self.get_input_signature(), inputs)}
        if isinstance(result, list | tuple) or (result is not None and tower.added_losses):
            found |= named_losses(objectives_of(result, self, tower))
        elif result is not None:  # outside training, a ModelDesc need not return its cost
            found["loss"] = result
        found |= tower.outputs
        for name in set(names) - set(found):
            tensor_name = name if ":" in name else f"{name}:0"
            try:
                found[name] = inputs[0].graph.get_tensor_by_name(f"{scope}/{tensor_name}")
            except KeyError:
                raise InputError(
                    f"{type(self).__name__} has no output {name}. Report it with "
                    f"current_tower().report({name}=...), or name a tensor so. It has: "
                    f"{', '.join(found)}."
                ) from None
        return {name: found[name] for name in names}

    def predictor(
        self, function: TowerFunction, weights: Weights, signature: Any = None
    ) -> Predictor:
        """Make a part of the model callable on arrays, on the model's devices.

        Args:
            function: Builds named tensors from input tensors.
            weights: The values of the variables that it uses.
            signature: The specs of its inputs. By default they follow from the first call.

        Returns:
            A `Predictor`, with a graph of its own.
        """
        tower = Tower(seed=self.config.trainer.seed)
        return Predictor(function, weights, self.devices, tower, signature)

    # Export

    def served_inputs(self) -> list[tf.TensorSpec]:
        """Return the specs of what a custom `serve` takes.

        By default they are those of `inputs` that its parameters name, or else the first ones.
        """
        specs = {spec.name: spec for spec in self.get_input_signature()}
        parameters = inspect.signature(self.serve).parameters.values()
        names = [found.name for found in parameters if found.default is found.empty]
        if len(names) > 1 and set(names) <= set(specs):
            return [specs[name] for name in names]
        return list(specs.values())[: len(names)]

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Build the graph of an exported model. An override may take several inputs.

        Args:
            images: A batch of the first of `served_inputs()`.

        Returns:
            The outputs by name. By default `served_outputs`, or else the reported outputs that
            need only the first input.
        """
        outputs, needs = self.outputs_and_needs({0: images})
        if not (served := {name: outputs[name] for name in outputs if needs[name] <= {0}}):
            raise InputError(
                f"{type(self).__name__} reports no output that needs only its first input. Define "
                "serve()."
            )
        return served

    def served_parts(self) -> dict[str, tuple[list[tf.TensorSpec], TowerFunction]]:
        """Return, for each part that `export --part` can write, its inputs and its function."""
        return {}

    def outputs_and_needs(
        self, given: Mapping[int, tf.Tensor]
    ) -> tuple[dict[str, tf.Tensor], dict[str, frozenset[int]]]:
        """Build the outputs that may be served, and find the inputs that each is computed from.

        Args:
            given: Tensors for some of `inputs`, by place. The others get placeholders.

        Returns:
            The outputs, and the places of the inputs that each needs.
        """
        inputs = [
            given[place] if place in given else tf.compat.v1.placeholder(spec.dtype, spec.shape)
            for place, spec in enumerate(self.get_input_signature())
        ]
        outputs = self.outputs(self.served_outputs or None, *inputs)
        needs = {tensor.op: frozenset([place]) for place, tensor in enumerate(inputs)}
        for op in inputs[0].graph.get_operations():  # in the order of creation: inputs first
            sources = (*(tensor.op for tensor in op.inputs), *op.control_inputs)
            needs.setdefault(op, frozenset().union(*(needs.get(found, ()) for found in sources)))
        return outputs, {name: needs[tensor.op] for name, tensor in outputs.items()}


def has_custom_optimizer(experiment: type[Experiment]) -> bool:
    """Return whether `optimizer()` or `get_optimizer()` replaces the config's optimiser."""
    methods = ("optimizer", "get_optimizer")
    return any(getattr(experiment, name) is not getattr(ModelDesc, name) for name in methods)


def selects_best(model: Experiment, objectives: int) -> bool:
    """Return whether a metric ranks the checkpoints of a model that has this many objectives.

    The sum of opposed losses says nothing about a GAN, so the default metric needs a single loss.
    Scores on a test split rank nothing.
    """
    owners = (model, *(cls for cls in type(model).__mro__ if cls is not Experiment))
    is_declared = any("best_metric" in vars(owner) for owner in owners)
    is_ranked = model.best_metric is not None and (is_declared or objectives == 1)
    return is_ranked and not watches_test(model)


def watches_test(model: Experiment) -> bool:
    """Return whether the model's validation scores are those of a test split."""
    data = model._launch_context.data
    return data is not None and data.validates_on_test


def construct(model: Any, config: Config, experiment: type, call_base_init: bool) -> None:
    """Run the constructors of `model`, whose class derives from `experiment`.

    That of an existing ModelDesc knows no config, so it gets the `model` section's values by the
    names of its parameters. It is left to a subclass's `__init__` that names its class.

    Args:
        model: A new instance.
        config: The final config.
        experiment: The base class of all experiments.
        call_base_init: False to skip the existing ModelDesc's `__init__`.
    """
    owners = [cls for cls in type(model).__mro__[:-1] if "__init__" in vars(cls)]
    existing = [cls for cls in owners if issubclass(cls, ModelDescBase)]
    existing = [cls for cls in existing if not issubclass(cls, experiment)]
    model.config = config
    if existing and owners[0] is existing[0] and call_base_init:
        _call(existing[0], model, config, must=True)
        return
    ahead = owners[: owners.index(experiment)]
    named = {name for cls in ahead for name in _names_in(vars(cls)["__init__"])}
    behind = [cls for cls in existing if cls not in ahead]
    if behind and call_base_init and not named & {cls.__name__ for cls in behind}:
        _call(behind[0], model, config, must=not ahead)
    type(model).__init__(model, config)


def _call(owner: type, model: Any, config: Config, must: bool) -> None:
    """Call `owner.__init__`. Unless it `must` be, only warn if an argument is missing."""
    init, settings = vars(owner)["__init__"], config.model
    fields = type(settings).model_fields
    # An inherited key such as learning_rate has a default that the user never chose.
    bases = type(settings).__mro__[: type(settings).__mro__.index(ModelSettings)]
    declared = {name for base in bases for name in inspect.get_annotations(base)}
    arguments, missing = {}, []
    for name, parameter in list(inspect.signature(init).parameters.items())[1:]:
        is_required = parameter.default is parameter.empty
        if parameter.kind not in _BY_NAME:
            continue
        if name in fields and (is_required or name in declared):
            arguments[name] = getattr(settings, name)
        elif is_required and name == "config":
            arguments[name] = config
        elif is_required:
            missing.append(name)
    experiment = type(model).__name__
    if missing:
        message = (
            f"{owner.__name__}.__init__ needs {', '.join(missing)}. Declare that in "
            f"{experiment}.Settings, or call {owner.__name__}.__init__(self, ...) from "
            f"{experiment}.__init__(self, config)."
        )
        if must:
            raise InputError(message)
        log.warning("%s Until then it is not called.", message)
        return
    init(model, **arguments)
    if model.config is not config:
        raise InputError(
            f"{owner.__name__}.__init__ sets self.config, which the launcher needs. Rename it."
        )


def _names_in(function: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (*code.co_names, *code.co_freevars) if code else ()
