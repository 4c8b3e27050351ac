"""What an optimizer gains by being distributed: which reducers serve it, and the forms that its step takes.

The optimizer holds its `Distribution` and passes itself in, as a cycle would keep its state until a collection.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from halay._api.gradient_options import Reduction
from halay._request import ReduceOp
from halay._runtime.process_sets import global_process_set
from halay.torch._adasum_step import step_with_adasum, unscale
from halay.torch._autograd import differentiable
from halay.torch._compat import runs_eagerly, without_step_hooks
from halay.torch._ownership import owner_of
from halay.torch._pairing import name_all, reserve_number
from halay.torch._placeholders import drop_placeholders
from halay.torch._reducer import Reducer, Unfinished
from halay.torch._sharded.reducer import LazyReducer
from halay.torch._sharded.share import move_to_devices
from halay.torch._sharded.step import Sharding


class Distribution:
    def __init__(
        self,
        plain_class: type[Optimizer],
        names: dict[Tensor, str],
        reduction: Reduction,
        passes: int,
        number: int,
        shard: bool,
    ) -> None:
        self.plain_class = plain_class
        self.names = names
        self.reducer = (LazyReducer if shard else Reducer)(reduction, passes, number)
        self.sharding = Sharding(self.reducer) if isinstance(self.reducer, LazyReducer) else None
        self.uses_adasum = reduction.op == ReduceOp.Adasum
        self.was_synchronized = self.skips_reduction = False
        # The parameters' ids when the reducer was last given them.
        self._tracked: list[int] | None = None

    def track_parameters(self, optimizer: Optimizer) -> None:
        """Follow a script that changes `param_groups`."""
        ids = list(map(id, itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)))
        if ids != self._tracked:
            self._tracked = ids
            self.names = name_all(optimizer, self.names)
            self.reducer.adopt(self._trainable())
            if self.sharding is not None:
                self.sharding.adopt(self._trainable())

    @runs_eagerly
    def reduce(self, optimizer: Optimizer) -> None:
        self._reclaim_parameters(optimizer)
        for reducer in self._reducers():
            reducer.ensure_reduced(self.reducer.number)

    @runs_eagerly
    def prepare_gradients(self, optimizer: Optimizer) -> None:
        if not self.skips_reduction:
            self.reduce(optimizer)
            return
        for reducer in self._reducers():
            reducer.raise_delayed_error()

    def evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """In place of a step's closure."""
        loss = closure()
        self.prepare_gradients(optimizer)
        self.end_step()  # The optimizer may call the closure again, for new gradients.
        reduction = self.reducer.reduction
        if isinstance(optimizer, torch.optim.LBFGS) and reduction.process_set.included():
            # It decides from the loss how often to call the closure, and all ranks must decide alike.
            loss = torch.as_tensor(loss).detach()
            return differentiable.allreduce_one(loss, False, None, reduction.op, 1.0, 1.0, reduction.process_set)
        return loss

    @runs_eagerly
    def step_in_shares(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        reducer = self.reducer
        assert self.sharding is not None and isinstance(reducer, LazyReducer)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._reclaim_parameters(optimizer)
        if reducer.has_lost_parameters:  # Then each gradient is reduced whole, by the optimizer that has it.
            self.prepare_gradients(optimizer)
            for owner in self._reducers():
                if isinstance(owner, LazyReducer):
                    owner.look()
            is_unreduced = False
        elif self.skips_reduction:
            reducer.raise_delayed_error()
            is_unreduced = reducer.is_veiled  # The script takes those for reduced.
        else:
            is_unreduced = reducer.needs_reduction(reducer.number)
        self.sharding.step(
            optimizer, is_unreduced, functools.partial(without_step_hooks(self.plain_class.step), optimizer)
        )
        return loss

    @runs_eagerly
    def step_with_adasum(self, optimizer: Optimizer, /, *arguments: Any, **keywords: Any) -> Any:
        self._reclaim_parameters(optimizer)
        self._reducers()  # Raises if a newer optimizer reduces its gradients.
        reducer, parameters = self.reducer, self._trainable()

        def update() -> Any:
            if not arguments:  # A closure may want the zeros.
                drop_placeholders(parameters.values())
            if not unscale(optimizer, parameters):
                return None
            return without_step_hooks(self.plain_class.step)(optimizer, *arguments, **keywords)

        if not reducer.reduction.is_needed():
            return update()
        return step_with_adasum(parameters, reducer.reduction, f"updates of optimizer {reducer.number}", update)

    @runs_eagerly
    def end_step(self) -> None:
        self.was_synchronized = False
        for reducer in self._reducers():
            reducer.stepped(self.reducer.number)

    def holds_share(self, optimizer: Optimizer) -> bool:
        """Whether `optimizer.state` is only this rank's share."""
        return self.sharding is not None and self.sharding.holds_share(optimizer)

    @contextlib.contextmanager
    def whole_state(self, optimizer: Optimizer, is_for_stepping: bool = False) -> Iterator[None]:
        """In here `optimizer.state` is whole."""
        if self.sharding is None or not self.holds_share(optimizer):
            yield
            return
        held, whole = optimizer.state, self.sharding.whole_state(optimizer)
        optimizer.state = cast(Any, move_to_devices(whole, optimizer) if is_for_stepping else whole)
        try:
            yield
        finally:
            optimizer.state = held

    def restart(self, optimizer: Optimizer, number: int | None, step: Unfinished | None) -> None:
        """Stand in for the optimizer of this `number`, which may be another process's, at this point of a step."""
        if number is not None and self.reducer.reduction.process_set is global_process_set:
            self.reducer.number = number
            reserve_number(number)
        self.was_synchronized = False
        self._reclaim_parameters(optimizer)
        self.reducer.restart(step)

    def retire(self) -> None:
        """Let older optimizers have the parameters back, until this one steps again."""
        self.reducer.adopt({})
        self._tracked = None

    def _reducers(self) -> list[Reducer]:
        """Its own, and those of newer optimizers that have taken over parameters which it shares with them."""
        if not self.reducer.has_lost_parameters:
            return [self.reducer]
        own = self.reducer.reduction
        owners = {owner: name for parameter, name in self.names.items() if (owner := owner_of(parameter))}
        owners.pop(self.reducer, None)
        for owner, name in owners.items():
            is_alike = (owner.reduction.op, owner.reduction.process_set.ranks) == (own.op, own.process_set.ranks)
            if not is_alike or own.op == ReduceOp.Product:
                raise ValueError(
                    f'Parameter "{name}" is also in a newer DistributedOptimizer. A gradient can be reduced in only '
                    "one way: give both the same process set and the same op, which cannot be Product."
                )
        return [self.reducer, *sorted(owners, key=lambda owner: owner.number)]

    def _reclaim_parameters(self, optimizer: Optimizer) -> None:
        if self.reducer.has_lost_parameters and not all(map(owner_of, self._trainable().values())):
            self._tracked = None  # The newer optimizer has let go of them again.
        self.track_parameters(optimizer)

    def _trainable(self) -> dict[str, Tensor]:
        return {
            name: parameter
            for parameter, name in self.names.items()
            if parameter.dtype.is_floating_point or parameter.dtype.is_complex
        }


class HasDistribution(Optimizer):
    _halay: Distribution


def distribution_of(optimizer: object) -> Distribution | None:
    return optimizer._halay if isinstance(optimizer, HasDistribution) else None


def parameter_names(optimizer: Optimizer) -> dict[Tensor, str] | None:
    """What pairs the parameters across ranks. None for an optimizer that is not distributed."""
    distribution = distribution_of(optimizer)
    return None if distribution is None else name_all(optimizer, distribution.names)


def retire(optimizer: Optimizer) -> None:
    if distribution := distribution_of(optimizer):
        distribution.retire()


def unshard(optimizer: Optimizer, keeps_state: bool = True) -> None:
    """Make `optimizer.state` whole, or else empty, until the next step. It needs no call on the other ranks."""
    if (distribution := distribution_of(optimizer)) and distribution.sharding is not None:
        if not keeps_state:
            optimizer.state = collections.defaultdict(dict)
        distribution.sharding.unshard(optimizer)
