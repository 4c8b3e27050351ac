import numpy as np
import pytest

from tests.keras.flavours import ALL, ON_TENSORFLOW, flavour, hvd, keras, on, tf
from tests.keras.training import (
    ROWS,
    array,
    assert_same,
    data,
    fit,
    fit_alone,
    fit_ranks,
    flat,
    layers,
    network,
    own,
    sgd,
)  # fmt: skip


def broadcast(**options):
    return [hvd.callbacks.BroadcastGlobalVariablesCallback(1, **options)]


@on(*ALL)
@pytest.mark.parametrize("is_built", [True, False])
def test_the_first_step_starts_from_the_roots_weights(is_built):
    model = network(hvd.rank()) if is_built else keras.Sequential(layers(hvd.rank()))
    fit_ranks(hvd.DistributedOptimizer(sgd(momentum=0.9)), model=model, callbacks=broadcast())
    assert_same(model, fit_alone(sgd(momentum=0.9), model=network(1)))


@on(*ALL)
def test_only_the_root_has_restored_a_checkpoint(tmp_path):
    expected, model = fit_alone(keras.optimizers.Adam(0.05)), network(5)
    model.compile(optimizer=hvd.DistributedOptimizer(keras.optimizers.Adam(0.5)), loss="mse")
    if hvd.rank() == 1:
        expected.save(tmp_path / "model.keras")
        model = hvd.load_model(tmp_path / "model.keras")
    assert_same(fit_ranks(None, model=model, callbacks=broadcast()), fit_alone(None, model=expected))


@on(*ON_TENSORFLOW)
def test_a_step_that_cannot_be_traced_is_followed_by_the_broadcast():
    class Eager(keras.Sequential):
        def train_step(self, batch):
            batch[0].numpy()
            return super().train_step(batch)

    optimizer = hvd.DistributedOptimizer(sgd())
    model = fit_ranks(optimizer, model=Eager(layers(hvd.rank())), callbacks=broadcast(), run_eagerly=True)
    assert_same(model, model)


@on(*ALL)
def test_local_variables_and_their_optimizer_state_may_differ_in_shape():
    local = keras.Sequential([keras.Input((3,)), keras.layers.Dense(5 + hvd.rank()), keras.layers.Dense(3)])
    model, before = keras.Sequential([keras.Input((3,)), local, network(hvd.rank())]), flat(local)
    optimizer = hvd.PartialDistributedOptimizer(sgd(0.0, momentum=0.9), local_layers=local)
    fit_ranks(optimizer, model=model, callbacks=broadcast(local_variables=local.weights))
    np.testing.assert_array_equal(flat(local), before)
    assert_same(model.layers[1], network(1))
    with pytest.raises(ValueError, match="must be variables"):
        broadcast(local_variables=[local])


@on(*ALL)
def test_early_stopping_stops_all_ranks_at_the_same_epoch():
    scores = [[5, 4, 3, 2, 1, 0], [5, 5.5, 6, 9, 9, 9]][hvd.rank()]
    score = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch]))
    callbacks = [score, hvd.callbacks.MetricAverageCallback(), keras.callbacks.EarlyStopping("score", mode="min")]
    history = fit_ranks(hvd.DistributedOptimizer(sgd()), callbacks=callbacks, epochs=6).history.history
    assert history["score"] == [5, 4.75, 4.5, 5.5]
    np.testing.assert_allclose(history["loss"], fit_alone(sgd(), epochs=4).history.history["loss"], rtol=1e-5)


@on(*ALL)
def test_metrics_that_are_arrays_or_text_or_on_one_rank():
    logs = {"each": np.array([1.0, 2.0]) * hvd.rank(), "note": f"rank {hvd.rank()}"}
    logs |= {"val_loss": 3.0} if hvd.rank() == 0 else {}
    hvd.callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    assert logs.pop("each").tolist() == [0.5, 1.0]
    assert logs == {"note": f"rank {hvd.rank()}", "val_loss": 3.0}


@on(*ALL)
def test_a_warm_up_and_then_schedules():
    rates, optimizer = [], hvd.DistributedOptimizer(sgd())
    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.02, 0.5, start_epoch=3, end_epoch=5),
        hvd.callbacks.LearningRateScheduleCallback(0.01, lambda epoch: epoch, start_epoch=5, staircase=False),
    ]
    record = keras.callbacks.Callback()
    record.on_train_batch_end = lambda *_, **__: rates.append(float(array(record.model.optimizer.learning_rate)))
    model = fit_ranks(optimizer, data(2), callbacks=[*callbacks, record], epochs=6)
    np.testing.assert_allclose(np.array(rates) * 100, [5, 6, 7, 8, 8, 8, 2, 2, 1, 1, 5, 5.5], rtol=1e-5)
    np.testing.assert_allclose(model.history.history["lr"], rates[1::2])


@pytest.mark.slow
@on(*ALL)
def test_a_warm_up_ends_at_the_full_rate_with_steps_per_execution():
    optimizer, warm_up = hvd.DistributedOptimizer(sgd()), hvd.callbacks.LearningRateWarmupCallback(0.08, 1)
    fit_ranks(optimizer, callbacks=[warm_up], steps_per_execution=2)
    assert array(optimizer.learning_rate) == pytest.approx(0.08)


@on(*ALL)
@pytest.mark.parametrize("corrects", [True, False])
def test_momentum_correction_stops_the_velocity_with_the_rate(corrects):
    kinds = [keras.optimizers.SGD] + ([keras.optimizers.legacy.SGD] if flavour() == "tf_keras" else [])
    for kind in kinds:
        model = fit_ranks(hvd.DistributedOptimizer(kind(0.1, momentum=0.9)))
        before, schedule = flat(model), hvd.callbacks.LearningRateScheduleCallback(1e-9, 1.0, 0, None, True, corrects)
        fit_ranks(None, model=model, callbacks=[schedule])
        assert np.allclose(flat(model), before, atol=1e-6) == corrects


@pytest.mark.slow
@on(*ALL)
def test_a_rate_that_cannot_be_scheduled():
    decaying, warm_up = keras.optimizers.schedules.CosineDecay(0.1, 10), hvd.callbacks.LearningRateWarmupCallback(0.1)
    with pytest.raises(ValueError, match="is a schedule"):
        fit_ranks(sgd(decaying), callbacks=[warm_up])
    model = network()
    model.compile(optimizer=sgd(), loss="mse")
    with pytest.raises(ValueError, match="Pass steps_per_epoch"):
        model.fit((tuple(own(data())) for _ in range(3)), callbacks=[warm_up], verbose=0)


@pytest.mark.slow
@on(*ALL)
def test_the_best_model_is_the_one_kept(tmp_path):
    best, weights = hvd.callbacks.BestModelCheckpoint("score", mode="min"), []
    with pytest.raises(ValueError, match="nowhere to save"):
        fit_ranks(sgd(), callbacks=[best])
    best.filepath, model = str(tmp_path / f"{hvd.rank()}.keras"), network()

    def score(epoch, logs):
        logs["score"] = [2.0, 1.0, 3.0][epoch]
        weights.append(flat(model))

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=score), best]
    fit_ranks(hvd.DistributedOptimizer(sgd()), model=model, callbacks=callbacks, epochs=3)
    np.testing.assert_array_equal(flat(keras.models.load_model(best.filepath)), weights[1])


@on("tf_keras")
def test_tf_keras_in_a_session():
    def train(make_optimizer, arrays, rows, seed, callbacks=list):
        with tf.Graph().as_default():
            model = fit(network(seed), make_optimizer(), arrays, rows, callbacks())
            return flat(model), hvd.allreduce(float(hvd.rank()))

    def plain():
        return keras.optimizers.legacy.SGD(0.1, momentum=0.5)

    def distributed():
        return hvd.DistributedOptimizer(plain(), backward_passes_per_step=2, average_aggregated_gradients=True)

    def callbacks():
        return [*broadcast(), hvd.callbacks.MetricAverageCallback(), hvd.callbacks.LearningRateScheduleCallback(0.1, 1)]

    actual, mean = train(distributed, own(data()), ROWS, hvd.rank(), callbacks)
    expected, _ = train(plain, [part.reshape(-1, part.shape[-1]) for part in data()], 4 * ROWS, 1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert mean == 0.5


@on(*ALL)
def test_an_optimizer_that_is_wrapped_after_training_reduces():
    model = fit_alone(sgd())
    hvd.DistributedOptimizer(model.optimizer)
    assert_same(fit_ranks(None, model=model, callbacks=broadcast()), fit_alone(None, model=fit_alone(sgd())))
