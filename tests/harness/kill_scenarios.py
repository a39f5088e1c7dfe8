"""The runs that the kill harness stops."""

from typing import NamedTuple

from tests.support import ROOT, TOYS


class Scenario(NamedTuple):
    """`experiment` is a name that `tiny_config` knows, or a class in a file."""

    experiment: str
    keys: tuple[str, ...] = ()
    hosts: int = 1
    in_bucket: bool = False
    has_data_in_bucket: bool = False  # beside the run
    weight: int = 1  # its share of the stops, which is larger where a start is quick


REPLICATED = ("trainer.type=replicated", "trainer.cpu_towers=2")
PARAMETER_SERVER = ("trainer.type=parameter-server", "trainer.cpu_towers=2")
_LONGER = ("trainer.steps_per_epoch=30", "trainer.schedule={type: step, milestones: [2]}")
_EXAMPLE = ("dataset.limit_train=44", "dataset.limit_val=23", "trainer.batch_size=8")
_NORMALISED, _POISONED = f"{TOYS}:Normalised", f"{TOYS}:PoisonedNorms"
_TOY = ("trainer.steps_per_epoch=200", "trainer.checkpoint_every_steps=15")
_OVERFLOWING, _BAD_STEP = ("trainer.precision=float16", "model.gain=50"), "model.bad_step=270"
EVERY_RECIPE = (
    "trainer.max_epochs=null",
    "trainer.accumulation_steps=2",
    "trainer.moving_average_decay=0.9",
    "trainer.precise_batch_norm_steps=2",
    "trainer.early_stopping={patience: 2, min_delta: 100}",
    "trainer.phases=[{epochs: 2, freeze: block}, "
    "{epochs: 9, batch_size: 16, schedule: {type: cosine}}]",
)
_WINOGRAD_VQVAE = ("trainer.batch_size=32", "trainer.steps_per_epoch=3", "model.num_hiddens=128")
_WINOGRAD_RESNET = (
    "model.resnet_width=128",
    "model.image_shape=[14, 14]",
    "trainer.steps_per_epoch=5",
)

SCENARIOS = {
    # Each experiment
    "vqvae": Scenario("vqvae", _LONGER, weight=3),
    "pixelcnn": Scenario("pixelcnn"),
    "transformer": Scenario("transformer"),
    "diffusion": Scenario("diffusion"),
    "latent-diffusion": Scenario("diffusion/latent"),
    "vae": Scenario("vae", weight=2),
    "embedding": Scenario("embedding/triplet"),
    "classifier": Scenario("classifier"),
    "resnet": Scenario("resnet"),
    "segmentation": Scenario("segmentation"),
    "hovernet": Scenario("hovernet"),
    "detection": Scenario("detection"),
    "detr": Scenario("detection/detr"),
    "instances": Scenario("instances"),
    "pose": Scenario("pose"),
    # Layers that are wide enough for the fast CPU kernels
    "winograd-vqvae": Scenario("vqvae", (*_WINOGRAD_VQVAE, "model.image_shape=[28, 28]")),
    "winograd-resnet": Scenario("resnet", _WINOGRAD_RESNET),
    # Users' own models
    "keras": Scenario(f"{ROOT}/examples/keras_classifier.py:KerasClassifier", _EXAMPLE),
    "gan": Scenario(f"{ROOT}/examples/dcgan.py:DCGAN", _EXAMPLE),
    # Trainers, hosts and stores
    "replicated": Scenario("vqvae", (*_LONGER, *REPLICATED), weight=2),
    "parameter-server": Scenario("vqvae", (*_LONGER, *PARAMETER_SERVER), weight=2),
    "two-hosts": Scenario(_NORMALISED, (*_TOY, "trainer.sync_batch_norm=true"), hosts=2),
    "two-hosts-bucket": Scenario(_NORMALISED, (*_TOY, *PARAMETER_SERVER), hosts=2, in_bucket=True),
    "bucket": Scenario("vqvae", _LONGER, in_bucket=True, weight=2),
    "data-in-bucket": Scenario("resnet", in_bucket=True, has_data_in_bucket=True, weight=2),
    # Recipes that hold state
    "phases": Scenario(_NORMALISED, (*_TOY, *EVERY_RECIPE), weight=3),
    "loss-scale": Scenario(f"{TOYS}:Linear", (*_TOY, *_OVERFLOWING), weight=3),
    "skip": Scenario(_POISONED, (*_TOY, _BAD_STEP, "trainer.on_non_finite=skip"), weight=3),
    "rollback": Scenario(_POISONED, (*_TOY, _BAD_STEP, "trainer.on_non_finite=rollback"), weight=3),
    "int8-ranges": Scenario("classifier/int8"),
    "adversarial": Scenario("vqvae/adversarial"),
}
