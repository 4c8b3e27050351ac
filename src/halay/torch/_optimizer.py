"""DistributedOptimizer."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.optim import Optimizer

from halay._api.compression import Compressor, NoneCompressor
from halay._api.gradient_options import Reduction, check_passes, check_reduction
from halay._request import ReduceOp
from halay._runtime.process_sets import ProcessSet, global_process_set
from halay.torch._compat import mark_as_hooked, reattach_scheduler, runs_eagerly, take_over_unscaling, with_step_hooks
from halay.torch._distribution import Distribution, HasDistribution, distribution_of, unshard
from halay.torch._pairing import check_names, next_number
from halay.torch._sharded.checks import check_optimizer

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


def DistributedOptimizer(
    optimizer: _Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = NoneCompressor,
    backward_passes_per_step: int = 1,
    op: int = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    shard: bool = False,
) -> _Optimizer:
    """Make `optimizer` step with gradients that are reduced over the ranks, and return it.

    Gradients are reduced by the end of every `backward_passes_per_step`-th backward(), and at step() if any are
    left. `named_parameters` pair them across ranks and name them in errors; without it, their order does.
    With Average, `gradient_predivide_factor` divides before the sum and multiplies after it. Halay groups the
    gradients itself, so `groups` and `num_groups` are checked but change nothing.

    With `shard`, each rank keeps the state of a share of the weights and updates only those, which divides the
    optimizer's time and memory by the number of ranks. With Adasum, each rank steps with its own gradients, and the
    changes of the weights are combined.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, got {type(optimizer).__name__}.")
    check_passes(backward_passes_per_step)
    reduction = check_reduction(
        op, gradient_predivide_factor, compression, sparse_as_dense, process_set, num_groups, groups
    )
    names = {} if named_parameters is None else check_names(named_parameters, optimizer)
    if shard:
        check_optimizer(optimizer, _plain_class(optimizer), op)
    return _distribute(optimizer, names, reduction, backward_passes_per_step, next_number(process_set), bool(shard))


def _plain_class(optimizer: Optimizer) -> type[Optimizer]:
    distribution = distribution_of(optimizer)
    return type(optimizer) if distribution is None else distribution.plain_class


def _distribute(
    optimizer: _Optimizer, names: dict[Tensor, str], reduction: Reduction, passes: int, number: int, shard: bool
) -> _Optimizer:
    # The object stays the same, so that its state and the schedulers that hold it keep working.
    reattach_scheduler(optimizer)
    unshard(optimizer)
    plain = _plain_class(optimizer)
    if not isinstance(optimizer, _Distributed):
        optimizer.__class__ = type(plain.__name__, (_Distributed, plain), {})
    distribution = cast(_Distributed, optimizer)._halay = Distribution(plain, names, reduction, passes, number, shard)
    # With Adasum each rank has its own overflows, and must call step() all the same.
    take_over_unscaling(optimizer, distribution.uses_adasum)
    distribution.track_parameters(optimizer)
    return optimizer


def _restore(plain: type[Optimizer], state: dict[str, Any], *settings: Any) -> Optimizer:
    """A pickled optimizer names this function."""
    optimizer = plain.__new__(plain)
    optimizer.__setstate__(state)
    return _distribute(optimizer, *settings)


class _Distributed(HasDistribution):
    """Stands before the optimizer's own class."""

    @property
    def backward_passes_per_step(self) -> int:
        return self._halay.reducer.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self._halay.reducer.passes_per_step = check_passes(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        """Make sure that the gradients are reduced, for a script that reads or changes them before step()."""
        if not self._halay.uses_adasum:
            self._halay.reduce(self)
            self._halay.was_synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside this block, step() takes the gradients as they are."""
        distribution = self._halay
        if distribution.uses_adasum and distribution.reducer.reduction.is_needed():
            raise AssertionError(  # As in Horovod.
                "Skipping synchronization is not supported with op=hvd.Adasum, which combines the updates inside "
                "step(). Leave out skip_synchronize()."
            )
        previous, distribution.skips_reduction = distribution.skips_reduction, True
        try:
            yield
        finally:
            distribution.skips_reduction = previous

    @mark_as_hooked
    def step(self, closure: Callable[[], Any] | None = None, *arguments: Any, **keywords: Any) -> Any:
        distribution = self._halay
        if distribution.was_synchronized and not distribution.skips_reduction:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after optimizer.synchronize(). "
                "Halay does not reduce the gradients twice, but Horovod would.",
                stacklevel=2,
            )
        if distribution.sharding is not None or distribution.uses_adasum:
            given = () if closure is None and not arguments else (closure, *arguments)
            result = _step_within_hooks(self, *given, **keywords)
        elif closure is None:
            distribution.prepare_gradients(self)
            result = super().step(*arguments, **keywords)
        else:
            result = super().step(functools.partial(distribution.evaluate, self, closure), *arguments, **keywords)
        distribution.end_step()
        return result

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        distribution = self._halay
        distribution.reducer.clearing()
        super().zero_grad(*arguments, **keywords)
        if distribution.was_synchronized:  # As in Horovod, a rank may then leave out step().
            distribution.end_step()
        distribution.reducer.cleared()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._halay.track_parameters(self)

    def state_dict(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        with self._halay.whole_state(self):
            return super().state_dict(*arguments, **keywords)

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        result = super().load_state_dict(*arguments, **keywords)
        unshard(self)
        return result

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        distribution, reducer = self._halay, self._halay.reducer
        with distribution.whole_state(self, is_for_stepping=True):
            state = {key: value for key, value in self.__getstate__().items() if key not in ("_halay", "step")}
        settings = (distribution.names, reducer.reduction, reducer.passes_per_step, reducer.number)
        return _restore, (distribution.plain_class, state, *settings, distribution.sharding is not None)


@with_step_hooks
@runs_eagerly
def _step_within_hooks(optimizer: _Distributed, /, *arguments: Any, **keywords: Any) -> Any:
    """A hook before the step must see the gradients of whole parameters, and one after it the final weights."""
    distribution = optimizer._halay
    if distribution.uses_adasum:
        return distribution.step_with_adasum(optimizer, *arguments, **keywords)
    return distribution.step_in_shares(optimizer, *arguments, **keywords)
