import pytest

from halay._control.addresses import Address, is_hardware, own_addresses, rank_candidates
from halay._control.discovery import Endpoint, choose_addresses, hosts_to_probe
from halay._control.hub import Hub
from halay._control.seating import FAN_OUT, Card, Seat, deal_ranks, tree_neighbours

LOOPBACK = Address("lo", "127.0.0.1", "127.0.0.0/8")
DOCKER = Address("docker0", "172.17.0.1", "172.17.0.0/16", 10000)


def on(subnet, host, megabits=0):
    return Address(f"eth{subnet}", f"10.{subnet}.0.{host + 1}", f"10.{subnet}.0.0/24", megabits)


def card(host):
    return {"card": Card(host, host, host, 1, [on(0, ord(host))])._asdict(), "among": []}


def test_the_fastest_subnet_that_all_share_comes_first():
    hosts = [(f"machine {n}", [LOOPBACK, DOCKER, on(1, n, 1000), on(2, n, 25000)]) for n in range(3)]
    for n in range(2):
        hosts[n][1].append(on(3, n, 100000))
    assert rank_candidates(hosts)[0] == [on(2, 0, 25000), on(1, 0, 1000), on(3, 0, 100000)]


def test_a_card_of_unknown_speed_comes_before_a_tunnel(tmp_path):
    hosts = [(f"machine {n}", [on(9, n, 10000), on(n, n)._replace(is_hardware=True)]) for n in range(2)]
    assert [addresses[0].interface for addresses in rank_candidates(hosts)] == ["eth0", "eth1"]
    for name, kind in {"eth0": "", "bond0": "bond", "tun0": "", "flannel": "vxlan"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "uevent").write_text(f"DEVTYPE={kind}\n")
        if kind:
            (tmp_path / name / "lower_eth0").symlink_to(tmp_path / "eth0")
    (tmp_path / "eth0/device").mkdir()
    assert sorted(folder.name for folder in filter(is_hardware, tmp_path.iterdir())) == ["bond0", "eth0"]


def test_hosts_on_one_machine_use_only_loopback():
    assert rank_candidates([("same", [on(0, 0), LOOPBACK])] * 2) == [[LOOPBACK]] * 2


def test_own_addresses_include_loopback_and_a_wrong_name_is_explained():
    assert own_addresses(["lo", "none0"])[0] == LOOPBACK
    with pytest.raises(ValueError, match="no working interface named none0. It has lo"):
        own_addresses(["none0"])


def test_an_address_counts_only_if_every_prober_reached_it():
    endpoints = [Endpoint(n, f"node{n}", 1, [on(1, n), on(2, n)]) for n in range(3)]
    findings = [{m: {on(1, m).ip: "", on(2, m).ip: ""} for m in hosts_to_probe(n, 3)} for n in range(3)]
    findings[0][2][on(1, 2).ip] = "no answer"
    assert choose_addresses(endpoints, findings) == [on(1, 0), on(1, 1), on(2, 2)]
    findings[1][2][on(2, 2).ip] = "connection refused"
    with pytest.raises(ConnectionError, match=r"node0 cannot reach node2 \(10.1.0.3 on eth1: no answer"):
        choose_addresses(endpoints, findings)


@pytest.mark.parametrize("count", [1, 2, 17, 18, 32, 273, 1024])
def test_the_tree_holds_every_host_once_and_in_order(count):
    def walk(host, depth):
        children = tree_neighbours(host, count)[1]
        assert len(children) <= FAN_OUT and depth <= 3
        assert all(tree_neighbours(child, count)[0] == host for child in children)
        return [host, *(below for child in children for below in walk(child, depth + 1))]

    assert walk(0, 0) == list(range(count))


def test_ranks_that_are_dealt_out_in_turn_get_their_places():
    answers = {}
    hub = Hub(5, answers.__setitem__)
    for rank in (4, 0, 3, 1):
        hub.receive(rank, card("abaca"[rank]))
    hub.receive(0, {"who": True})
    assert answers == {0: {"missing": "rank 2"}}
    hub.receive(2, card("a"))
    places = [Seat.from_json(answers[rank]["seat"]).placement for rank in range(5)]
    assert [(p.local_rank, p.local_size, p.cross_rank, p.cross_size) for p in places] == [
        (0, 3, 0, 3), (0, 1, 1, 3), (1, 3, 0, 1), (0, 1, 2, 3), (2, 3, 0, 1),
    ]  # fmt: skip


def test_a_rank_that_has_exited_ends_the_meeting_and_every_later_one():
    answers = {}
    hub = Hub(3, answers.__setitem__)
    hub.receive(0, card("a"))
    hub.rank_exited(2, "exited with code 0")
    hub.receive(1, card("b"))
    assert answers == {rank: {"absent": 2, "how": "exited with code 0"} for rank in (0, 1)}


def test_processes_of_one_host_get_consecutive_ranks_whatever_the_hosts_are_called():
    dealt = deal_ranks(["b", "a", "b", "c", "a"], ["same"] * 5)
    assert [index for index, _ in dealt] == [0, 2, 1, 4, 3]
    places = [(at.rank, at.local_rank, at.local_size, at.cross_rank, at.cross_size) for _, at in dealt]
    assert places == [(0, 0, 2, 0, 3), (1, 1, 2, 0, 2), (2, 0, 2, 1, 3), (3, 1, 2, 1, 2), (4, 0, 1, 2, 3)]
