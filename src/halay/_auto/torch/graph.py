"""Walks autograd's graph."""

from collections.abc import Iterable
from typing import Any

from halay._auto.torch._compat import leaf_of, node_number


def nodes(outputs: Iterable[Any], since: int = 0) -> list[Any]:
    """Those behind tensors or gradient edges, in an order that depends only on the graph. Older ones end the walk."""
    roots = (output.node if hasattr(output, "node") else output.grad_fn for output in outputs)
    found = list(dict.fromkeys(root for root in roots if root is not None))
    seen = set(found)
    for node in found:
        if since and node_number(node) < since:
            continue
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                found.append(source)
    return [node for node in found if node_number(node) >= since] if since else found


def leaves(found: Iterable[Any]) -> list[Any]:
    return [leaf for leaf in map(leaf_of, found) if leaf is not None]
