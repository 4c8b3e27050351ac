"""One member's share of an optimizer's state: cutting it out, and putting all members' together again."""

import collections
import functools
import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from halay.torch._sharded.layout import Cut, Form, deal

State = dict[Tensor, dict[str, Any]]

# What torch's element-wise optimizers keep once for each parameter. Shapes cannot tell, as a parameter may be 0-d.
_SCALARS = ("step", "mu_product", "eta", "mu")
_SPREAD = (
    "With shard=True, a parameter's state is spread over the ranks, so optimizer.state does not have it. "
    "Read it from optimizer.state_dict(), and change it with load_state_dict()."
)


class Share(State):
    """Stands in as `optimizer.state`. Its keys are pieces, and parameters that no gradient has reached yet."""

    def __init__(self, whole: State, me: int, members: int) -> None:
        super().__init__(whole)
        self.me, self.members = me, members
        # In the same order on every member.
        self.cuts: dict[Tensor, Cut] = {}
        self._clearings = 0

    def __missing__(self, key: Tensor) -> dict[str, Any]:
        state = self[key] = {}
        return state

    def __setitem__(self, key: Tensor, value: dict[str, Any]) -> None:
        if key in self.cuts:
            raise RuntimeError(_SPREAD)
        super().__setitem__(key, value)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise RuntimeError(_SPREAD)

    def clear(self) -> None:
        self._clearings += 1
        super().clear()

    def cut(self, parameters: Sequence[Tensor]) -> None:
        """Deal out those that are new. The others stay where they are, so no state has to travel."""
        new = [parameter for parameter in parameters if parameter not in self.cuts]
        for parameter, spans in zip(new, deal(list(map(Tensor.numel, new)), self.members), strict=True):
            form, whole = Form.of(parameter), self.pop(parameter, None)
            own = next((span for span in spans if span.member == self.me), None)
            piece = None
            if own is not None:
                piece = form.flatten(parameter.detach())[own.start : own.stop]
                if whole:
                    self[piece] = {
                        key: form.flatten(value)[own.start : own.stop].clone()
                        if _is_divided(key, value)
                        else _copy(value)
                        for key, value in whole.items()
                    }
            self.cuts[parameter] = Cut(form, spans, own, piece)

    def follow_parameters(self) -> bool:
        """After a script has replaced `.data`. False if one now has another form, which its cut does not fit."""
        if any(Form.of(parameter) != cut.form for parameter, cut in self.cuts.items()):
            return False
        for parameter, (form, _, own, piece) in self.cuts.items():
            if own is not None and piece is not None:
                piece.data = form.flatten(parameter.detach())[own.start : own.stop]
        return True

    def pack(self) -> memoryview:
        """For any thread, between steps."""
        return self.packer()()

    def packer(self) -> Callable[[], memoryview]:
        """It holds the state as it is now, but no weights or gradients."""
        cuts = list(self.cuts.values())
        return functools.partial(_pack, self._own_states(cuts), self._clearings, {cut.form.device for cut in cuts})

    def assemble(self, others: Iterable[tuple[int, bytearray]]) -> State:
        """The whole state, from what the other members have packed. What was cut comes back in host memory."""
        cuts, parameters = list(self.cuts.values()), list(self.cuts)
        flats: dict[int, dict[str, Any]] = {}
        filled: collections.Counter[tuple[int, str]] = collections.Counter()

        def add(member: int, states: dict[int, dict[str, Any]]) -> None:
            for index, state in states.items():
                _, start, stop = next(span for span in cuts[index].spans if span.member == member)
                flat, size = flats.setdefault(index, {}), cuts[index].form.shape.numel()
                for key, value in state.items():
                    if _is_divided(key, value):
                        if key not in flat:
                            flat[key] = torch.empty(size, dtype=value.dtype, device="cpu")
                        flat[key][start:stop] = value
                        filled[index, key] += stop - start
                    elif key not in flat:
                        flat[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value

        add(self.me, self._own_states(cuts))
        for member, packed in others:
            states, clearings = torch.load(io.BytesIO(packed), map_location="cpu", weights_only=True)
            if clearings != self._clearings:
                raise RuntimeError(
                    "Only some ranks have cleared optimizer.state, so the state cannot be put together. Clear it on "
                    "all, with hvd.barrier() between that and state_dict()."
                )
            add(member, states)
        for (index, key), count in filled.items():
            if count != cuts[index].form.shape.numel():
                raise RuntimeError(f'Only some ranks have "{key}" in optimizer.state. Change it on all ranks alike.')
            flats[index][key] = cuts[index].form.unflatten(flats[index][key])
        pieces = {cut.piece for cut in cuts}
        uncut = {parameter: state for parameter, state in self.items() if parameter not in pieces}
        return uncut | {parameters[index]: state for index, state in flats.items()}

    def _own_states(self, cuts: list[Cut]) -> dict[int, dict[str, Any]]:
        return {index: self[cut.piece] for index, cut in enumerate(cuts) if cut.piece is not None and cut.piece in self}


def move_to_devices(whole: State, optimizer: Optimizer) -> State:
    """Put assembled state where load_state_dict would, but without its casts."""
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = whole.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and (key != "step" or counts_on_device):
                    state[key] = value.to(parameter.device)
    return collections.defaultdict(dict, whole)


def _pack(states: dict[int, dict[str, Any]], clearings: int, devices: Iterable[torch.device]) -> memoryview:
    for device in devices:
        if device.type != "cpu" and hasattr(module := getattr(torch, device.type), "Stream"):
            module.synchronize(device)  # The update may have run on another stream.
    file = io.BytesIO()
    torch.save((states, clearings), file)
    return file.getbuffer()


def _is_divided(key: str, value: object) -> bool:
    return isinstance(value, Tensor) and key not in _SCALARS


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
