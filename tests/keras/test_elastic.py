"""KerasState and its callbacks. Rank 1 plays the newcomer; tests/elastic has jobs whose workers really change."""

import numpy as np
import pytest

from halay._errors import HostsUpdatedInterrupt, MismatchError
from tests.keras.flavours import ALL, KERAS_3, ON_TENSORFLOW, flavour, hvd, keras, on, tf
from tests.keras.training import ROWS, array, assert_same, data, fit_alone, flat, loss_scaled, network, own, sgd, state


def compiled(optimizer, seed=0, **options):
    model = network(seed)
    model.compile(optimizer=hvd.DistributedOptimizer(optimizer), loss="mse", **options)
    return model


def callback(**methods):
    return type("Callback", (keras.callbacks.Callback,), methods)()


def elastic_callbacks(kept, batches_per_commit=1):
    """In the order of Horovod's guide, in which the commit comes before the counting."""
    return [
        hvd.elastic.CommitStateCallback(kept, batches_per_commit),
        hvd.elastic.UpdateBatchStateCallback(kept),
        hvd.elastic.UpdateEpochStateCallback(kept),
    ]


def fit(kept, callbacks, steps=4, **options):
    arrays = own(data(steps))
    kept.model.fit(*arrays, batch_size=ROWS, shuffle=False, verbose=0, callbacks=callbacks, **options)


def interrupt_at(kept, epoch, batch):
    def on_train_batch_begin(self, number, logs=None):
        if (kept.epoch, number) == (epoch, batch):
            kept.on_hosts_updated()

    return callback(on_train_batch_begin=on_train_batch_begin)


def assert_all_equal(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one, other)


@on(*ALL)
def test_a_worker_joins_a_running_fit():
    """Horovod's issue 2844."""
    kept = hvd.elastic.KerasState(compiled(keras.optimizers.Adam(0.01)), epoch=0, batch=0)
    with pytest.raises(HostsUpdatedInterrupt):
        fit(kept, [interrupt_at(kept, 1, 1), *elastic_callbacks(kept)], epochs=3)
    if hvd.rank() == 1:
        kept = hvd.elastic.KerasState(compiled(keras.optimizers.Adam(0.5), seed=1), epoch=0, batch=0)
    seen = []
    watcher = callback(on_train_batch_begin=lambda self, batch, logs=None: seen.append((kept.epoch, batch)))
    hvd.elastic.run(lambda kept: fit(kept, [*elastic_callbacks(kept), watcher], epochs=3 - kept.epoch))(kept)
    assert seen == [(1, 2), (1, 3), (2, 0), (2, 1), (2, 2), (2, 3)]
    assert (kept.epoch, kept.batch) == (3, 0)
    assert_same(kept.model, fit_alone(keras.optimizers.Adam(0.01), epochs=3))


@on(*ALL)
def test_a_restore_undoes_the_building_of_the_optimizer():
    kinds = [keras.optimizers.Adagrad] + ([keras.optimizers.legacy.Adagrad] if flavour() == "tf_keras" else [])
    for kind in kinds:
        model = network(hvd.rank())
        optimizer = kind(0.1 + hvd.rank(), initial_accumulator_value=0.5)
        kept = hvd.elastic.KerasState(model, optimizer, history=[hvd.rank()])
        kept.sync()

        def step(model=model, optimizer=optimizer):
            optimizer.apply_gradients([(0.5 * weight + 1, weight) for weight in model.trainable_variables])
            return [flat(model), *state(optimizer)]

        first = step()
        kept.history.append(1)
        kept.restore()
        assert kept.history == [0] and kept.model is model and kept.optimizer is optimizer
        assert_same(model, network(0), 0)
        assert_all_equal(step(), first)
        kept.commit()
        second = step()
        for _ in range(2):
            kept.restore()
            assert_all_equal(step(), second)


@on(*ALL)
def test_each_rank_keeps_its_local_variables_and_a_second_model_its_identity():
    model, second = network(hvd.rank()), network(2 + hvd.rank())
    optimizer = hvd.PartialDistributedOptimizer(sgd(), local_layers=model.layers[-1])
    kept = hvd.elastic.KerasState(model, optimizer, second=second)
    kept.sync()
    expected = [*network(0).get_weights()[:2], *network(hvd.rank()).get_weights()[2:]]
    assert_all_equal(model.get_weights(), expected)
    for changed in (model, second):
        changed.set_weights(network(7).get_weights())
    kept.restore()
    assert_all_equal(model.get_weights(), expected)
    assert kept.second is second
    assert_same(second, network(2), 0)


@on(*ALL)
def test_bad_states_say_so():
    with pytest.raises(ValueError, match="must be built first"):
        hvd.elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))
    with pytest.raises(TypeError, match="needs a Keras model"):
        hvd.elastic.KerasState("model")
    kept = hvd.elastic.KerasState(keras.Sequential([keras.Input((3,)), keras.layers.Dense(1 + hvd.rank())]))
    with pytest.raises(MismatchError, match=r'"model weight 0" has shape \(3, 2\) here, and \(3, 1\) there'):
        kept.sync()
    with pytest.raises(ValueError, match="batch=0"):
        hvd.elastic.UpdateBatchStateCallback(kept)
    with pytest.raises(ValueError, match="1 or more"):
        hvd.elastic.CommitStateCallback(kept, 0)


@pytest.mark.slow
@on(*ALL)
@pytest.mark.parametrize("kind", ["accumulation", "moving average", "loss scale", "steps_per_execution", "warm-up"])
def test_an_interruption_changes_nothing(kind):
    def train(interrupted_at):
        def make(seed):
            if kind == "accumulation":
                optimizer = hvd.DistributedOptimizer(sgd(momentum=0.5), backward_passes_per_step=4)
            elif kind == "loss scale":
                scaler = keras.mixed_precision.LossScaleOptimizer
                optimizer = hvd.DistributedOptimizer(scaler(sgd(momentum=0.5), dynamic_growth_steps=4))
            else:
                optimizer = hvd.DistributedOptimizer(sgd(momentum=0.5, use_ema=kind == "moving average"))
            model = network(seed)
            model.compile(optimizer=optimizer, loss="mse", steps_per_execution=1 + (kind == "steps_per_execution"))
            return hvd.elastic.KerasState(model, epoch=0, batch=0)

        def resume(kept, *more):
            warm_up = [hvd.callbacks.LearningRateWarmupCallback(0.1, 3)] * (kind == "warm-up")
            fit(kept, [*more, *warm_up, *elastic_callbacks(kept)[::-1]], epochs=3 - kept.epoch)

        kept = make(0)
        if interrupted_at:
            with pytest.raises(HostsUpdatedInterrupt):
                hvd.elastic.run(lambda kept: None)(kept)
                resume(kept, interrupt_at(kept, *interrupted_at))
            # Without its own sums, a newcomer in place of a survivor would change the step.
            if hvd.rank() == 1 and kind != "accumulation":
                number, kept = kept._number, make(1)
                kept._number = number  # A real newcomer's script would have made no other state.
        hvd.elastic.run(resume)(kept)
        return kept.model

    resumed, expected = train((1, 0)), train(None)
    assert_same(resumed, expected)
    if kind == "loss scale":
        name = "loss_scale" if flavour() == "tf_keras" else "dynamic_scale"
        assert array(getattr(resumed.optimizer, name)) == array(getattr(expected.optimizer, name)) == 2**18


@pytest.mark.slow
@on(*ALL)
def test_a_newcomer_takes_over_a_step_that_is_half_accumulated():
    def make():
        model = network()
        model.compile(optimizer=hvd.DistributedOptimizer(sgd(), backward_passes_per_step=2), loss="mse")
        return hvd.elastic.KerasState(model)

    arrays, kept = data(2), make()
    for part in arrays:
        part[0, 1] = part[0, 0]  # The newcomer's first pass counts as the survivors' mean.
    if hvd.rank() == 0:
        kept.model.train_on_batch(*(part[0, 0] for part in arrays))
    kept.sync()
    kept.model.train_on_batch(*(part[1, hvd.rank()] for part in arrays))
    assert_same(kept.model, fit_alone(sgd(0.2), arrays, passes=2))


@pytest.mark.slow
@on(*ALL)
def test_an_epoch_of_another_length_goes_on_from_the_same_share():
    kept = hvd.elastic.KerasState(compiled(sgd()), epoch=0, batch=0)
    with pytest.raises(HostsUpdatedInterrupt):
        fit(kept, [interrupt_at(kept, 0, 5), *elastic_callbacks(kept)], steps=8)
    seen = []
    watcher = callback(on_train_batch_begin=lambda self, batch, logs=None: seen.append((kept.epoch, batch)))
    with pytest.raises(HostsUpdatedInterrupt):  # In an epoch's last batch.
        fit(kept, [interrupt_at(kept, 0, 3), *elastic_callbacks(kept), watcher], epochs=3)
    assert (kept.epoch, kept.batch) == (1, 0)
    fit(kept, [*elastic_callbacks(kept), watcher], steps=2, epochs=2, initial_epoch=kept.epoch)
    assert seen == [(0, 3), (1, 0), (1, 1)] and kept.epoch == 2


@pytest.mark.slow
@on(*KERAS_3)
def test_a_lost_peer_in_the_middle_of_fit():
    def make():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.5, seed=hvd.rank()), network()])
        model.compile(optimizer=hvd.DistributedOptimizer(loss_scaled(sgd(momentum=0.5))), loss="mse", metrics=["mae"])
        return hvd.elastic.KerasState(model, epoch=0, batch=0)

    expected = make()
    fit(expected, [])
    for last in (0, 3):
        kept = make()

        def leave(self, batch, logs=None, last=last):
            if batch == last and hvd.rank() == 1:
                raise RuntimeError("This rank called shutdown")

        with pytest.raises(Exception, match="called shutdown"):
            fit(kept, [callback(on_train_batch_begin=leave), *elastic_callbacks(kept, 2)])
        kept.restore()
        hvd.shutdown()
        hvd.init()
        assert kept.batch == last // 2 * 2
        hvd.elastic.run(lambda kept: fit(kept, elastic_callbacks(kept)))(kept)
        assert_same(kept.model, expected.model, 0)


@pytest.mark.slow
@on(*ALL)
def test_a_step_that_was_traced_alone_is_traced_again():
    rank = hvd.rank()
    hvd.shutdown()
    hvd.init([rank])
    try:
        model = network()
        model.compile(optimizer=hvd.DistributedOptimizer(sgd()), loss=lambda y, x: hvd.size() * (y - x) ** 2)
        kept = hvd.elastic.KerasState(model)
        fit(kept, [])
    finally:
        hvd.shutdown()
        hvd.init()
    kept.restore()
    hvd.elastic.run(fit)(kept, [])
    assert_same(model, fit_alone(sgd(0.2)))


@pytest.mark.slow
@on(*ON_TENSORFLOW)
def test_sync_batch_normalization_that_was_traced_alone():
    import horovod.tensorflow

    rank, layer = hvd.rank(), horovod.tensorflow.SyncBatchNormalization(epsilon=1e-9)
    normalise = tf.function(lambda x: layer(x, training=True))
    hvd.shutdown()
    hvd.init([rank])
    normalise(tf.ones((1, 1)))
    hvd.shutdown()
    hvd.init()
    np.testing.assert_allclose(normalise(tf.fill((1, 1), float(rank))), [[2 * rank - 1]], atol=1e-3)


@on("tf_keras")
def test_a_state_in_a_sessions_graph():
    for kind in (keras.optimizers.Adam, keras.optimizers.legacy.Adam):
        with tf.Graph().as_default(), tf.compat.v1.Session():
            model = network(hvd.rank())
            kept = hvd.elastic.KerasState(model, kind(0.25 + hvd.rank()))
            kept.sync()
            model.set_weights(network(5).get_weights())
            kept.restore()
            assert_all_equal(model.get_weights(), network(0).get_weights())
            assert keras.backend.get_value(kept.optimizer.learning_rate) == 0.25


@pytest.mark.slow
@on(*ALL)
def test_a_resumed_fit_validates_on_its_own_data():
    kept = hvd.elastic.KerasState(compiled(sgd()), epoch=0, batch=0)
    x, y = own(data(1))
    with pytest.raises(HostsUpdatedInterrupt):
        fit(kept, [interrupt_at(kept, 1, 0), *elastic_callbacks(kept)], epochs=2, validation_data=(x, y + 100))
    hvd.elastic.run(fit)(kept, elastic_callbacks(kept), validation_data=(x, y))
    reported = kept.model.history.history["val_loss"]
    np.testing.assert_allclose(reported, [kept.model.evaluate(x, y, verbose=0)], rtol=1e-5)


@pytest.mark.slow
@on("tf_keras")
def test_a_short_execution_that_was_interrupted_does_not_shorten_later_ones():
    kept, seen = hvd.elastic.KerasState(compiled(sgd(), steps_per_execution=3)), []

    def on_train_batch_end(self, batch, logs=None):
        seen.append(batch)
        if seen == [2, 3]:
            raise HostsUpdatedInterrupt

    hvd.elastic.run(fit)(kept, [callback(on_train_batch_end=on_train_batch_end)])
    assert seen == [2, 3, 2, 3]


@pytest.mark.slow
@on(*ALL)
def test_weights_pair_whichever_layers_are_frozen():
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = keras.layers.Dense(3), keras.layers.Dense(3)

        def call(self, x):
            return self.second(self.first(x))

    block = Block()
    kept = hvd.elastic.KerasState(keras.Sequential([keras.Input((3,)), block]))
    committed = block.first.get_weights()
    block.first.trainable = False
    kept.restore()
    assert_all_equal(block.first.get_weights(), committed)


@pytest.mark.slow
@on(*ALL)
def test_a_restore_into_another_optimizer_says_so():
    kept = hvd.elastic.KerasState(compiled(sgd(momentum=0.5)))
    fit(kept, [])
    kept.commit()
    kept.model.compile(optimizer=hvd.DistributedOptimizer(keras.optimizers.Adam()), loss="mse")
    fit(kept, [])
    with pytest.raises(ValueError, match="Commit right after compiling"):
        kept.restore()


@pytest.mark.slow
@on(*ALL)
def test_optimizers_that_only_look_alike_are_not_synced():
    def build(optimizer, model, layer):
        optimizer.build(model.layers[layer].trainable_variables)
        return hvd.elastic.KerasState(model, optimizer)

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(3)])
    with pytest.raises(MismatchError, match='"optimizer" is RMSprop here, and SGD there'):
        build(keras.optimizers.RMSprop() if hvd.rank() else sgd(momentum=0.5), model, 0).sync()
    with pytest.raises(MismatchError, match='"optimizer" updates other weights here'):
        build(sgd(momentum=0.5), model, hvd.rank()).sync()


@pytest.mark.slow
@on(*ALL)
def test_a_restore_undoes_the_assignment_of_another_model():
    model, optimizer, other = network(0), sgd(), network(1)
    kept = hvd.elastic.KerasState(model, optimizer)
    kept.model, kept.optimizer = other, keras.optimizers.Adam()
    kept.restore()
    assert kept.model is model and kept.optimizer is optimizer
    assert_same(other, network(1), 0)
    kept.model = other
    kept.commit()
    kept.restore()
    assert kept.model is other
