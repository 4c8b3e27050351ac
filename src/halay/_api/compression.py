"""The interface of a compressor. Each binding adds those that know its tensors."""

from typing import Any, Protocol


class Compressor(Protocol):
    """Makes a tensor smaller for an allreduce, and restores the result."""

    def compress(self, tensor: Any, /) -> tuple[Any, Any]:
        """Return the tensor to send, and what `decompress` will need."""

    def decompress(self, tensor: Any, ctx: Any, /) -> Any: ...


class NoneCompressor:
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor
