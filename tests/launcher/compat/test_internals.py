"""Each private call and each patch, alone, so that an upgrade that breaks one is named here."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tfv1
import tensorpack
from PIL import Image
from tensorpack.callbacks import monitor
from tensorpack.dataflow import imgaug
from tensorpack.utils import logger

from launcher.compat import onednn
from launcher.compat import tensorflow_internals as of_tensorflow
from launcher.compat import tensorpack_internals as of_tensorpack
from launcher.distributed.determinism import needed_ops
from launcher.distributed.devices import Devices
from launcher.models.base.predictor import Predictor
from launcher.models.base.tower import Tower
from tests.support import eagerly, picture


@pytest.fixture
def session():
    with tf.Graph().as_default(), tfv1.Session() as opened:
        yield opened


def test_a_staging_area_gives_back_what_was_put_in(session):
    value = tf.constant([1.0, 2.0])
    area = of_tensorflow.staging_area([value])
    session.run(area.put([value]))
    assert session.run(tf.nest.flatten(area.get()))[0].tolist() == [1, 2]


def test_a_hooked_session_runs_its_hooks(session):
    fed = tfv1.placeholder(tf.int32, [])
    hook = tfv1.train.FeedFnHook(lambda: {fed: 4})
    assert of_tensorflow.hooked_session(session, [hook]).run(fed + 1) == 5


def test_a_fast_callable_computes_its_fetches(session):
    fed = tfv1.placeholder(tf.int32, [])
    assert of_tensorflow.fast_callable(session, [fed], [3 * fed])(np.array(4, np.int32)) == [12]


def test_feeding_an_initialiser_assigns_the_fed_value(session):
    variable = tfv1.get_variable("v", initializer=1.0)
    session.run(variable.initializer, {of_tensorflow.initial_value_input(variable): 7})
    assert session.run(variable) == 7


def test_every_use_of_a_tensor_can_be_replaced(session):
    old = tf.constant(2)
    result = old * old + old
    of_tensorflow.replace_uses(old, tf.constant(10))
    assert session.run(result) == 110


def test_an_op_can_be_moved(session):
    op = tf.constant(1).op
    of_tensorflow.move_op(op, "/device:CPU:3")
    assert op.device == "/device:CPU:3"


def test_a_random_op_inside_a_loop_is_found_unless_it_was_replaced(session):
    def loop():
        return tf.map_fn(lambda _: tf.random.uniform([]), tf.zeros([3]))

    def left(tensor):
        ops = needed_ops([tensor.op])
        return [name for op in ops for name in of_tensorflow.nested_random_ops(op)]

    with of_tensorflow.replacing_nested_draws(lambda _, turns: [tf.cast(turns[0], tf.float32)]):
        replaced = loop()
    assert (session.run(replaced).tolist(), left(replaced)) == ([0, 1, 2], [])
    assert len(left(loop())) == 1


def test_a_batch_norm_is_folded_into_its_convolution(session):
    x = tf.nn.conv2d(tfv1.placeholder(tf.float32, [1, 1, 1, 1], "x"), [[[[3.0]]]], 1, "SAME")
    y = tfv1.nn.fused_batch_norm(x, [2.0], [1.0], [1.0], [4.0], epsilon=1e-4, is_training=False)
    tf.identity(y[0], "y")
    folded = of_tensorflow.fold_batch_norms(session.graph.as_graph_def())
    assert not any(node.op.startswith("FusedBatchNorm") for node in folded.node)
    tf.import_graph_def(folded, name="folded")
    found = session.run("folded/y:0", {"folded/x:0": [[[[5.0]]]]})
    assert found.item() == pytest.approx(2 * (3 * 5 - 1) / 2 + 1, rel=1e-4)


def test_a_hostlist_is_expanded_in_slurms_order():
    assert of_tensorflow.expand_hostlist("n[9-10],a") == ["n9", "n10", "a"]


def test_a_seekable_trainer_shows_callbacks_any_position_and_runs_their_hooks(session):
    seen = []
    callback = tensorpack.ProcessTensors([tf.constant(6, name="six").name], seen.append)
    trainer = type("Bare", (of_tensorpack.SeekableTrainer,), {"_setup_graph": None})()
    trainer.setup_callbacks([callback], [])
    trainer.use_session(session)
    trainer.seek(global_step=17, epoch_num=3, local_step=2)
    trainer.hooked_sess.run(tf.no_op())
    assert trainer.callbacks == [callback, trainer.monitors]
    assert (callback.global_step, callback.epoch_num, callback.local_step) == (17, 3, 2)
    assert seen == [6]


def test_the_loggers_folder_is_set_and_given_back():
    before = logger.get_logger_dir()
    with of_tensorpack.logger_dir("somewhere"):
        assert logger.get_logger_dir() == "somewhere"
    assert logger.get_logger_dir() == before


def test_a_stock_inferencer_gives_its_scores_without_a_trainer():
    inferencer = tensorpack.ClassificationError(summary_name="error")
    inferencer.before_epoch()
    inferencer.on_fetches([np.array([1, 0, 0, 0])])
    assert of_tensorpack.inferencer_scores(inferencer) == {"error": 0.25}


def test_an_image_summary_holds_the_very_pixels():
    summary = monitor.create_image_summary("name", picture()[None])
    found = Image.open(io.BytesIO(summary.value[0].image.encoded_image_string))
    assert np.array_equal(found, picture())


def test_the_stock_affine_augmentor_turns_an_image():
    turned = imgaug.Affine(rotate_max_deg=40)
    turned.rng = np.random.RandomState(0)
    assert not np.array_equal(turned.augment(picture()), picture())


def printed(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_a_quick_exit_runs_the_exit_handlers_and_flushes():
    done = printed(
        "import atexit; from launcher.compat.startup import exit_quickly\n"
        "atexit.register(print, 'handler'); exit_quickly(5)"
    )
    assert (done.returncode, done.stdout) == (5, "handler\n")


ALLOCATING = """
import ctypes, mmap, re
from launcher.compat import startup
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
def is_in_the_heap():
    address, maps = libc.malloc(20 << 20), open("/proc/self/maps").read()
    ranges = re.findall(r"(?m)^(\\w+)-(\\w+) .*heap", maps)
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)
print(is_in_the_heap())
startup.keep_freed_memory()
print(is_in_the_heap())
pool = mmap.mmap(-1, 16 << 20, mmap.MAP_PRIVATE)
print(" hg" in open("/proc/self/smaps").read())
startup.use_huge_pages()
print(" hg" in open("/proc/self/smaps").read())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the tuning is for Linux")
def test_the_allocator_keeps_large_blocks_and_asks_for_huge_pages():
    in_heap_before, in_heap, huge_before, huge = printed(ALLOCATING).stdout.split()
    assert (in_heap_before, in_heap, huge_before) == ("False", "True", "False")
    assert huge == str(Path("/sys/kernel/mm/transparent_hugepage").exists())


@pytest.mark.parametrize(
    "ending",
    [
        lambda y, x: y,
        lambda y, x: tf.nn.relu(y),
        lambda y, x: tf.nn.relu(x + y) + x,
        lambda y, x: y + x[:, :1],
    ],
)
def test_a_convolution_that_keeps_its_filter_gives_the_same_values(ending):
    rng = np.random.default_rng(0)
    x, weights = (rng.normal(size=size).astype("f") for size in [(2, 5, 5, 16), (3, 3, 16, 16)])

    def with_two_filters(keeps):
        with tf.Graph().as_default(), tfv1.Session() as session:
            images, kernel = (tfv1.placeholder(tf.float32, a.shape) for a in (x, weights))
            conv = tf.nn.conv2d(images, kernel, 1, "SAME")
            result = tf.identity(ending(tf.nn.bias_add(conv, x[0, 0, 0]), images))
            if keeps:
                onednn.keep_filter(conv.op)
            return [session.run(result, {images: x, kernel: w}) for w in (weights, -weights)]

    (wanted, other), (first, second) = with_two_filters(False), with_two_filters(True)
    np.testing.assert_allclose(first, wanted, atol=1e-4)
    assert np.array_equal(second, first)
    assert not np.allclose(other, wanted)


def test_tensorflow_still_describes_a_gpu_by_its_name_and_pci_address():
    library = Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")
    if not tf.test.is_built_with_cuda():
        pytest.skip("this TensorFlow has no GPU support")
    content = library.read_bytes()
    assert b", name: \0" in content
    assert b", pci bus id: \0" in content
    assert of_tensorflow.gpu_descriptions(tfv1.ConfigProto(device_count={"GPU": 0})) == []


def test_a_graph_reads_an_eager_tensor_as_a_constant(session):
    assert session.run(eagerly(lambda: tf.constant([2.0])) * tf.ones([1])) == [2]


@pytest.mark.parametrize("known", [True, False])
def test_a_single_image_is_convolved_twice_with_the_same_result(known, session, monkeypatch):
    monkeypatch.setattr(onednn, "single_images_are_slow", lambda: True)
    image = picture(size=(5, 5))[None].astype(np.float32)
    expected = np.add.reduceat(np.add.reduceat(image[:, :4, :4], [0, 2], 1), [0, 2], 2).sum(3)

    def pooled(x):
        y = tf.nn.conv2d(x, tf.ones([2, 2, 3, 1]), 2, "VALID")[..., 0]
        return {"rows": y, "mean": tf.reduce_mean(y), "table": tf.range(2)}

    if known:
        outputs = pooled(tf.constant(image))
        onednn.double_single_images(session.graph)
        assert outputs["rows"].op.inputs[0].op.inputs[0].shape[0] == 2
        found = session.run(outputs)
    else:
        found = Predictor(pooled, {}, Devices(), Tower())(image)
    assert found["rows"].tolist() == expected.tolist()
    assert (found["mean"], found["table"].tolist()) == (expected.mean(), [0, 1])
