"""A process whose TensorFlow lists GPUs that are not there.

Its Python side then does all that it does with real ones, and soft placement runs the ops on the
CPU. That shows what the launcher asks for, and nothing of how a GPU computes.
"""

import json
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher.distributed import nvidia

_NVML = """
from types import SimpleNamespace

class NVMLError(Exception):
    pass

def nvmlDeviceGetHandleByUUID(uuid):
    if uuid not in map(nvmlDeviceGetUUID, range({count})):
        raise NVMLError
    return int(uuid.removeprefix("GPU-slot"))

nvmlMemory_v2 = 2
nvmlInit = nvmlShutdown = lambda: None
nvmlSystemGetDriverVersion = lambda: "570.1"
nvmlDeviceGetCount = lambda: {count}
nvmlDeviceGetHandleByIndex = int
nvmlDeviceGetUUID = "GPU-slot{{}}".format
nvmlDeviceGetName = "Model {{}}".format
nvmlDeviceGetPciInfo = lambda index: SimpleNamespace(busId=f"00000000:{{index}}B:00.0")
nvmlDeviceGetUtilizationRates = lambda index: SimpleNamespace(gpu=10 * index)
nvmlDeviceGetMemoryInfo = lambda index, version: SimpleNamespace(used=1000 * index << 20)
"""


def driver_with(count, monkeypatch=None):
    """Make NVML show `count` GPUs, to this process and to those that it starts."""
    path = Path("driver/pynvml.py").absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(_NVML.format(count=count))
    patch = monkeypatch or pytest.MonkeyPatch()
    patch.setattr(nvidia, "pynvml", SimpleNamespace(**runpy.run_path(str(path))))
    patch.setenv("PYTHONPATH", str(path.parent), prepend=os.pathsep)


def pretend(count, capability="8.0", after=None):
    """List `count` GPUs, in the reverse of the driver's order, and note which are opened."""
    from tensorflow.core.protobuf.config_pb2 import ConfigProto
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.client import pywrap_tf_session
    from tensorflow.python.eager import context

    from launcher.distributed import devices

    if after:
        after()
    driver_with(count)
    names = ["CPU:0", *(f"GPU:{number}" for number in range(count))]
    pywrap_tfe.TF_ListPhysicalDevices = lambda: [f"/physical_device:{n}".encode() for n in names]
    pywrap_tfe.TF_GetDeviceDetails = lambda _: {
        "device_name": "Pretender",
        "compute_capability": capability,
    }
    context.context()._physical_devices = None
    devices.gpu_descriptions = lambda config: [
        f"device: {number}, name: Pretender, pci bus id: 0000:{count - 1 - int(number)}b:00.0, "
        f"compute capability: {capability}"
        for number in config.gpu_options.visible_device_list.split(",")
    ]

    def note(kind, config):
        if config.device_count.get("GPU", count):
            options = config.gpu_options
            with Path("opened.jsonl").open("a") as file:
                print(
                    json.dumps([kind, options.visible_device_list, options.allow_growth]), file=file
                )

    session_options = pywrap_tf_session.TF_NewSessionOptions
    context_options = pywrap_tfe.TFE_ContextOptionsSetConfig

    def noted_session(target, config):
        note("session", config)
        return session_options(target=target, config=config)

    def noted_context(options, config):
        note("eager", ConfigProto.FromString(config))
        return context_options(options, config)

    pywrap_tf_session.TF_NewSessionOptions = noted_session
    pywrap_tfe.TFE_ContextOptionsSetConfig = noted_context


def opened():
    """Give each different (who, visible GPUs, memory growth) that opened a GPU."""
    path = Path("opened.jsonl")
    lines = path.read_text().splitlines() if path.exists() else []
    return {tuple(json.loads(line)) for line in lines}
