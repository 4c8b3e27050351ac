"""DistributedOptimizer."""

import collections
import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from halay._api.compression import Compressor, NoneCompressor
from halay._api.gradient_options import Reduction, check_passes, check_reduction
from halay._api.objects import allgather_object
from halay._request import ReduceOp
from halay._runtime.process_sets import ProcessSet, global_process_set
from halay.torch._adasum_step import step_with_adasum, unscale
from halay.torch._autograd import differentiable
from halay.torch._compat import mark_as_hooked, reattach_scheduler, runs_eagerly, take_over_unscaling
from halay.torch._optimizer_arguments import check_names, name_all
from halay.torch._placeholders import drop_placeholders
from halay.torch._reducer import Reducer, Unfinished, owner_of
from halay.torch._sharded.checks import check_optimizer
from halay.torch._sharded.reducer import LazyReducer
from halay.torch._sharded.share import move_to_devices
from halay.torch._sharded.step import Sharding
from halay.torch._step_hooks import with_hooks, without_hooks

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)

# Ranks pair their optimizers by order of creation among those that span the same ranks.
_created: collections.Counter[tuple[int, ...]] = collections.Counter()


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
        check_optimizer(optimizer, getattr(optimizer, "_plain_class", type(optimizer)), op)

    ranks = tuple(process_set.ranks) if process_set is not global_process_set else ()
    _created[ranks] += process_set.included()
    return _distribute(optimizer, names, reduction, backward_passes_per_step, _created[ranks], bool(shard))


def parameter_names(optimizer: Optimizer) -> dict[Tensor, str] | None:
    """What pairs the parameters across ranks. None for an optimizer that is not distributed."""
    return name_all(optimizer, optimizer._parameter_names) if isinstance(optimizer, _Distributed) else None


def reducer_of(optimizer: Optimizer) -> Reducer | None:
    return optimizer._reducer if isinstance(optimizer, _Distributed) else None


def holds_share(optimizer: Optimizer) -> bool:
    """Whether `optimizer.state` is only this rank's share."""
    return isinstance(optimizer, _Distributed) and bool(
        optimizer._sharding and optimizer._sharding.holds_share(optimizer)
    )


def is_sharded(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, _Distributed) and optimizer._sharding is not None


def unshard(optimizer: Optimizer, keeps_state: bool = True) -> None:
    """Make `optimizer.state` whole, or else empty, until the next step. It needs no call on the other ranks."""
    if isinstance(optimizer, _Distributed) and optimizer._sharding is not None:
        if not keeps_state:
            optimizer.state = collections.defaultdict(dict)
        optimizer._sharding.unshard(optimizer)


def restart(optimizer: Optimizer, number: int | None, step: Unfinished | None) -> None:
    """Stand in for the optimizer of this `number`, which may be another process's, at this point of a step."""
    if not isinstance(optimizer, _Distributed):
        return
    reducer = optimizer._reducer
    if number is not None and reducer.reduction.process_set is global_process_set:
        reducer.number = number
        _created[()] = max(_created[()], number)
    optimizer._was_synchronized = False
    optimizer._reclaim_parameters()
    reducer.restart(step)


def retire(optimizer: Optimizer) -> None:
    """Let older optimizers have its parameters back, until it steps again."""
    if isinstance(optimizer, _Distributed):
        optimizer._reducer.adopt({})
        optimizer._tracked = None


def agree_on_numbers() -> None:
    """An elastic function may make optimizers in each call, and a newcomer has missed the earlier calls."""
    for theirs in allgather_object(dict(_created), "elastic.run"):
        for ranks, count in theirs.items():
            _created[ranks] = max(_created[ranks], count)


def _distribute(
    optimizer: _Optimizer, names: dict[Tensor, str], reduction: Reduction, passes: int, number: int, shard: bool = False
) -> _Optimizer:
    # The object stays the same, so that its state and the schedulers that hold it keep working.
    reattach_scheduler(optimizer)
    unshard(optimizer)
    if not isinstance(optimizer, _Distributed):
        plain = type(optimizer)
        optimizer.__class__ = type(plain.__name__, (_Distributed, plain), {"_plain_class": plain})
    distributed = cast(_Distributed, optimizer)
    distributed._parameter_names = names
    reducer = distributed._reducer = (LazyReducer if shard else Reducer)(reduction, passes, number)
    distributed._sharding = Sharding(reducer) if isinstance(reducer, LazyReducer) else None
    # With Adasum each rank has its own overflows, and must call step() all the same.
    take_over_unscaling(optimizer, reduction.op == ReduceOp.Adasum)
    distributed._tracked = None
    distributed._was_synchronized = distributed._skips_reduction = False
    distributed._track_parameters()
    return optimizer


def _restore(plain: type[Optimizer], state: dict[str, Any], *settings: Any) -> Optimizer:
    optimizer = plain.__new__(plain)
    optimizer.__setstate__(state)
    return _distribute(optimizer, *settings)


class _Distributed(Optimizer):
    """Stands before the optimizer's own class."""

    _plain_class: type[Optimizer]
    _parameter_names: dict[Tensor, str]
    _reducer: Reducer
    _sharding: Sharding | None
    # The parameters' ids when the reducer was last given them.
    _tracked: list[int] | None
    _was_synchronized: bool
    _skips_reduction: bool

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self._reducer.passes_per_step = check_passes(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        """Make sure that the gradients are reduced, for a script that reads or changes them before step()."""
        if not self._uses_adasum():
            self._reduce()
            self._was_synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside this block, step() takes the gradients as they are."""
        if self._uses_adasum() and self._reducer.reduction.is_needed():
            raise AssertionError(  # As in Horovod.
                "Skipping synchronization is not supported with op=hvd.Adasum, which combines the updates inside "
                "step(). Leave out skip_synchronize()."
            )
        previous, self._skips_reduction = self._skips_reduction, True
        try:
            yield
        finally:
            self._skips_reduction = previous

    @mark_as_hooked
    def step(self, closure: Callable[[], Any] | None = None, *arguments: Any, **keywords: Any) -> Any:
        if self._was_synchronized and not self._skips_reduction:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after optimizer.synchronize(). "
                "Halay does not reduce the gradients twice, but Horovod would.",
                stacklevel=2,
            )
        if self._sharding is not None or self._uses_adasum():
            step = _sharded_step if self._sharding is not None else _adasum_step
            result = step(self, *(() if closure is None and not arguments else (closure, *arguments)), **keywords)
        elif closure is None:
            self._prepare_gradients()
            result = super().step(*arguments, **keywords)
        else:
            result = super().step(functools.partial(self._evaluate, closure), *arguments, **keywords)
        self._end_step()
        return result

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        self._reducer.clearing()
        super().zero_grad(*arguments, **keywords)
        if self._was_synchronized:  # As in Horovod, a rank may then leave out step().
            self._end_step()
        self._reducer.cleared()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._track_parameters()

    def state_dict(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        with self._whole():
            return super().state_dict(*arguments, **keywords)

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        result = super().load_state_dict(*arguments, **keywords)
        unshard(self)
        return result

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        own = ("_parameter_names", "_reducer", "_sharding", "_tracked", "step")
        with self._whole(is_for_stepping=True):
            state = {key: value for key, value in self.__getstate__().items() if key not in own}
        reducer = self._reducer
        settings = (self._parameter_names, reducer.reduction, reducer.passes_per_step, reducer.number)
        return _restore, (self._plain_class, state, *settings, self._sharding is not None)

    @contextlib.contextmanager
    def _whole(self, is_for_stepping: bool = False) -> Iterator[None]:
        held = self.state
        if self._sharding is None or not self._sharding.holds_share(self):
            yield
            return
        whole = self._sharding.whole_state(self)
        self.state = cast(Any, move_to_devices(whole, self) if is_for_stepping else whole)
        try:
            yield
        finally:
            self.state = held

    def _uses_adasum(self) -> bool:
        return self._reducer.reduction.op == ReduceOp.Adasum

    @runs_eagerly
    def _step_in_shares(self, closure: Callable[[], Any] | None = None) -> Any:
        reducer = self._reducer
        assert self._sharding is not None and isinstance(reducer, LazyReducer)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._reclaim_parameters()
        if reducer.has_lost_parameters:  # Then each gradient is reduced whole, by the optimizer that has it.
            self._prepare_gradients()
            for owner in self._reducers():
                if isinstance(owner, LazyReducer):
                    owner.look()
            is_unreduced = False
        elif self._skips_reduction:
            reducer.raise_delayed_error()
            is_unreduced = reducer.is_veiled  # The script takes those for reduced.
        else:
            is_unreduced = reducer.needs_reduction(reducer.number)
        self._sharding.step(self, is_unreduced, functools.partial(without_hooks(self._plain_class.step), self))
        return loss

    @runs_eagerly
    def _step_with_adasum(self, *arguments: Any, **keywords: Any) -> Any:
        self._reclaim_parameters()
        self._reducers()  # Raises if a newer optimizer reduces its gradients.
        reducer, parameters = self._reducer, self._trainable()

        def update() -> Any:
            if not arguments:  # A closure may want the zeros.
                drop_placeholders(parameters.values())
            if not unscale(self, parameters):
                return None
            return without_hooks(self._plain_class.step)(self, *arguments, **keywords)

        if not reducer.reduction.is_needed():
            return update()
        return step_with_adasum(parameters, reducer.reduction, f"updates of optimizer {reducer.number}", update)

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._prepare_gradients()
        self._end_step()  # The optimizer may call the closure again, for new gradients.
        reduction = self._reducer.reduction
        if isinstance(self, torch.optim.LBFGS) and reduction.process_set.included():
            # It decides from the loss how often to call the closure, and all ranks must decide alike.
            loss = torch.as_tensor(loss).detach()
            return differentiable.allreduce_one(loss, False, None, reduction.op, 1.0, 1.0, reduction.process_set)
        return loss

    @runs_eagerly
    def _prepare_gradients(self) -> None:
        if not self._skips_reduction:
            self._reduce()
            return
        for reducer in self._reducers():
            reducer.raise_delayed_error()

    @runs_eagerly
    def _end_step(self) -> None:
        self._was_synchronized = False
        for reducer in self._reducers():
            reducer.stepped(self._reducer.number)

    @runs_eagerly
    def _reduce(self) -> None:
        self._reclaim_parameters()
        for reducer in self._reducers():
            reducer.ensure_reduced(self._reducer.number)

    def _reducers(self) -> list[Reducer]:
        """Its own, and those of newer optimizers that have taken over parameters which it shares with them."""
        if not self._reducer.has_lost_parameters:
            return [self._reducer]
        own = self._reducer.reduction
        owners = {owner: name for parameter, name in self._parameter_names.items() if (owner := owner_of(parameter))}
        owners.pop(self._reducer, None)
        for owner, name in owners.items():
            is_alike = (owner.reduction.op, owner.reduction.process_set.ranks) == (own.op, own.process_set.ranks)
            if not is_alike or own.op == ReduceOp.Product:
                raise ValueError(
                    f'Parameter "{name}" is also in a newer DistributedOptimizer. A gradient can be reduced in only '
                    "one way: give both the same process set and the same op, which cannot be Product."
                )
        return [self._reducer, *sorted(owners, key=lambda owner: owner.number)]

    def _reclaim_parameters(self) -> None:
        if self._reducer.has_lost_parameters and not all(map(owner_of, self._trainable().values())):
            self._tracked = None  # The newer optimizer has let go of them again.
        self._track_parameters()

    def _track_parameters(self) -> None:
        """Follow a script that changes `param_groups`."""
        ids = list(map(id, itertools.chain.from_iterable(group["params"] for group in self.param_groups)))
        if ids != self._tracked:
            self._tracked = ids
            self._parameter_names = name_all(self, self._parameter_names)
            self._reducer.adopt(self._trainable())
            if self._sharding is not None:
                self._sharding.adopt(self._trainable())

    def _trainable(self) -> dict[str, Tensor]:
        return {
            name: parameter
            for parameter, name in self._parameter_names.items()
            if parameter.dtype.is_floating_point or parameter.dtype.is_complex
        }


# A hook before the step must see the gradients of whole parameters, and one after it the final weights.
_sharded_step = with_hooks(_Distributed._step_in_shares)
_adasum_step = with_hooks(_Distributed._step_with_adasum)
