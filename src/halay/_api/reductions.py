"""The collectives that compute, with Horovod's signatures. A binding exports an instance's methods."""

from collections.abc import Callable, Iterable
from operator import itemgetter

from halay._api import calls
from halay._api.adapter import T
from halay._api.blocking import Group
from halay._api.compression import Compressor, NoneCompressor
from halay._api.handles import Handle
from halay._api.shortcuts import ALLREDUCE, ALLREDUCE_IN_PLACE, REDUCESCATTER
from halay._api.signatures import choose_op
from halay._request import Kind, ReduceOp
from halay._runtime.process_sets import ProcessSet, engine_of, global_process_set

_first = itemgetter(0)
_AVERAGE = ReduceOp.Average  # Looking it up in the enum takes longer.


class Reductions(Group[T]):
    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Return the ranks' tensors combined element by element with `op`, which defaults to Average.

        Each input is first multiplied by `prescale_factor`, and the result by `postscale_factor`. Calls pair
        up across ranks by `name`, or else by their order.
        """
        op = _choose_op(op, average, name, process_set)
        if compression is not NoneCompressor:
            factors = (prescale_factor, postscale_factor)
            return self.grouped_allreduce([tensor], None, name, compression, op, *factors, process_set)[0]
        output = self._shortcut(
            engine_of(process_set), process_set, ALLREDUCE, tensor, name, op, prescale_factor, postscale_factor
        )
        if output is not None:
            return output
        return self._blocking.allreduce([tensor], name, op, prescale_factor, postscale_factor, process_set)[0]

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """`allreduce` in place. Returns `tensor`."""
        if op is None or average is not None:
            op = _choose_op(op, average, name, process_set)
        output = self._shortcut(
            engine_of(process_set), process_set, ALLREDUCE_IN_PLACE, tensor, name, op, prescale_factor, postscale_factor
        )
        if output is not None:
            return output
        return self.grouped_allreduce_([tensor], None, name, op, prescale_factor, postscale_factor, process_set)[0]

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Handle[T]:
        """Start an `allreduce`. Leave `tensor` unchanged until `synchronize()` returns the result."""
        op = _choose_op(op, average, name, process_set)
        return calls.start_allreduce(
            self._adapter, tensor, False, name, op, prescale_factor, postscale_factor, process_set
        )

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Handle[T]:
        """Start an `allreduce` in place."""
        op = _choose_op(op, average, name, process_set)
        return calls.start_allreduce(
            self._adapter, tensor, True, name, op, prescale_factor, postscale_factor, process_set
        )

    def grouped_allreduce(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`allreduce` of several tensors in one call. Their shapes and dtypes may differ."""
        op = _choose_op(op, average, name, process_set)
        return _compressed(
            calls.Preparing(Kind.ALLREDUCE, name, process_set),
            compression,
            tensors,
            lambda sent: self._blocking.allreduce(sent, name, op, prescale_factor, postscale_factor, process_set),
        )

    def grouped_allreduce_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`grouped_allreduce` in place."""
        op = _choose_op(op, average, name, process_set)
        return calls.allreduce(
            self._adapter, tensors, True, name, op, prescale_factor, postscale_factor, process_set
        ).run()

    def grouped_allreduce_async(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Handle[list[T]]:
        """Start a `grouped_allreduce`."""
        op = _choose_op(op, average, name, process_set)
        return calls.allreduce(
            self._adapter, tensors, False, name, op, prescale_factor, postscale_factor, process_set
        ).start()

    def grouped_allreduce_async_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Handle[list[T]]:
        """Start a `grouped_allreduce` in place."""
        op = _choose_op(op, average, name, process_set)
        return calls.allreduce(
            self._adapter, tensors, True, name, op, prescale_factor, postscale_factor, process_set
        ).start()

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int = ReduceOp.Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Reduce as `allreduce` does, and return this rank's share of the rows.

        If the rows don't divide evenly, the first ranks get one more.
        """
        if compression is NoneCompressor:
            output = self._shortcut(
                engine_of(process_set), process_set, REDUCESCATTER, tensor, name, op, prescale_factor, postscale_factor
            )
            if output is not None:
                return output
        return self.grouped_reducescatter(
            [tensor], name, compression, op, process_set, prescale_factor, postscale_factor
        )[0]

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = ReduceOp.Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> Handle[T]:
        """Start a `reducescatter`."""
        call = calls.reducescatter(self._adapter, [tensor], name, op, prescale_factor, postscale_factor, process_set)
        return call.then(_first).start()

    def grouped_reducescatter(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int = ReduceOp.Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        """`reducescatter` of several tensors in one call."""
        return _compressed(
            calls.Preparing(Kind.REDUCESCATTER, name, process_set),
            compression,
            tensors,
            lambda sent: self._blocking.reducescatter(sent, name, op, prescale_factor, postscale_factor, process_set),
        )

    def grouped_reducescatter_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        op: int = ReduceOp.Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> Handle[list[T]]:
        """Start a `grouped_reducescatter`."""
        return calls.reducescatter(
            self._adapter, tensors, name, op, prescale_factor, postscale_factor, process_set
        ).start()


def _compressed(
    preparing: calls.Preparing, compression: Compressor, tensors: Iterable[T], reduce: Callable[[list[T]], list[T]]
) -> list[T]:
    with preparing:
        pairs = [compression.compress(tensor) for tensor in tensors]
    results = reduce([sent for sent, _ in pairs])
    return [compression.decompress(result, context) for result, (_, context) in zip(results, pairs, strict=True)]


def _choose_op(op: int | None, average: bool | None, name: str | None, process_set: ProcessSet) -> int:
    if average is None:
        return _AVERAGE if op is None else op
    with calls.Preparing(Kind.ALLREDUCE, name, process_set):
        return choose_op(op, average, stacklevel=4)
