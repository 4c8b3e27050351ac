"""What can be done with a cluster. Each operation returns when it is complete, or leaves things as they were."""

import contextlib
import datetime
import os
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from halay._cluster import access, images, keys, store
from halay._cluster.errors import ClusterError, NotFoundError, WrongStateError
from halay._cluster.model import Cluster, Node, NodeState, Phase, Spec, State, Status
from halay._cluster.provider import PROVIDERS, get_provider
from halay._cluster.request import Request, check_choices, check_node_count, make_spec

Report = Callable[[str], object]  # Takes news of a wait, as a sentence.

_POLL_SECONDS = (0.05, 1.0)
_QUIET_SECONDS = 3.0
_NO_GLOO = (
    "The image {image} is not known to have PyTorch. A job on several nodes needs its Gloo, unless it uses MPI: "
    "run `pip install torch` in the image."
)


def _say_nothing(text: str) -> None:
    pass


def create(request: Request, report: Report = _say_nothing) -> Status:
    with explained_os_errors(), contextlib.ExitStack() as held:
        access.require_client()
        spec = _checked_spec(request)
        with store.whole_store():
            cluster = _new_cluster(spec)
            held.enter_context(store.adding(cluster))
        try:
            keys.generate(spec)
            _bring_about(cluster, spec.node_names, report)
            store.write(replace(cluster, phase=Phase.ON))
        except BaseException:
            with contextlib.suppress(ClusterError, OSError):  # The record then stays, and the next command tries again.
                _remove(cluster)
            raise
        if spec.provider == "local" and "pytorch" not in spec.image.frameworks:
            report(_NO_GLOO.format(image=spec.image.name))
        return _look_at(store.read(spec.name))


def dry_run(request: Request) -> str:
    """What a create would make."""
    with explained_os_errors():
        check_choices(request, PROVIDERS)
        spec = make_spec(request, images.find_image(request.image, request.provider, request.framework))
        return get_provider(spec.provider).describe(_new_cluster(spec))


def show(name: str) -> Status:
    with explained_os_errors():
        cluster = store.read(name)
        if store.is_abandoned(cluster):
            try:
                with store.operating_on(name) as current:
                    if current == cluster:
                        _remove(cluster)
            except NotFoundError:
                raise
            except ClusterError as error:
                return Status(replace(cluster, phase=Phase.DELETING), [], str(error))
            cluster = store.read(name)
        return _look_at(cluster)


def list_clusters() -> tuple[list[Status], list[str]]:
    """Those that can be read, and why each of the others cannot."""

    def try_to_show(name: str) -> Status | str | None:
        try:
            return show(name)
        except NotFoundError:
            return None
        except ClusterError as error:
            return str(error)

    with explained_os_errors(), ThreadPoolExecutor(8) as pool:
        found = list(pool.map(try_to_show, store.names()))
    return [each for each in found if isinstance(each, Status)], [each for each in found if isinstance(each, str)]


def scale(name: str, nodes: int, report: Report = _say_nothing) -> Status:
    """The launcher stays, and the last workers go first. A stopped cluster stays stopped."""
    check_node_count(nodes)
    with _changing(name, report) as before:
        phase = Phase.OFF if before.state is State.STOPPED else before.cluster.phase
        return _change(before, replace(before.cluster.spec, nodes=nodes), phase, report)


def start(name: str, report: Report = _say_nothing) -> Status:
    with _changing(name, report) as before:
        return _change(before, before.cluster.spec, Phase.ON, report)


def stop(name: str, report: Report = _say_nothing) -> Status:
    with _changing(name, report) as before:
        return _change(before, before.cluster.spec, Phase.OFF, report)


def delete(name: str, report: Report = _say_nothing, *, force: bool = False) -> None:
    """With `force`, the record goes even if it cannot be read, or the provider cannot remove the nodes."""
    with explained_os_errors(), store.holding(name, _waiting_notice(name, report)):
        cluster = None
        try:
            _remove(cluster := store.read(name))
        except NotFoundError:
            raise
        except ClusterError as error:
            if not force:
                if cluster:
                    store.write(cluster)
                text = f"{error.text} A forced delete forgets the cluster all the same."
                raise ClusterError(text, command_hint="Add --force.") from None
            report(f"{error} Its nodes may still exist.")
            store.remove(name)


def log(name: str, node: str = "") -> str:
    """What the node's first process and its sshd have said."""
    with explained_os_errors():
        cluster = store.read(name)
        node = access.choose_node(cluster.spec, node)
        return get_provider(cluster.spec.provider).logs(cluster, [node])[node]


def all_logs(name: str) -> dict[str, str]:
    """As `log`, by node."""
    _clear_if_abandoned(name)
    with explained_os_errors():
        cluster = store.read(name)
        return get_provider(cluster.spec.provider).logs(cluster, cluster.spec.node_names)


@contextlib.contextmanager
def explained_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        what = f"Cannot use {error.filename}: {error.strerror}" if error.filename else str(error)
        raise ClusterError(f"{what}. Clusters are kept in HALAY_HOME: make room there, or set it anew.") from error


def _clear_if_abandoned(name: str) -> None:
    """`show` clears away what a killed command has left. For any other cluster it would ask the provider in vain."""
    with explained_os_errors():
        if store.is_abandoned(store.read(name)):
            show(name)


def _checked_spec(request: Request) -> Spec:
    check_choices(request, PROVIDERS)
    with contextlib.suppress(NotFoundError):
        _clear_if_abandoned(request.name)
    store.check_name_is_free(request.name)
    spec = make_spec(request, images.find_image(request.image, request.provider, request.framework))
    return get_provider(spec.provider).check(spec, {})


def _new_cluster(spec: Spec) -> Cluster:
    details = get_provider(spec.provider).allot(spec, {}, store.read_others(spec.name))
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return Cluster(spec, os.urandom(8).hex(), now, Phase.CREATING, details)


def _look_at(cluster: Cluster) -> Status:
    try:
        return Status(cluster, get_provider(cluster.spec.provider).nodes(cluster))
    except ClusterError as error:
        return Status(cluster, [], str(error))


def _waiting_notice(name: str, report: Report) -> Callable[[], object]:
    return lambda: report(f"Waiting for another command on {name} to end.")


@contextlib.contextmanager
def _changing(name: str, report: Report) -> Iterator[Status]:
    _clear_if_abandoned(name)
    with explained_os_errors(), store.operating_on(name, _waiting_notice(name, report)) as cluster:
        before = _look_at(cluster)
        if before.problem:
            raise ClusterError(before.problem)
        if cluster.phase not in (Phase.ON, Phase.OFF):
            raise WrongStateError(f"{name} was left half made. Delete it, and create it again.")
        yield before


def _change(before: Status, spec: Spec, phase: Phase, report: Report) -> Status:
    provider, earlier = get_provider(spec.provider), before.cluster
    existing = {node.name for node in before.nodes if node.state not in (NodeState.STOPPED, NodeState.STOPPING)}
    added = [node for node in spec.node_names if node not in existing and phase is Phase.ON]
    if added or spec.nodes > earlier.spec.nodes:
        spec = provider.check(spec, earlier.details)
    with store.whole_store():
        details = provider.allot(spec, earlier.details, store.read_others(spec.name))
        cluster = replace(earlier, spec=spec, phase=phase, details=details)
        store.write(cluster)
    try:
        _bring_about(cluster, added, report)
    except BaseException:
        if added:  # Nodes that were told to stop cannot be had back.
            earlier = earlier if existing else replace(earlier, phase=Phase.OFF)
            with contextlib.suppress(ClusterError, OSError):
                store.write(earlier)
                _bring_about(earlier, (), report)
        raise
    return _look_at(cluster)


def _bring_about(cluster: Cluster, added: Collection[str], report: Report) -> None:
    """Only the added nodes must come to run: one that was dead before holds up no other change."""
    provider = get_provider(cluster.spec.provider)
    access.write_config(cluster)
    provider.apply(cluster)
    began, told, wanted = time.monotonic(), "", set(cluster.wanted_nodes)
    while awaited := [node for node in provider.nodes(cluster) if _is_awaited(node, wanted, added)]:
        for node in awaited:
            if node.name in added and node.state in (NodeState.DEAD, NodeState.STOPPED):
                raise ClusterError(f"{node.name} did not start. {node.note}".strip())
        news = f"{awaited[0].name} is {awaited[0].state.lower()}. {awaited[0].note}".strip()
        waited = time.monotonic() - began
        if waited > provider.patience_seconds:
            raise ClusterError(f"Gave up after {provider.patience_seconds:g} s: {news}")
        if waited > _QUIET_SECONDS and news != told:
            report(told := news)
        time.sleep(min(max(_POLL_SECONDS[0], waited / 10), _POLL_SECONDS[1]))


def _is_awaited(node: Node, wanted: Collection[str], added: Collection[str]) -> bool:
    if node.name in wanted:
        return node.name in added and node.state is not NodeState.RUNNING
    return node.state is not NodeState.STOPPED


def _remove(cluster: Cluster) -> None:
    cluster = replace(cluster, phase=Phase.DELETING)
    try:
        store.write(cluster)
    except OSError:  # A full disk must not stand in the way of making room.
        store.discard_record(cluster.name)
    get_provider(cluster.spec.provider).remove(cluster)
    store.remove(cluster.name)
