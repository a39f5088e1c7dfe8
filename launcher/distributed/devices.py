"""The devices of this host."""

import dataclasses
import os

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.compat import onednn
from launcher.compat.tensorflow_internals import gpu_descriptions, set_determinism
from launcher.config.trainer import TrainerSettings
from launcher.core.console import log
from launcher.core.environment import usable_cpus
from launcher.core.errors import InputError
from launcher.distributed import nvidia
from launcher.distributed.hosts import task_share

_opened: tuple[int, ...] = ()  # the GPU behind each of /device:GPU:0, 1, ... in this process


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices of this host that carry a tower each."""

    gpus: tuple[int, ...] = ()  # as CUDA counts them
    cpu_towers: int = 1
    threads: int = dataclasses.field(default_factory=usable_cpus)
    available_gpus: int = 0  # those that this host could use
    hardware: tuple[nvidia.GPU, ...] = ()  # behind `gpus`
    fast_cpu_kernels: bool = True
    auto_precision: str = "float32"  # what trainer.precision auto stands for in this start

    @property
    def names(self) -> list[str]:
        kind = "GPU" if self.gpus else "CPU"
        return [f"/device:{kind}:{number}" for number in range(len(self.gpus) or self.cpu_towers)]

    def precision(self, settings: TrainerSettings) -> str:
        """Return the dtype of activations in training."""
        return self.auto_precision if settings.precision == "auto" else settings.precision

    def has_bfloat16(self) -> bool:
        """Return whether all of them multiply bfloat16 values in hardware. GPUs do from Ampere."""
        if not self.gpus:
            return onednn.has_bfloat16()
        physical = enumerate(tf.config.list_physical_devices("GPU"))
        own = (device for gpu, device in physical if gpu in self.gpus)
        details = map(tf.config.experimental.get_device_details, own)
        return all(found.get("compute_capability", (0, 0)) >= (8, 0) for found in details)

    def session_config(self) -> tfv1.ConfigProto:
        """Return a session's config. On a CPU, each tower runs one op at a time on all threads."""
        config = tfv1.ConfigProto(
            device_count={"CPU": self.cpu_towers, "GPU": len(self.gpus)},
            intra_op_parallelism_threads=self.threads,
            inter_op_parallelism_threads=0 if self.gpus else self.cpu_towers,
            use_per_session_threads=True,
            allow_soft_placement=bool(self.gpus),  # shape arithmetic belongs on the host
        )
        config.gpu_options.allow_growth = True
        config.gpu_options.visible_device_list = ",".join(map(str, self.gpus))
        return config


def choose_devices(settings: TrainerSettings, gpu_ids: tuple[int, ...] | None) -> Devices:
    """Return the devices that the settings and --gpus ask for, and set the process up for them."""
    gpus, available = choose_gpus(settings, gpu_ids)
    _claim(gpus)
    if gpus:
        set_determinism(settings.deterministic)
        if settings.deterministic:  # NVSwitch's own sums differ from call to call.
            os.environ.setdefault("NCCL_ALGO", "^NVLS,NVLSTree")
        tf.config.experimental.enable_tensor_float_32_execution(False)  # until a phase trains
        for warning in gpu_warnings(gpus):
            log.warning("%s", warning)
    threads = settings.num_threads or usable_cpus()
    towers, is_fast = settings.cpu_towers or 1, settings.fast_cpu_kernels
    devices = Devices(gpus, towers, threads, available, fast_cpu_kernels=is_fast)
    # The first session sizes the process's thread pool, so it must be one of ours.
    tfv1.Session(graph=tf.Graph(), config=devices.session_config()).close()
    if not gpus:
        return devices
    hardware = nvidia.identify(gpu_descriptions(devices.session_config()))
    return dataclasses.replace(devices, hardware=hardware)


def choose_gpus(
    settings: TrainerSettings, gpu_ids: tuple[int, ...] | None
) -> tuple[tuple[int, ...], int]:
    """Return the GPUs to use, and how many there are to choose from.

    Raises `InputError` if one that was asked for is not there.
    """
    if settings.cpu_towers or settings.num_gpus == 0:
        return (), 0
    visible = len(tf.config.list_physical_devices("GPU"))
    own = range(visible) if gpu_ids else task_share(visible)
    count = settings.num_gpus or (min(len(own), 1) if settings.type == "simple" else len(own))
    if any(gpu not in own for gpu in gpu_ids or ()) or count > len(own):
        asked = f"trainer.num_gpus is {count}"
        if gpu_ids:
            asked = f"--gpus {','.join(map(str, gpu_ids))}"
        share = f", of which this Slurm task has {len(own)}" if len(own) < visible else ""
        raise InputError(
            f"{asked}, but TensorFlow sees {visible} GPUs{share}. Check the driver, "
            "CUDA_VISIBLE_DEVICES and the cuda extra, or ask for fewer."
        )
    offered = nvidia.offered_gpus()
    if offered > visible:
        log.warning("%s", missing_gpus_warning(visible, offered))
    # TensorFlow's own list of devices is always in this order.
    return tuple(sorted(gpu_ids or own[:count])), len(own) + max(offered - visible, 0)


def missing_gpus_warning(visible: int, offered: int) -> str:
    """Say that TensorFlow lacks GPUs that the driver shows, and the cure."""
    return (
        f"TensorFlow sees {visible} of {offered} GPUs that the driver shows"
        f"{'' if visible else ', so this runs on the CPU'}. Install CUDA's libraries with "
        "pip install 'tensorpack-launcher[cuda]'; LAUNCHER_VERBOSE=1 shows what is missing. To "
        "use no GPU, set trainer.num_gpus=0."
    )


def gpu_warnings(gpus: tuple[int, ...]) -> list[str]:
    """Say what will fail or be slow on these GPUs. It opens none of them."""
    physical, cudnn = tf.config.list_physical_devices("GPU"), nvidia.library_versions()["cudnn"]
    warnings = []
    for gpu in gpus:
        details = tf.config.experimental.get_device_details(physical[gpu])
        if capability := details.get("compute_capability"):
            name = details.get("device_name", "GPU")
            warnings.append(nvidia.generation_warning(name, capability, cudnn))
    if usable_cpus() < len(gpus) + 1:
        warnings.append(
            f"Too few CPUs ({usable_cpus()}) feed the GPUs ({len(gpus)}). Give the job more, as "
            "with Slurm's --cpus-per-task."
        )
    return list(dict.fromkeys(filter(None, warnings)))


def _claim(gpus: tuple[int, ...]) -> None:
    """Show only `gpus` to all of TensorFlow, and have it take their memory as it needs it.

    Besides our sessions there is the eager context, which `tf.cond` and `map_fn` start, and there
    are libraries' sessions. A process can give each /device:GPU:N only one meaning.
    """
    global _opened
    physical = tf.config.list_physical_devices("GPU")
    try:
        tf.config.set_visible_devices([physical[gpu] for gpu in gpus], "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(physical[gpu], True)
    except RuntimeError:  # the eager context has started, and keeps its GPUs
        kept = tuple(map(physical.index, tf.config.get_visible_devices("GPU")))
        _opened = max(_opened, kept, key=len)
    if any(wanted != opened for wanted, opened in zip(gpus, _opened)):
        raise InputError(
            f"--gpus {','.join(map(str, gpus))}: this process has already opened the GPUs "
            f"{','.join(map(str, _opened))}. Use those, or start another process."
        )
    _opened = max(_opened, gpus, key=len)
