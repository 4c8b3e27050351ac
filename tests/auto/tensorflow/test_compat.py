"""Pins the private API that `halay._auto.tensorflow._compat` uses. It patches nothing for longer than a test."""

from unittest import mock

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow")

from halay._auto.tensorflow import _compat, checksums  # noqa: E402


def assert_reaches(slots, action):
    for owner, name in slots:
        original, calls = getattr(owner, name), []

        def spy(*args, original=original, calls=calls, **kwargs):
            calls.append(args)
            return original(*args, **kwargs)

        with mock.patch.object(owner, name, spy):
            action()
        assert calls, name


def test_random_numbers_pass_their_slots():
    def draw():
        for function in (tf.random.uniform, tf.random.normal, tf.random.truncated_normal):
            function([2])
        for function in (tf.random.stateless_uniform, tf.random.stateless_normal, tf.random.stateless_truncated_normal):
            function([2], [1, 2])
        tf.random.uniform([2], 0, 5, tf.int32)
        tf.random.stateless_uniform([2], [1, 2], 0, 5, tf.int32)
        tf.random.Generator.from_non_deterministic_state().normal([2])

    others = [_compat.KEY_OF_SEED, _compat.SEEDS_OF_OP, _compat.SYSTEM_ENTROPY, _compat.GENERATOR_STEP]
    assert_reaches([*_compat.STATEFUL_DRAWS, *_compat.STATELESS_DRAWS, *others], draw)


def test_updates_and_tapes_pass_their_slots():
    def update():
        variable = tf.Variable([1.0])
        with tf.GradientTape():
            variable.assign([2.0]), variable.assign_add([1.0]), variable.assign_sub([1.0])
        variable.scatter_nd_add([[0]], [1.0]), variable.scatter_add(tf.IndexedSlices([1.0], [0]))
        tf.compat.v1.nn.fused_batch_norm(tf.ones([1, 1, 1, 1]), [1.0], [0.0])
        tf.print("", end="")

    scatters = [slot for slot in _compat.SCATTERS if slot[1] in ("resource_scatter_add", "resource_scatter_nd_add")]
    assert len(scatters) >= 2
    others = [_compat.TAPE_STARTS, _compat.TAPE_STOPS, _compat.FUSED_BATCH_NORM, _compat.PRINT]
    assert_reaches([*_compat.ASSIGNMENTS, *scatters[:1], *others], update)
    assert_reaches([_compat.VECTORIZE], lambda: tf.vectorized_map(tf.square, tf.ones(2)))


def test_files_pass_their_slots(tmp_path):
    files, folder = tf.io.gfile, str(tmp_path / "folder")

    def write():
        files.mkdir(folder), files.makedirs(f"{folder}/a")
        checkpoint = tf.train.Checkpoint()
        checkpoint.restore(checkpoint.save(f"{folder}/saved"))
        with files.GFile(f"{folder}/b", "w") as file:
            file.write("b")
        files.copy(f"{folder}/b", f"{folder}/c"), files.rename(f"{folder}/c", f"{folder}/d")
        files.GFile(f"{folder}/d").read(), files.stat(folder), files.listdir(folder), files.glob(f"{folder}/*")
        files.exists(folder), files.remove(f"{folder}/d"), files.rmtree(folder)

    others = [_compat.WRITABLE_FILE, _compat.CHECKPOINT_SAVE, _compat.CHECKPOINT_RESTORE]
    assert_reaches([*_compat.FILE_CHANGES, *_compat.FILE_READS, *others], write)


def test_a_pipeline_can_be_read_back():
    dataset = tf.data.Dataset.range(9).map(lambda x: {"y": x * 2}, 2).shuffle(4, 7).skip(1).take(5).repeat(3)
    dataset = dataset.batch(2, True).prefetch(1)
    slots = [_compat.DATASET_ITER, _compat.NEXT, _compat.NEXT_AS_OPTIONAL]
    assert_reaches(slots, lambda: (next(iter(dataset)), iter(dataset).get_next_as_optional()))
    stages = []
    while stage := _compat.last_stage(dataset):
        stages.append(stage)
        dataset = stage.source
    assert [(stage.kind, *stage.settings) for stage in stages] == [
        *[("prefetch",), ("batch", 2, True), ("repeat", 3), ("take", 5)],
        *[("skip", 1), ("shuffle", 4, 7, True), ("map", 2)],
    ]
    assert _compat.apply_map(stages[-1], tf.constant(4, tf.int64)) == {"y": 8}


def test_functions():
    class Model(tf.Module):
        @tf.function(jit_compile=True)
        def __call__(self, x):
            return x + 1

    model = Model()
    twin = _compat.uncompiled_twin(model.__call__)
    assert _compat.instance_of(model.__call__) is model
    assert _compat.is_compiled(model.__call__)
    assert not _compat.is_compiled(twin)
    assert twin(tf.constant(1)) == _compat.body_of(model.__call__)(1) == 2


def test_tracking_attributes_are_told_from_a_modules_own():
    module = tf.Module()
    before = set(vars(module))
    module.weight = tf.Variable(0.0)
    added = vars(module).keys() - before
    assert len(added) > 1 and [name for name in added if not _compat.is_tracking_attribute(name)] == ["weight"]


def test_special_traces_are_kept_apart(monkeypatch):
    context = _compat.function_context
    monkeypatch.setattr(context, "make_function_context", context.make_function_context)
    special = []
    _compat.keep_traces_apart(lambda: bool(special))
    function = tf.function(lambda: len(special))
    assert function() == 0
    special.append(True)
    assert function() == 1
    special.clear()
    assert function() == 0


def test_a_recorded_gradient_and_the_ops_of_a_thread():
    x, seen = tf.constant(1.0), []
    with tf.GradientTape() as tape, _compat.watching_ops(lambda op_type, *_: seen.append(op_type)):
        tape.watch(x)
        with _compat.unrecorded():
            y = tf.sin(x)
    with _compat.recording(tape):
        _compat.record_gradient([y], [x], lambda grad: [grad * 3])
    assert tape.gradient(y, x) == 3
    assert "Sin" in seen


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint8"])
def test_checksums_see_the_order_of_rows_and_one_changed_value_but_not_rounding(dtype):
    batch = (np.random.default_rng(0).random((100, 30)) * 200).astype(dtype)
    changed = batch.copy()
    changed[77, 5] += 1

    def agrees(other):
        return checksums.agree(*(checksums.of_tensors([each]).numpy() for each in (batch, other)))

    assert not agrees(batch[::-1].copy())
    assert not agrees(changed)
    assert agrees(np.nextafter(batch, np.inf) if "float" in dtype else batch.copy())
