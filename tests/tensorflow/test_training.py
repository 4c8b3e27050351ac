"""Ranks on their parts of each batch against one process on the whole of it."""

import numpy as np
import pytest
import tensorflow as tf

import halay.tensorflow as hvd

pytestmark = pytest.mark.ranks(2)
v1 = tf.compat.v1
STEPS = 12


class Model:
    """Has a sparse gradient, dense ones, and a variable that is never used."""

    def __init__(self, seed, make_variable=tf.Variable):
        rng = np.random.default_rng(seed)
        self.variables = [make_variable(rng.normal(size=shape)) for shape in ((9, 4), (4, 3), (3,), (2,))]

    def loss(self, words, targets):
        table, weight, bias, _ = self.variables
        return tf.reduce_mean((tf.tanh(tf.gather(table, words)) @ weight + bias - targets) ** 2)


def batches(is_distributed, passes=1):
    rng = np.random.default_rng(1)
    for _ in range(STEPS):
        words, targets = rng.integers(9, size=12), rng.normal(size=(12, 3))
        if not is_distributed:
            yield words, targets
            continue
        for part in np.split(np.arange(12), hvd.size() * passes)[hvd.rank() :: hvd.size()]:
            yield words[part], targets[part]


def assert_equal_to_one_process(ours, reference, atol=1e-12):
    for found, expected in zip(ours, reference, strict=True):
        np.testing.assert_allclose(found, expected, atol=atol, rtol=0)
    assert len(set(hvd.allgather_object(b"".join(np.asarray(value).tobytes() for value in ours)))) == 1


def train_with_tape(distribute, wrap=lambda step: step, rate=0.1):
    model = Model(hvd.rank() if distribute else 0)
    if distribute:
        hvd.broadcast_variables(model.variables, 0)

    @wrap
    def step(words, targets):
        with tf.GradientTape() as tape:
            loss = model.loss(words, targets)
        grads = (distribute(tape) if distribute else tape).gradient(loss, model.variables)
        assert grads[-1] is None
        for variable, grad in zip(model.variables, grads[:-1], strict=False):
            variable.assign_sub(rate * tf.convert_to_tensor(grad))

    for batch in batches(bool(distribute)):
        step(*batch)
    return model.variables


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)], ids=["eager", "function", "xla"]
)
def test_a_tape_loop(wrap):
    assert_equal_to_one_process(train_with_tape(hvd.DistributedGradientTape, wrap), train_with_tape(None))


@pytest.mark.parametrize(
    ("options", "rate", "atol"),
    [
        ({"op": hvd.Sum}, 0.05, 1e-12),
        ({"gradient_predivide_factor": 4.0, "groups": 2}, 0.1, 1e-12),
        ({"sparse_as_dense": True}, 0.1, 1e-12),
        ({"compression": hvd.Compression.fp16}, 0.1, 2e-3),
    ],
    ids=["sum", "predivide", "dense", "fp16"],
)
def test_tape_options(options, rate, atol):
    ours = train_with_tape(lambda tape: hvd.DistributedGradientTape(tape, **options), tf.function, rate)
    assert_equal_to_one_process(ours, train_with_tape(None), atol)


def test_a_tape_is_a_tape():
    x, y = tf.constant(hvd.rank() + 1.0), tf.Variable(1.0)
    with hvd.DistributedGradientTape(tf.GradientTape(persistent=True), op=hvd.Sum) as tape:
        tape.watch(x)
        square = x * x
    assert isinstance(tape, tf.GradientTape)
    assert tape.gradient(square, x) == tape.jacobian(square, x) == 6
    assert tape.gradient(square, {"x": x, "y": y}) == {"x": 6, "y": None}
    assert tape.gradient(square, y, unconnected_gradients="zero") == 0
    assert hvd.DistributedGradientTape(tape).gradient(square, x) == 3


def test_gradients_that_differ_between_ranks_are_a_mismatch():
    variables = [tf.Variable(1.0), tf.Variable(1.0)]
    with tf.GradientTape() as tape:
        loss = variables[hvd.rank()] * 2
    with pytest.raises(tf.errors.FailedPreconditionError, match='"gradient 0".*"gradient 1"'):
        hvd.DistributedGradientTape(tape).gradient(loss, variables)


@pytest.mark.parametrize("scales", [True, False])
def test_local_layers(scales):
    shared, local = (tf.keras.layers.Dense(units, use_bias=False) for units in (1, hvd.rank() + 1))
    x = tf.constant([[hvd.rank() + 1.0]])
    with pytest.raises(ValueError, match="no weights yet"):
        hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=local)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(shared(x)) + tf.reduce_sum(local(x))
    tape = hvd.PartialDistributedGradientTape(tape, local_layers=local, scale_local_gradients=scales)
    ((_, local_grad),), ((_, shared_grad),) = tape.get_local_and_global_gradients(loss, [local.kernel, shared.kernel])
    assert shared_grad == 1.5
    assert local_grad.numpy().tolist() == [[(hvd.rank() + 1) / (2 if scales else 1)] * (hvd.rank() + 1)]


def train_in_session(is_distributed, passes=1, by_hand=False, use_resource=True):
    with tf.Graph().as_default():
        model = Model(hvd.rank() * is_distributed, lambda value: v1.Variable(value, use_resource=use_resource))
        words, targets = v1.placeholder(tf.int64, [None]), v1.placeholder(tf.float64, [None, 3])
        optimizer, hooks = v1.train.AdamOptimizer(0.05), []
        if is_distributed:
            optimizer = hvd.DistributedOptimizer(
                optimizer, backward_passes_per_step=passes, average_aggregated_gradients=True
            )
            hooks = [hvd.BroadcastGlobalVariablesHook(0)]
        loss, step = model.loss(words, targets), v1.train.get_or_create_global_step()
        if by_hand:
            train = optimizer.apply_gradients(
                zip(tf.gradients(loss, model.variables), model.variables, strict=True), step
            )
        else:
            train = optimizer.minimize(loss, step)
        with v1.train.MonitoredTrainingSession(hooks=hooks) as session:
            for batch in batches(is_distributed, passes):
                session.run(train, dict(zip((words, targets), batch, strict=True)))
            assert session.run(step) == STEPS * passes
            return session.run(model.variables)


@pytest.mark.parametrize(
    "options",
    [{}, {"passes": 3}, {"by_hand": True}, {"passes": 2, "by_hand": True}, {"use_resource": False}],
    ids=lambda options: "-".join(options) or "plain",
)
def test_a_monitored_session(options):
    assert_equal_to_one_process(train_in_session(True, **options), train_in_session(False), 1e-9)


def test_a_v1_optimizer_leaves_no_gradient_unreduced():
    first, second = tf.Variable(0.0), tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), op=hvd.Sum)
    optimizer.minimize(lambda: first * (hvd.rank() + 1), var_list=[first])
    optimizer.apply_gradients([(tf.constant(hvd.rank() + 1.0), first)])
    assert first == -6
    pairs = optimizer.compute_gradients(lambda: first * 1, [first])
    optimizer.apply_gradients([*pairs, (tf.constant(1.0), second)])
    assert (first, second) == (-8, -2)
    for pair in optimizer.compute_gradients(lambda: first + second, [first, second]):
        optimizer.apply_gradients([pair])
    assert (first, second) == (-10, -4)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, -18), ({"op": hvd.Sum}, -36), ({"backward_passes_per_step": 2}, -36)]
)
def test_several_train_ops_for_one_variable(options, expected):
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.Variable(0.0, use_resource=True)
        small, large = (weight * float(scale * (hvd.rank() + 1)) for scale in (1, 10))
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), **options)
        computed = [optimizer.compute_gradients(loss) for loss in (small, large)]
        steps = [optimizer.apply_gradients([(tf.clip_by_value(grad, -99, 99), weight)]) for ((grad, _),) in computed]
        steps.append(optimizer.apply_gradients([(tf.gradients(small, weight)[0], weight)]))
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        for step in steps * options.get("backward_passes_per_step", 1):
            session.run(step)
        assert session.run(weight) == expected

        optimizer.compute_gradients(small)
        if options:
            with pytest.raises(ValueError, match="cannot tell"):
                optimizer.apply_gradients([(v1.placeholder(tf.float32, []), weight)])
