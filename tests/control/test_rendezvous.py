import dataclasses
import os
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from halay._config import Placement, read_settings
from halay._control.client import meet, report_loss
from halay._control.messages import MAX_BYTES, seal
from halay._control.server import Rendezvous
from halay._errors import HorovodInternalError


@pytest.fixture
def server():
    rendezvous = Rendezvous()
    rendezvous.start()
    yield rendezvous
    rendezvous.close()


def settings(server, rank):
    return read_settings(server.environment | Placement(rank, 3, rank, 3).as_environment())


def attend(settings, members=(0, 1)):
    with meet(settings, members, "init()") as memory:
        identity = os.fstat(memory).st_ino
        os.close(memory)
    return identity


def attend_together(server):
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(attend, [settings(server, 0), settings(server, 1)])
    assert first == second
    return first


def test_members_get_the_same_memory_and_each_meeting_its_own(server):
    assert attend_together(server) != attend_together(server)


def test_a_wrong_secret_gets_nothing(server):
    with pytest.raises(HorovodInternalError, match="cannot reach its launcher"):
        attend(dataclasses.replace(settings(server, 0), secret="guess"))
    attend_together(server)


def test_bad_messages_close_only_their_own_connection(server):
    own = settings(server, 0)
    signed = [seal(message, own.secret) for message in ([1], {"meet": 1, "rank": 0}, {"lost": 1}, {"meet": [[]]})]
    for packet in (b"x", b"x" * (MAX_BYTES + 1), *signed):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(30)
            connection.connect(f"\0{own.rendezvous}")
            connection.send(packet)
            assert connection.recv(100) == b""
    attend_together(server)


def test_a_rank_cannot_attend_twice(server):
    with ThreadPoolExecutor() as threads:
        twins = as_completed([threads.submit(attend, settings(server, 0)) for _ in range(2)])
        try:
            assert "already waiting as rank 0" in str(next(twins).exception())
        finally:
            server.rank_exited(1, "exited with code 3")
        assert "exited with code 3 while rank 0 waited" in str(next(twins).exception())
    assert server.rank_lost_by(0) == 1


def test_a_member_that_gives_up_ends_the_meeting(server):
    with ThreadPoolExecutor() as threads:
        patient = threads.submit(attend, settings(server, 0))
        with pytest.raises(ZeroDivisionError), meet(settings(server, 1), (0, 1), "init()") as memory:
            os.close(memory)
            raise ZeroDivisionError
        with pytest.raises(HorovodInternalError, match="rank 1 .* gave up"):
            patient.result()


def test_a_loss_is_forgotten_once_the_rank_has_met_its_peers_again(server):
    report_loss(settings(server, 0), 1)
    assert (server.rank_lost_by(0), server.rank_lost_by(1)) == (1, None)
    attend_together(server)
    assert server.rank_lost_by(0) is None
