"""Two ranks equal one process on the joined batch."""

import numpy as np
import pytest

from tests.keras.flavours import ALL, KERAS_3, ON_TENSORFLOW, flavour, hvd, keras, on
from tests.keras.training import (
    ROWS,
    array,
    assert_same,
    data,
    fit,
    fit_alone,
    fit_ranks,
    flat,
    loss_scaled,
    network,
    own,
    sgd,
)  # fmt: skip


@on(*ALL)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"global_clipnorm": 0.3},
        pytest.param({"clipnorm": 0.1}, marks=pytest.mark.slow),
        pytest.param({"clipvalue": 0.05}, marks=pytest.mark.slow),
        pytest.param({"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3}, marks=pytest.mark.slow),
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_fit(options):
    model = fit_ranks(hvd.DistributedOptimizer(keras.optimizers.Adam(0.05, **options)))
    assert_same(model, fit_alone(keras.optimizers.Adam(0.05, **options)))


@pytest.mark.slow
@on(*ALL)
@pytest.mark.parametrize("mode", ["run_eagerly", "steps_per_execution"])
def test_modes(mode):
    options = {mode: True if mode == "run_eagerly" else 2}
    assert_same(fit_ranks(hvd.DistributedOptimizer(sgd()), **options), fit_alone(sgd()))


@on(*ON_TENSORFLOW)
@pytest.mark.parametrize("passes", [1, 2])
def test_xla(passes):
    optimizer = hvd.DistributedOptimizer(sgd(), backward_passes_per_step=passes, average_aggregated_gradients=True)
    assert_same(fit_ranks(optimizer, jit_compile=True), fit_alone(sgd(), passes=passes))


@pytest.mark.slow
@on("torch")
def test_torch_compile():
    assert_same(fit_ranks(hvd.DistributedOptimizer(sgd()), jit_compile=True), fit_alone(sgd()))


@on(*ALL)
def test_a_sum_is_taken_once():
    assert_same(fit_ranks(hvd.DistributedOptimizer(sgd(0.05), op=hvd.Sum)), fit_alone(sgd(0.1)))


@on(*ALL)
@pytest.mark.parametrize("averages", [False, True])
def test_backward_passes_per_step(averages):
    plain = sgd(0.1 if averages else 0.05, momentum=0.5, global_clipnorm=0.5 if averages else 1.0)
    optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2, average_aggregated_gradients=averages)
    assert_same(fit_ranks(optimizer), fit_alone(sgd(momentum=0.5, global_clipnorm=0.5), passes=2))


@on(*ALL)
def test_a_pass_that_only_accumulates_does_not_communicate():
    model = network()
    model.compile(optimizer=hvd.DistributedOptimizer(sgd(), backward_passes_per_step=2), loss="mse")
    for turn in range(2):  # The other rank is in a barrier meanwhile.
        if turn == hvd.rank():
            model.train_on_batch(*own(data(1)))
        hvd.barrier()
    assert_same(model, network())
    model.train_on_batch(*own(data(1)))
    assert_same(model, fit_alone(sgd(0.2), data(1)))


@on(*KERAS_3)
def test_gradient_accumulation_steps_with_a_fixed_loss_scale():
    optimizer = hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=2, loss_scale_factor=4.0))
    assert_same(fit_ranks(optimizer), fit_alone(sgd(), passes=2))


@on(*ALL)
@pytest.mark.parametrize("place", ["inside", "outside"])
def test_all_skip_a_step_in_which_one_rank_overflows(place):
    arrays = data()
    arrays[1][1, 1] = 1e38
    if place == "inside":
        optimizer = hvd.DistributedOptimizer(loss_scaled(sgd(0.05), 1024.0), op=hvd.Sum)
    else:
        optimizer = loss_scaled(hvd.DistributedOptimizer(sgd(0.05), op=hvd.Sum), 1024.0)
    assert_same(fit_ranks(optimizer, arrays), fit_alone(sgd(), [np.delete(part, 1, 0) for part in arrays]))
    assert array(optimizer.loss_scale if flavour() == "tf_keras" else optimizer.dynamic_scale) == 512


@pytest.mark.slow
@on(*ALL)
def test_loss_scaling_with_accumulation():
    optimizer = loss_scaled(hvd.DistributedOptimizer(sgd(0.05), backward_passes_per_step=2))
    assert_same(fit_ranks(optimizer), fit_alone(sgd(), passes=2))


@on(*ALL)
def test_the_loss_scaling_that_compile_adds():
    arrays = [part / 4 for part in data()]
    arrays[1][1, 1] = 1e4
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = fit_ranks(hvd.DistributedOptimizer(sgd()), arrays)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert_same(model, fit_alone(sgd(), [np.delete(part, 1, 0) for part in arrays]), 1e-3)


@on(*ALL)
def test_compression():
    model, exact = fit_ranks(hvd.DistributedOptimizer(sgd(), compression=hvd.Compression.fp16)), fit_alone(sgd())
    assert_same(model, exact, 1e-3)
    assert np.abs(flat(model) - flat(exact)).max() > 1e-6


@pytest.mark.slow
@on(*ALL)
@pytest.mark.parametrize("passes", [1, 2])
def test_embeddings(passes):
    def embedding():
        table = keras.layers.Embedding(7, 2, embeddings_initializer=keras.initializers.RandomNormal(seed=1))
        return keras.Sequential([keras.Input((3,), dtype="int32"), table, keras.layers.GlobalAveragePooling1D()])

    arrays = [np.random.default_rng(0).integers(7, size=(4, 2, ROWS, 3), dtype="int32"), data()[1]]
    optimizer = hvd.DistributedOptimizer(sgd(), backward_passes_per_step=passes, average_aggregated_gradients=True)
    assert_same(fit_ranks(optimizer, arrays, embedding()), fit_alone(sgd(), arrays, embedding(), passes))


@pytest.mark.slow
@on(*ALL)
def test_a_process_set():
    first = hvd.add_process_set([0])
    model = fit_ranks(hvd.DistributedOptimizer(sgd(), process_set=first))
    np.testing.assert_allclose(flat(model), flat(fit(network(), sgd(), own(data()), ROWS)), atol=1e-6)


@on(*ALL)
def test_local_layers_take_their_own_gradients_over_the_size():
    model, arrays = network(), data(1)
    fit_ranks(hvd.PartialDistributedOptimizer(sgd(), local_layers=model.layers[0]), arrays, model)
    local, shared = fit(network(), sgd(0.05), own(arrays), ROWS), fit_alone(sgd(), arrays)
    for actual, expected in zip(model.get_weights(), local.get_weights()[:2] + shared.get_weights()[2:], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
@on(*ALL)
def test_a_copy_made_from_the_config_reduces_too():
    optimizer = hvd.DistributedOptimizer(sgd())
    assert_same(fit_ranks(type(optimizer).from_config(optimizer.get_config())), fit_alone(sgd()))


@pytest.mark.slow
@on(*ALL)
def test_wrapping_again_gives_another_optimizer_that_reduces_once():
    first = hvd.DistributedOptimizer(loss_scaled(sgd(0.05)), backward_passes_per_step=2)
    second = hvd.DistributedOptimizer(first, op=hvd.Sum)
    assert second is not first
    assert_same(fit_ranks(second), fit_alone(sgd()))


@on("tf_keras")
@pytest.mark.parametrize(("passes", "is_scaled"), [(1, False), (2, False), (2, True)])
def test_legacy_optimizers(passes, is_scaled):
    def plain():
        return keras.optimizers.legacy.SGD(0.1, momentum=0.5, clipnorm=0.3)

    optimizer = hvd.DistributedOptimizer(plain(), backward_passes_per_step=passes, average_aggregated_gradients=True)
    model = fit_ranks(loss_scaled(optimizer) if is_scaled else optimizer)
    assert_same(model, fit_alone(plain(), passes=passes))
    assert array(optimizer.iterations) == 4


@on(*ALL)
def test_bad_arguments():
    for optimizer, options, message in [
        (object(), {}, "needs an optimizer of"),
        (sgd(), {"op": hvd.Max}, "Average or hvd.Sum"),
        (sgd(), {"backward_passes_per_step": 0}, "1 or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(optimizer, **options)
    with pytest.raises(ValueError, match="Use clipnorm or clipvalue"):
        hvd.PartialDistributedOptimizer(sgd(global_clipnorm=1.0), local_layers=network().layers)
    with pytest.raises(ValueError, match="cannot use hvd.Adasum"):
        hvd.DistributedOptimizer(sgd(), op=hvd.Adasum)


@on(*KERAS_3)
def test_what_cannot_be_hooked_is_refused():
    class Bypassing(keras.optimizers.SGD):
        def apply_gradients(self, grads_and_vars):
            for grad, variable in grads_and_vars:
                variable.assign_sub(grad)

    variable = keras.Variable([1.0])
    with pytest.raises(TypeError, match=r"does not call self.apply\(\)"):
        hvd.DistributedOptimizer(Bypassing()).apply_gradients([(keras.ops.ones(1), variable)])
    with pytest.raises(ValueError, match="Drop one"):
        hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=3), backward_passes_per_step=2)
    built = sgd()
    built.build([variable])
    with pytest.raises(ValueError, match="not built yet"):
        hvd.DistributedOptimizer(built, backward_passes_per_step=2)
    parts = keras.optimizers.OptimizerMap(hvd.DistributedOptimizer(sgd()))
    with pytest.raises(ValueError, match="reduced twice"):
        hvd.DistributedOptimizer(keras.optimizers.MultiOptimizer(parts))
