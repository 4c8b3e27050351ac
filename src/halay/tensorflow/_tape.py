"""DistributedGradientTape."""

from typing import Any

import tensorflow as tf

from halay._api.compression import Compressor, NoneCompressor
from halay._api.gradient_options import check_reduction, weights_of
from halay._request import ReduceOp
from halay._runtime.process_sets import ProcessSet, global_process_set
from halay.tensorflow._forward import ignoring_name_scope
from halay.tensorflow._gradients import GradientReducer


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    op: int = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> "_DistributedTape":
    """A tape whose `gradient()` returns gradients that are reduced over the ranks, all in one op.

    The gradients of sources given to `register_local_source` are not reduced. With `scale_local_gradients` they
    are divided by the number of ranks.
    """
    if not isinstance(gradtape, tf.GradientTape):
        raise TypeError(f"Expected a tf.GradientTape, got {type(gradtape).__name__}.")
    reduction = check_reduction(
        op, gradient_predivide_factor, compression, sparse_as_dense, process_set, num_groups, groups
    )
    return _DistributedTape(gradtape, GradientReducer(reduction, scale_local_gradients))


def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    op: int = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> "_DistributedTape":
    """A `DistributedGradientTape` for which the weights of `local_layers` are local sources."""
    tape = DistributedGradientTape(
        gradtape,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        num_groups,
        groups,
        process_set,
        scale_local_gradients,
    )
    for variable in weights_of(local_layers):
        tape.register_local_source(variable)
    return tape


class _DistributedTape(tf.GradientTape):
    """All state stays in the wrapped tape, which may be recording already, or not yet."""

    def __init__(self, tape: Any, reducer: GradientReducer) -> None:
        self._plain: Any = tape._plain if isinstance(tape, _DistributedTape) else tape
        self._reducer = reducer
        for name in ("watch", "stop_recording", "reset", "watched_variables", "batch_jacobian"):
            setattr(self, name, getattr(self._plain, name))

    def __enter__(self) -> "_DistributedTape":
        self._plain.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._plain.__exit__(*exception)

    def register_local_source(self, source: Any) -> None:
        self._reducer.keep_local(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """Gradients always pair by position. `use_generic_names` is what `ignore_name_scope` is to a collective."""
        grads = self._plain.gradient(target, sources, output_gradients, unconnected_gradients)
        with ignoring_name_scope(use_generic_names):
            return self._reduce(grads, sources)

    def jacobian(self, target: Any, sources: Any, *arguments: Any, **keywords: Any) -> Any:
        return self._reduce(self._plain.jacobian(target, sources, *arguments, **keywords), sources)

    def get_local_and_global_gradients(
        self, target: Any, sources: Any, output_gradients: Any = None, use_generic_names: bool = False
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """(source, gradient) pairs: those of the local sources, and those of the others."""
        pairs = list(zip(sources, self.gradient(target, sources, output_gradients, use_generic_names), strict=True))
        is_local = self._reducer.is_local
        return [pair for pair in pairs if is_local(pair[0])], [pair for pair in pairs if not is_local(pair[0])]

    def _reduce(self, grads: Any, sources: Any) -> Any:
        return tf.nest.pack_sequence_as(grads, self._reducer.reduce(tf.nest.flatten(grads), tf.nest.flatten(sources)))
