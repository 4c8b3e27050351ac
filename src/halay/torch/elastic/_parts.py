"""How each kind of object in a TorchState is captured, and put back in place."""

import collections
import inspect
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from halay._elastic.parts import Part, key_misfit, shape_misfit
from halay.torch._broadcast_state import lay_out_like
from halay.torch._compat import forget_unscaling, layer_versions
from halay.torch._distribution import distribution_of, parameter_names
from halay.torch._reducer import Unfinished
from halay.torch._wrappers import keeping_groups, state_of, with_inner
from halay.torch.elastic._snapshots import freeze, shape_of, thaw


class TorchPart(Part):
    kind: str

    def __init__(self, live: Any) -> None:
        self.live = live

    def capture(self) -> Any:
        return {"kind": self.kind, **self._capture()}

    def misfit(self, snapshot: Any) -> str | None:
        kind = snapshot.get("kind") if isinstance(snapshot, dict) else None
        return self._misfit(snapshot) if kind == self.kind else f"it is {self.kind} here, and {kind or 'not'} there"

    def shared(self) -> Mapping[Hashable, object]:
        return {"": self.live}

    def parameters(self) -> Iterable[Tensor]:
        return ()

    def adapt(self, snapshot: Any) -> None:
        """After a sync, on rank 0 too: redo whatever depends on the job's size."""

    def _capture(self) -> dict[str, Any]:
        raise NotImplementedError

    def _misfit(self, snapshot: Any) -> str | None:
        raise NotImplementedError


class ModelPart(TorchPart):
    kind = "a model"

    def apply(self, snapshot: Any) -> None:
        # Weights are copied into the live ones, so a device need not hold them twice. Extra state is taken as it is.
        contents = collections.OrderedDict(
            (name, thaw(value, stays_on_host=not name.endswith("_extra_state")))
            for name, value in snapshot["contents"].items()
        )
        layer_versions(contents).update(thaw(snapshot["versions"]))
        self.live.load_state_dict(contents)

    def shared(self) -> Mapping[Hashable, object]:
        return dict(itertools.chain(self.live.named_modules(), self.live.named_parameters(), self.live.named_buffers()))

    def parameters(self) -> Iterable[Tensor]:
        return list(self.live.parameters())

    def _capture(self) -> dict[str, Any]:
        contents = self.live.state_dict()
        for name in (name for name, value in contents.items() if is_lazy(value)):
            raise ValueError(f'"{name}" belongs to a lazy module. Call the model once before it goes into a state.')
        return {"contents": freeze(dict(contents)), "versions": freeze(dict(layer_versions(contents)))}

    def _misfit(self, snapshot: Any) -> str | None:
        here, there = self.live.state_dict(keep_vars=True), snapshot["contents"]
        # Buffers are left to load_state_dict, as some modules resize theirs in it.
        shapes = {name: tuple(value.shape) for name, value in here.items() if isinstance(value, torch.nn.Parameter)}
        return key_misfit(here, there) or shape_misfit(shapes, {name: shape_of(there[name]) for name in shapes})


class OptimizerPart(TorchPart):
    """Besides its `state_dict`, the gradients of a step that has begun. The same for the optimizers that it wraps."""

    kind = "an optimizer"

    def apply(self, snapshot: Any) -> None:
        family = self._family(snapshot)
        for part, saved in family:
            del part.live.param_groups[len(saved["groups"]) :]  # The script will add them again.
        with keeping_groups([part.live for part, _ in family]):
            for part, saved in family:
                part._load(saved)
        self.adapt(snapshot)

    def adapt(self, snapshot: Any) -> None:
        for part, saved in self._family(snapshot):
            if (distribution := distribution_of(part.live)) is None:
                continue
            if distribution.holds_share(part.live):  # On rank 0. The others have the whole state, which all cut anew.
                self.apply(snapshot)
                return
            step = saved["unfinished"]
            distribution.restart(part.live, saved["number"], step and Unfinished(**thaw(step)))

    def shared(self) -> Mapping[Hashable, object]:
        names = self._names()
        inner: dict[Hashable, object] = {("inner", index): part.live for index, part in enumerate(self._inner())}
        return {"": self.live, **inner, **{("parameter", name): parameter for parameter, name in names.items()}}

    def parameters(self) -> Iterable[Tensor]:
        return [parameter for group in self.live.param_groups for parameter in group["params"]]

    def _inner(self) -> list["OptimizerPart"]:
        return list(map(OptimizerPart, with_inner(self.live)[1:]))

    def _family(self, snapshot: Any) -> list[tuple["OptimizerPart", Any]]:
        return [(self, snapshot), *zip(self._inner(), snapshot.get("inner", ()), strict=False)]

    def _load(self, snapshot: Any) -> None:
        optimizer, contents = self.live, thaw(snapshot["contents"])
        is_standard = contents.keys() == {"state", "param_groups"}
        if is_standard:
            self._reorder(contents["param_groups"], snapshot["groups"])
        optimizer.load_state_dict(contents)
        if is_standard:
            keys = (key for group in contents["param_groups"] for key in group["params"])
            for key, parameter in zip(keys, self.parameters(), strict=True):
                if (state := state_of(optimizer).get(parameter)) is not None:
                    _undo_cast(state, contents["state"].get(key, {}))
                    lay_out_like(parameter, state)

    def _capture(self) -> dict[str, Any]:
        return self._capture_own() | {"inner": [part._capture_own() for part in self._inner()]}

    def _capture_own(self) -> dict[str, Any]:
        distribution = distribution_of(self.live)
        reducer = distribution.reducer if distribution else None
        step = reducer.unfinished() if reducer else None
        return {
            "class": type(self.live).__name__,
            "contents": freeze(self.live.state_dict()),
            "groups": self._groups(),
            "number": reducer.number if reducer else None,
            "unfinished": step and freeze(step._asdict()),
        }

    def _misfit(self, snapshot: Any) -> str | None:
        if problem := next(filter(None, (part._own_misfit(saved) for part, saved in self._family(snapshot))), None):
            return problem
        here, there = len(self._inner()), len(snapshot.get("inner", ()))
        return None if here == there else f"it wraps {here} optimizers here, and {there} there"

    def _own_misfit(self, snapshot: Any) -> str | None:
        if problem := _class_misfit(self.live, snapshot):
            return problem
        here, there = self._groups(), snapshot["groups"]
        if (sizes := list(map(len, here))) != (their_sizes := list(map(len, there))):
            return f"the groups have {sizes} parameters here, and {their_sizes} there"
        for own, theirs in zip(here, there, strict=True):
            shapes = theirs if own.keys() == theirs.keys() else dict(zip(own, theirs.values(), strict=True))
            if problem := shape_misfit(own, shapes):
                return problem
        return None

    def _names(self) -> dict[Tensor, str]:
        return parameter_names(self.live) or {p: f"parameter {index}" for index, p in enumerate(self.parameters())}

    def _groups(self) -> list[dict[str, tuple[int, ...]]]:
        names = self._names()
        return [{names[p]: tuple(p.shape) for p in group["params"]} for group in self.live.param_groups]

    def _reorder(self, saved_groups: list[dict[str, Any]], their_groups: list[dict[str, Any]]) -> None:
        """Names pair the parameters of a DistributedOptimizer, which each rank may list in its own order."""
        for saved, own, theirs in zip(saved_groups, self._groups(), their_groups, strict=True):
            saved.pop("param_names", None)
            if own.keys() == theirs.keys() and len(theirs) == len(saved["params"]):
                keys = dict(zip(theirs, saved["params"], strict=True))
                saved["params"] = [keys[name] for name in own]


class SamplerPart(TorchPart):
    kind = "a sampler"

    def apply(self, snapshot: Any) -> None:
        self.live.shuffle, self.live.seed = snapshot["shuffle"], snapshot["seed"]
        self.live.load_state_dict(thaw(snapshot["contents"]))

    adapt = apply

    def shared(self) -> Mapping[Hashable, object]:
        return {"": self.live, "dataset": self.live.dataset}

    def _capture(self) -> dict[str, Any]:
        sampler = self.live
        order = {"length": len(sampler.dataset), "shuffle": sampler.shuffle, "seed": sampler.seed}
        return {"contents": freeze(sampler.state_dict()), **order}

    def _misfit(self, snapshot: Any) -> str | None:
        here, there = len(self.live.dataset), snapshot["length"]
        # Between epochs the position means the same in any data set.
        is_fit = here == there or not snapshot["contents"].get("processed_num")
        return None if is_fit else f"the data set has {here} samples here, and {there} there"


class ParameterPart(TorchPart):
    """A tensor that is trained, and which an optimizer therefore holds."""

    kind = "a parameter"

    def apply(self, snapshot: Any) -> None:
        self.live.detach().copy_(thaw(snapshot["contents"]))

    def parameters(self) -> Iterable[Tensor]:
        return [self.live]

    def _capture(self) -> dict[str, Any]:
        return {"contents": freeze(self.live)}

    def _misfit(self, snapshot: Any) -> str | None:
        return shape_misfit({"data": self.live.shape}, {"data": shape_of(snapshot["contents"])})


class StateDictPart(TorchPart):
    """A scheduler, a GradScaler, or anything else with `state_dict` and `load_state_dict`."""

    kind = "an object with a state_dict"

    def apply(self, snapshot: Any) -> None:
        self.live.load_state_dict(thaw(snapshot["contents"]))
        forget_unscaling(self.live)

    def _capture(self) -> dict[str, Any]:
        contents = self.live.state_dict()
        if type(contents) is dict:  # Older schedulers list their own methods, which would bring a copy of everything.
            contents = {key: value for key, value in contents.items() if not _is_method_of(self.live, value)}
        return {"class": type(self.live).__name__, "contents": freeze(contents)}

    def _misfit(self, snapshot: Any) -> str | None:
        return _class_misfit(self.live, snapshot)


def _class_misfit(live: object, snapshot: Any) -> str | None:
    here, there = type(live).__name__, snapshot["class"]
    return None if here == there else f"the class is {here} here, and {there} there"


def _is_method_of(owner: object, value: object) -> bool:
    return inspect.ismethod(value) and value.__self__ is owner


def _undo_cast(loaded: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """load_state_dict casts all state to the parameter's dtype, and so rounds float32 moments of 16-bit weights."""
    for key, value in saved.items():
        if isinstance(value, Tensor) and isinstance(loaded.get(key), Tensor) and loaded[key].dtype != value.dtype:
            loaded[key] = value.to(loaded[key].device)
