"""A group that spans hosts meets twice in a row through one store."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from halay._config import read_settings
from halay._control.patience import StartWatch
from halay._control.seating import Card
from halay._runtime.meeting.store import take_seat
from tests.launch.jobs import wait_until


class Overtaken:
    """Once its rank has posted a card, the chair deals the seats and opens its next meeting between two calls."""

    def __init__(self, store):
        self.store, self.token, self.cards = store, None, 0

    def __getattr__(self, name):
        return getattr(self.store, name)

    def set(self, key, value):
        self.token, self.cards, self.card = key.split("/")[1], self.cards + 1, (key, value)
        if self.cards > 1:
            self.store.set(key, value)

    def check(self, keys):
        if self.card_is_late() and "meeting" in keys[0]:
            self.store.set(*self.card)
            wait_until(lambda: self.store.get(keys[0]).decode() != self.token)
            self.token = None
        return self.store.check(keys)

    def card_is_late(self):
        return self.cards == 1 and self.token


def test_a_slow_rank_does_not_hand_its_first_card_to_the_second_meeting():
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=60))
    slow = Overtaken(store)

    def meet(store, rank, port):
        watch = StartWatch(read_settings({"HOROVOD_START_TIMEOUT": "60"}), "new_group()", "")
        return take_seat(store, rank, [0, 1], Card(f"host{rank}", f"host{rank}.test", str(rank), port, []), watch)

    with ThreadPoolExecutor() as pool:
        chair = pool.submit(lambda: [meet(store, 0, port) for port in (0, 10)])
        meet(slow, 1, 0)
        assert slow.cards == 1
        meet(store, 1, 11)
        assert [endpoint.port for endpoint in chair.result()[1].endpoints] == [10, 11]
