"""Times TensorFlow's training steps on one rank, in a tape loop or in Keras `fit`."""

import abc
import contextlib
import functools
import importlib
import importlib.util
import textwrap
from collections.abc import Iterable
from typing import Any

import keras as keras3
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from halay._bench.rank import Unsupported, WrongResult, keras_models
from halay._bench.rank.blocks import BATCH_SIZE, CLASSES, GRADIENT_TOLERANCE, LEARNING_RATE, AfterStep, Blocks
from halay._bench.rank.lockstep import Meeting
from halay._bench.rank.tensorflow_backends import TensorFlowBackend
from halay._bench.rank.threads import cpu_seconds_of_other_threads

# TensorFlow runs a graph's ops on the pool of this name. With one thread for each op, it uses no other.
_COMPUTE_THREAD = "tf_Compute"

Batch = tuple[Any, Any]


class _Trainer(abc.ABC):
    """One copy of a model, hooked by `backend` if there is one."""

    def __init__(self, keras: Any, model: str, batch: Batch, backend: TensorFlowBackend | None) -> None:
        self._strategy = backend.strategy if backend else None
        with self._strategy.scope() if self._strategy else contextlib.nullcontext():
            self.model = keras_models.build(keras, model)
            self.optimizer = keras.optimizers.SGD(LEARNING_RATE)
            self._set_up(keras, batch, backend)

    @abc.abstractmethod
    def _set_up(self, keras: Any, batch: Batch, backend: TensorFlowBackend | None) -> None: ...

    @abc.abstractmethod
    def train(self, steps: int, after_step: AfterStep) -> None: ...


class _Tape(_Trainer):
    def _set_up(self, keras: Any, batch: Batch, backend: TensorFlowBackend | None) -> None:
        strategy, weights = self._strategy, self.model.trainable_variables
        self.optimizer.build(weights)

        def step(inputs: Any, labels: Any) -> None:
            with tf.GradientTape() as tape:
                loss = _loss(self.model, (inputs, labels))
                if strategy:  # it sums the gradients
                    loss /= strategy.num_replicas_in_sync
            gradients = (backend.distribute_tape(tape) if backend else tape).gradient(loss, weights)
            self.optimizer.apply_gradients(zip(gradients, weights, strict=True))

        self._batch = batch
        self._step = tf.function((lambda *batch: strategy.run(step, batch)) if strategy else step, autograph=False)

    def train(self, steps: int, after_step: AfterStep) -> None:
        for done in range(1, steps + 1):
            self._step(*self._batch)
            after_step(done)


class _Fit(_Trainer):
    def _set_up(self, keras: Any, batch: Batch, backend: TensorFlowBackend | None) -> None:
        if backend:
            self.optimizer = backend.distribute_optimizer(self.optimizer)
        self.model.compile(self.optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        batches = tf.data.Dataset.from_tensors(batch).repeat()
        # Each rank has its own batches, which a strategy must not split again.
        self._batches = (
            self._strategy.distribute_datasets_from_function(lambda _: batches) if self._strategy else batches
        )

        # With this, the time that `fit` takes to start and to end is in no step.
        class Clock(keras.callbacks.Callback):
            def __init__(self, after_step: AfterStep) -> None:
                super().__init__()
                self._after_step = after_step

            def on_train_batch_end(self, batch: int, logs: object = None) -> None:
                self._after_step(batch + 1)

        self._clock = Clock

    def train(self, steps: int, after_step: AfterStep) -> None:
        self.model.fit(
            self._batches, steps_per_epoch=steps, callbacks=[self._clock(after_step)], shuffle=False, verbose=0
        )


class TensorFlowBlocks(Blocks):
    def __init__(self, keras: Any, part: str, model: str, backend: TensorFlowBackend, lockstep: Meeting) -> None:
        super().__init__(backend.exchanges, lockstep)
        style = {"tape": _Tape, "fit": _Fit}[part]
        batches = [_batch_of(rank, model) for rank in range(backend.size)]
        self._alone = style(keras, model, batches[backend.rank], None)
        self._together = style(keras, model, batches[backend.rank], backend)
        if backend.exchanges:
            self._check_gradients(batches)

    def _train(self, together: bool, steps: int, after_step: AfterStep) -> None:
        def meet(done: int) -> None:
            self._lockstep.wait()
            after_step(done)

        trainer = self._together if together else self._alone
        trainer.train(steps, after_step if together and self._exchanges else meet)

    def _weights(self) -> Iterable[NDArray[Any]]:
        return list(self._together.model.get_weights())

    def _background_cpu_seconds(self) -> float:
        return cpu_seconds_of_other_threads(_COMPUTE_THREAD)

    def _check_gradients(self, batches: list[Batch]) -> None:
        """The first step's gradients must be those of one process on all the ranks' batches."""
        plain, hooked = self._alone.model, self._together
        with tf.GradientTape() as tape:
            loss = sum(_loss(plain, batch) for batch in batches) / len(batches)
        gradients = tape.gradient(loss, plain.trainable_variables)
        # Only the weights show what `fit` applied. At a rate of 1 they move by the gradient, well above rounding.
        before = plain.get_weights()
        hooked.optimizer.learning_rate = 1.0
        hooked.train(1, lambda _: None)
        after = hooked.model.get_weights()
        hooked.optimizer.learning_rate = LEARNING_RATE
        hooked.model.set_weights(before)
        for index, (expected, old, new) in enumerate(zip(gradients, before, after, strict=True)):
            if not np.linalg.norm(old - new - expected) <= GRADIENT_TOLERANCE * np.linalg.norm(expected):
                raise WrongResult(f"the gradient of weight {index} is not the average over the ranks")


def prepare(part: str, model: str, backend: TensorFlowBackend, lockstep: Meeting) -> Blocks:
    if part == "fit" and backend.strategy and (error := _why_keras_3_cannot_fit(backend)):
        remark = f"does not work with Keras {keras3.__version__}'s fit ({error})"
        if not importlib.util.find_spec("tf_keras"):
            raise Unsupported(f"{remark}. To measure it on Keras 2, run: pip install tf_keras")
        blocks = TensorFlowBlocks(importlib.import_module("tf_keras"), part, model, backend, lockstep)
        blocks.remark = f"{remark}, so it runs on tf_keras."
        return blocks
    return TensorFlowBlocks(keras3, part, model, backend, lockstep)


@functools.cache
def _why_keras_3_cannot_fit(backend: TensorFlowBackend) -> str:
    try:
        _Fit(keras3, "conv", _batch_of(backend.rank, "conv"), backend).train(1, lambda _: None)
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        return f"{type(error).__name__}: {textwrap.shorten(str(error), 60, placeholder='...')}"
    return ""


def _loss(model: Any, batch: Batch) -> Any:
    inputs, labels = batch
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(inputs, training=True)))


def _batch_of(rank: int, model: str) -> Batch:
    generator = np.random.default_rng(rank)
    inputs = generator.standard_normal((BATCH_SIZE, *keras_models.MODELS[model][1]), np.float32)
    return tf.constant(inputs), tf.constant(generator.integers(CLASSES, size=BATCH_SIZE))
