from typing import Any

import tensorflow as tf

from halay._api.basics import Sum
from halay._graphs.resizing import may_have_peers
from halay._keras._compat import MomentsHook
from halay.tensorflow._collectives import allreduce
from halay.tensorflow.keras._backend import IS_TF_KERAS, keras


@keras.utils.register_keras_serializable("Halay")  # Or a copy of a model would get tf_keras's layer of this name.
class SyncBatchNormalization(MomentsHook, keras.layers.BatchNormalization):
    """Batch normalisation that trains on the statistics of all the ranks' batches, which may differ in size."""

    __module__ = "halay.tensorflow"  # Saved models record it.

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused or fused is None:
            raise ValueError("SyncBatchNormalization cannot be fused. Pass fused=False, or leave it out.")
        super().__init__(**kwargs, **({"fused": False} if IS_TF_KERAS else {}))

    def _compute_moments(self, inputs: Any, axes: list[int], keepdims: bool, mask: Any) -> tuple[Any, Any]:
        weights = tf.ones_like(inputs)
        if mask is not None:
            weights *= tf.cast(mask, inputs.dtype)[..., None]
            inputs = tf.where(weights > 0, inputs, tf.zeros_like(inputs))

        def totals(*terms: Any) -> Any:
            sums = tf.stack([tf.reduce_sum(term, axes, keepdims=True) for term in terms])
            return tf.unstack(allreduce(sums, op=Sum) if may_have_peers() else sums, len(terms))

        # Two rounds, because the mean of the squares loses a small variance beside a large mean.
        count, total = totals(weights, inputs)
        mean = tf.math.divide_no_nan(total, count)
        (squares,) = totals(weights * tf.square(inputs - mean))
        variance = tf.math.divide_no_nan(squares, count)
        return (mean, variance) if keepdims else (tf.squeeze(mean, axes), tf.squeeze(variance, axes))
