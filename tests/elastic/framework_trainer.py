"""A worker that fits a line with the framework that is named: `framework_trainer.py FRAMEWORK FOLDER [calm]`.

Worker 0 traces its step alone, waits at one step for a newcomer, and kills itself at a later one, unless it is calm.
Each step takes the same rows at any size, so the result must be `reference()`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import halay.numpy as job
from halay._runtime import membership

EPOCHS, BATCHES, ROWS, RATE, MOMENTUM = 3, 4, 4, 0.05, 0.5
JOIN_STEP, KILL_STEP = 5, 10
X, Y = (np.random.default_rng(width).normal(size=(BATCHES, ROWS, width)).astype("float32") for width in (3, 1))


def reference():
    weights = velocity = np.zeros((3, 1))
    for x, y in list(zip(X, Y, strict=True)) * EPOCHS:
        velocity = MOMENTUM * velocity - RATE * 2 * x.T @ (x @ weights - y) / ROWS
        weights = weights + velocity
    return weights.ravel()


def report(**fields):
    print(json.dumps(fields), flush=True)


def share(array):
    return array[..., job.rank() :: job.size(), :]


def start():
    """A newcomer's own weights are wrong, and it waits until worker 0 has trained."""
    while worker and not signpost.exists():
        time.sleep(0.01)
    return np.full((3, 1), worker, "float32")


def before(step):
    report(step=int(step), size=job.size())
    if "calm" in sys.argv[3:]:
        return
    if worker == 0 and step == JOIN_STEP and job.size() == 1:
        signpost.touch()
        while not membership.is_change_pending():
            time.sleep(0.01)
    if worker == 0 and step == KILL_STEP:
        os.kill(os.getpid(), signal.SIGKILL)


def loop(state, step):
    while state.step < EPOCHS * BATCHES:
        before(state.step)
        step(share(X[state.step % BATCHES]), share(Y[state.step % BATCHES]))
        state.step += 1
        state.commit()


def with_tensorflow():
    import tensorflow as tf

    import horovod.tensorflow as hvd

    weights, velocity = tf.Variable(start()), tf.Variable(tf.zeros((3, 1)))

    @tf.function(input_signature=[tf.TensorSpec((None, 3)), tf.TensorSpec((None, 1))], jit_compile=True)
    def step(x, y):
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_mean((x @ weights - y) ** 2)
        weights.assign_add(velocity.assign(MOMENTUM * velocity - RATE * tape.gradient(loss, weights)))

    step(X[0] * 0, Y[0] * 0)  # A newcomer traces it before it has peers.
    hvd.elastic.run(loop)(hvd.elastic.TensorFlowState([weights, velocity], step=0), step)
    return weights.numpy()


def with_jax():
    import jax
    import optax

    import halay.jax as hvd

    optimizer, weights = hvd.DistributedOptimizer(optax.sgd(RATE, MOMENTUM)), jax.numpy.asarray(start())
    state = hvd.elastic.JaxState(tree=(weights, optimizer.init(weights)), step=0)

    @jax.jit(donate_argnums=0)
    def advance(tree, x, y):
        grads = jax.grad(lambda weights: ((x @ weights - y) ** 2).mean())(tree[0])
        updates, momentum = optimizer.update(grads, tree[1])
        return tree[0] + updates, momentum

    hvd.elastic.run(loop)(state, lambda x, y: setattr(state, "tree", advance(state.tree, x, y)))
    return state.tree[0]


def with_keras():
    import horovod.keras as hvd

    keras = sys.modules["tf_keras" if os.environ["TF_USE_LEGACY_KERAS"] == "1" else "keras"]
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([start()])
    model.compile(optimizer=hvd.DistributedOptimizer(keras.optimizers.SGD(RATE, MOMENTUM)), loss="mse")
    state = hvd.elastic.KerasState(model, epoch=0, batch=0)

    class Steer(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            before(state.epoch * BATCHES + batch)

    callbacks = [
        Steer(),
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.elastic.CommitStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
    ]

    @hvd.elastic.run
    def train(state):
        x, y, rows = share(X).reshape(-1, 3), share(Y).reshape(-1, 1), ROWS // hvd.size()
        model.fit(x, y, batch_size=rows, epochs=EPOCHS - state.epoch, shuffle=False, verbose=0, callbacks=callbacks)

    train(state)
    return model.get_weights()[0]


if __name__ == "__main__":
    worker, signpost = int(os.environ.get("HALAY_WORKER", 0)), Path(sys.argv[2], "trained")
    job.init()
    report(event="started")
    result = {"tensorflow": with_tensorflow, "jax": with_jax, "keras": with_keras}[sys.argv[1]]()
    report(event="done", weights=np.ravel(result).tolist())
