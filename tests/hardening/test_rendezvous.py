"""No message, even with the right signature, stops the rendezvous from serving the others."""

import contextlib
import dataclasses
import socket

from hypothesis import given, settings
from hypothesis import strategies as st

from halay._config import Placement, read_settings
from halay._control.client import report_loss
from halay._control.messages import seal
from halay._control.server import Rendezvous

_ODD = st.sampled_from([None, True, "x", -1, 1.5, [], [[]], {}, [0, "x"]])
_VALID = st.sampled_from(
    [{"meet": [0, 1]}, {"meet": [0]}, {"meet": [0, 2]}, {"ready": 1}, {"line": 1}, {"card": {}}, {}]
)
_MESSAGES = st.builds(
    lambda valid, rank, changes: valid | {"rank": rank} | changes,
    _VALID,
    st.integers(0, 2),
    st.dictionaries(st.sampled_from(["meet", "rank", "generation", "who", "lost"]), _ODD, max_size=1),
)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 1), _MESSAGES), max_size=6))
def test_any_conversation(conversation):
    with contextlib.closing(Rendezvous()) as server:
        server.start()
        own = read_settings(server.environment | Placement(rank=9).as_environment())
        with contextlib.ExitStack() as stack:
            callers = [stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) for _ in range(2)]
            for caller in callers:
                caller.connect(f"\0{own.rendezvous}")
            for caller, message in conversation:
                with contextlib.suppress(ConnectionError):
                    callers[caller].send(seal(message, own.secret))
                report_loss(own, 7)  # Its answer shows that the message before it has had its turn.
        report_loss(own, 7)
        report_loss(dataclasses.replace(own, placement=Placement(rank=8)), 7)
        assert server.rank_lost_by(8) == 7
