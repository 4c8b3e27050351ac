"""The functions that both Keras bindings export."""

from collections.abc import Iterable
from typing import Any

from halay._api.compression import Compressor, NoneCompressor
from halay._api.gradient_options import Reduction, check_passes, check_reduction, weights_of
from halay._keras.backend import Backend
from halay._keras.distribution import Options, innermost, plain_type, state_of
from halay._keras.h5 import restore_optimizer
from halay._keras.variables import optimizers_of
from halay._request import ReduceOp
from halay._runtime.process_sets import ProcessSet, global_process_set


def distribute(
    backend: Backend,
    optimizer: Any,
    reduction: Reduction,
    passes: int = 1,
    averages_passes: bool = False,
    scales_local: bool = True,
) -> Any:
    if reduction.op == ReduceOp.Adasum:
        raise ValueError(
            "A Keras optimizer cannot use hvd.Adasum, as in Horovod. Its op must be hvd.Average or hvd.Sum. "
            "In a loop of your own, pass op=hvd.Adasum to DistributedGradientTape or grouped_allreduce."
        )
    if reduction.op not in (ReduceOp.Average, ReduceOp.Sum):
        raise ValueError("A Keras optimizer's op must be hvd.Average or hvd.Sum.")
    options = Options(backend, reduction, check_passes(passes), averages_passes, scales_local)
    if isinstance(optimizer, str | dict):
        optimizer = backend.keras.optimizers.get(optimizer)
    if not isinstance(optimizer, backend.optimizer_types):
        kind, ours = type(optimizer), backend.optimizer_types[0].__module__.partition(".")[0]
        raise ValueError(
            f"DistributedOptimizer needs an optimizer of {ours}, not {kind.__module__}.{kind.__name__}. "
            "Set TF_USE_LEGACY_KERAS=1 for those of tf_keras, and leave it unset for those of Keras 3."
        )
    if state_of(innermost(optimizer)):
        optimizer = _plain_copy(optimizer)
    inner = innermost(optimizer)
    backend.hook(inner, options)
    if inner is not optimizer:
        vars(optimizer)["register_local_var"] = inner.register_local_var
    return optimizer


class Api:
    def __init__(self, backend: Backend, binding: str) -> None:
        self.__module__ = binding
        self._backend = backend

    def __reduce__(self) -> str:
        """Its name in the binding, so that its methods are copied and pickled as functions are."""
        return "_api"

    def PartialDistributedOptimizer(
        self,
        optimizer: Any,
        name: str | None = None,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Compressor = NoneCompressor,
        sparse_as_dense: bool = False,
        gradient_predivide_factor: float = 1.0,
        op: int = ReduceOp.Average,
        groups: int | list[list[Any]] | None = None,
        process_set: ProcessSet = global_process_set,
        local_layers: Any = None,
        scale_local_gradients: bool = True,
    ) -> Any:
        """A DistributedOptimizer that leaves the gradients of `local_layers` unreduced.

        With `scale_local_gradients` it divides them by the number of ranks.
        """
        reduction = check_reduction(op, gradient_predivide_factor, compression, sparse_as_dense, process_set, 0, groups)
        weights = weights_of(local_layers)
        optimizer = distribute(self._backend, optimizer, reduction, scales_local=scale_local_gradients)
        for weight in weights:
            optimizer.register_local_var(weight)
        return optimizer

    def load_model(
        self,
        filepath: Any,
        custom_optimizers: Iterable[type] | None = None,
        custom_objects: dict[str, Any] | None = None,
        compression: Compressor = NoneCompressor,
        legacy_opts: bool = False,
    ) -> Any:
        """Load a model and make its optimizer a distributed one, with the state that was saved.

        The file says which kind of optimizer it holds, so `legacy_opts` changes nothing.
        """
        reduction = check_reduction(ReduceOp.Average, 1.0, compression, False, global_process_set)
        objects = {kind.__name__: kind for kind in custom_optimizers or ()}
        if layer := getattr(self._backend.collectives, "SyncBatchNormalization", None):
            objects[layer.__name__] = layer  # As Horovod's files name it.
        model = self._backend.keras.models.load_model(filepath, custom_objects=objects | (custom_objects or {}))
        restore_optimizer(model, filepath)
        for optimizer in optimizers_of(model, self._backend):
            if not state_of(innermost(optimizer)):
                distribute(self._backend, optimizer, reduction)
        return model

    def allreduce(
        self,
        value: Any,
        name: str | None = None,
        average: bool | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        op: int | None = None,
        compression: Compressor = NoneCompressor,
    ) -> Any:
        """Return the ranks' values combined with `op`, which defaults to Average."""
        scales = {"prescale_factor": prescale_factor, "postscale_factor": postscale_factor}
        average_or_op = {"op": op} if average is None else {"op": op, "average": average}
        return self._run("allreduce", value, name=name, compression=compression, **average_or_op, **scales)

    def allgather(self, value: Any, name: str | None = None) -> Any:
        """Return the ranks' values joined along the first dimension."""
        return self._run("allgather", value, name=name)

    def broadcast(self, value: Any, root_rank: int, name: str | None = None) -> Any:
        """Return the root's value."""
        return self._run("broadcast", value, root_rank=root_rank, name=name)

    def reducescatter(self, value: Any, name: str | None = None, op: int = ReduceOp.Average) -> Any:
        """Reduce as `allreduce` does, and return this rank's share of the rows."""
        return self._run("reducescatter", value, name=name, op=op)

    def broadcast_variables(self, variables: Iterable[Any], root_rank: int) -> None:
        """Overwrite variables with the root's. For training loops that run no callbacks."""
        self._backend.broadcast_variables(list(variables), root_rank)

    def broadcast_global_variables(self, root_rank: int) -> None:
        """Overwrite the global variables of tf_keras's session with the root's. Only graph mode has any."""
        self._backend.broadcast_global_variables(root_rank)

    def _run(self, collective: str, value: Any, **keywords: Any) -> Any:
        backend = self._backend
        return backend.result(getattr(backend.collectives, collective)(backend.tensor(value), **keywords))


def _plain_copy(optimizer: Any) -> Any:
    """A new optimizer with the same settings, so that wrapping one twice gives two."""
    inner = innermost(optimizer)
    config = inner.get_config()
    if state_of(inner).options.passes > 1:
        config.pop("gradient_accumulation_steps", None)
    plain = plain_type(inner).from_config(config)
    if inner is optimizer:
        return plain
    return type(optimizer)(plain, **{k: v for k, v in optimizer.get_config().items() if k != "inner_optimizer"})
