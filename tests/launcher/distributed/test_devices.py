"""As near to GPUs as a machine without any can get."""

import contextlib
import itertools
from pathlib import Path

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import launcher
from launcher.assembly.request import Request
from launcher.distributed.devices import Devices
from launcher.models import registry
from tests.harness.bare import built_trainer
from tests.harness.compare_runs import differences
from tests.support import VARIANTS, tiny_config


@contextlib.contextmanager
def graph_for_two_gpus(name, config):
    with built_trainer(name, Request(config), Devices(gpus=(0, 1)), fake=False):
        yield tf.compat.v1.get_default_graph().get_operations()


def places(ops, kind):
    return {(op.name.startswith("tower1"), op.device) for op in ops if op.type == kind}


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["replicated", "parameter-server"])
def test_variables_towers_and_reductions_are_placed_as_the_trainer_says(trainer):
    own_gpu = {(False, "/device:GPU:0"), (True, "/device:GPU:1")}
    with graph_for_two_gpus("vqvae", tiny_config("vqvae", trainer={"type": trainer})) as ops:
        weights = [op for op in ops if "coder/" in op.name]
        reductions = [
            (op.device, op.get_attr("communication_hint"))
            for op in ops
            if op.type == "CollectiveReduceV2"
        ]
        assert (
            places(ops, "Conv2D")
            == places(ops, "Conv2DBackpropFilter")
            == places(ops, "Unstage")
            == own_gpu
        )
        if trainer == "replicated":
            assert places(weights, "VarHandleOp") == own_gpu
            assert {op.device for op in ops if op.type == "ResourceApplyAdam"} == {
                "/device:GPU:0",
                "/device:GPU:1",
            }
            assert reductions == [("/device:GPU:0", b"nccl"), ("/device:GPU:1", b"nccl")]
        else:
            assert (
                places(weights, "VarHandleOp")
                == places(ops, "ResourceApplyAdam")
                == {(False, "/device:CPU:0")}
            )
            assert not reductions


@pytest.mark.cases(slow=["replicated"])
@pytest.mark.parametrize("trainer", ["replicated", "parameter-server"])
def test_synchronised_batch_norm_sums_by_nccl_in_one_order(trainer):
    config = tiny_config("hovernet", trainer={"type": trainer, "sync_batch_norm": True})
    with graph_for_two_gpus("hovernet", config) as ops:
        sums = [op for op in ops if op.type == "CollectiveReduceV2"]
    assert {op.get_attr("communication_hint") for op in sums} == {b"nccl"}
    keys = []
    for device in ("/device:GPU:0", "/device:GPU:1"):
        own = [op for op in sums if op.device == device]
        assert len(own) > 8
        assert all(before in after.control_inputs for before, after in itertools.pairwise(own))
        keys.append([int(tf.get_static_value(op.inputs[3])) for op in own])
    assert keys[0] == keys[1]


@pytest.mark.cases(
    slow=[
        "vqvae",
        "pixelcnn",
        "transformer",
        "diffusion",
        "vae",
        "embedding",
        "resnet",
        "segmentation",
        "hovernet",
        "detection",
        "instances",
        "pose",
    ]
)
@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow has no GPU kernels")
@pytest.mark.parametrize("name", [*registry.BUILTIN, *VARIANTS])
def test_each_op_of_a_tower_has_a_gpu_kernel(name, trained):
    config = tiny_config(
        name, trained, trainer={"type": "replicated", "sync_batch_norm": name == "hovernet"}
    )
    with graph_for_two_gpus(name.split("/")[0], config) as ops:
        kinds = {op.type for op in ops if "GPU" in op.device}
    devices = {
        kind: {kernel.device_type for kernel in kernels.get_registered_kernels_for_op(kind).kernel}
        for kind in kinds
    }
    assert len(kinds) > 20
    assert [kind for kind in kinds if not devices[kind] & {"GPU", "DEFAULT"}] == []


@pytest.mark.gpu
@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="no GPU")
@pytest.mark.parametrize("name", registry.BUILTIN)
def test_a_run_on_a_gpu_resumes_bit_for_bit(name, trained, stop_after):
    config = tiny_config(name, trained, trainer={"num_gpus": 1})
    launcher.run(name, config=config, dir="undisturbed")
    stop_after(3)
    with pytest.raises(launcher.Stopped):
        launcher.run(name, config=config, dir="run")
    launcher.run(name, config=config, dir="run")
    assert differences(Path("run"), Path("undisturbed")) == []


@pytest.mark.gpu
@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="no GPU")
def test_the_doctor_passes_on_all_gpus(spawn):
    process = spawn("doctor")
    assert process.wait(3600) == 0, process.output
