"""A graph outlives shutdown() and init(), after which the job may have other ranks."""

from halay._api.gradient_options import Reduction
from halay._runtime import current, membership


def may_have_peers() -> bool:
    """Whether a graph needs its collectives. A rank that is alone now may have company when the graph runs."""
    session = current.require_session()
    return max(session.placement.size, session.launched_size) > 1 or membership.of_this_process() is not None


def may_be_needed(reduction: Reduction) -> bool:
    return reduction.process_set.included() and may_have_peers()


def place() -> tuple[int, int]:
    """The rank and the size."""
    placement = current.require_session().placement
    return placement.rank, placement.size
