"""Runs on each host in the place of a job's agent. It answers each line of JSON on its input with one on its output."""

import json
import os
import queue
import signal
import sys
import threading
from typing import Any

from halay._control.addresses import network_identity, own_addresses
from halay._control.discovery import Endpoint, probe
from halay._control.door import Door
from halay._doctor.bandwidth import measure_stream, serve_streams
from halay._doctor.facts import gather_facts

ANSWER_MARK = b"halay-examiner-answers "
# A connection that is cut in silence never closes our input.
_IDLE_SECONDS = 900


class _Examiner:
    """Each method is a question."""

    def facts(self, folder: str, script: str | None, variables: dict[str, str]) -> Any:
        os.environ.update(variables)
        return gather_facts(folder, script)

    def listen(self, interfaces: list[str], secret: str, name: str) -> Any:
        addresses = own_addresses(interfaces)
        door = Door()
        door.open(secret, name)
        threading.Thread(target=serve_streams, args=(door,), daemon=True).start()
        return network_identity(), door.port, addresses

    def probe(self, endpoints: list[Any], secret: str) -> Any:
        return list(probe(map(Endpoint.from_json, endpoints), secret).items())

    def measure(self, ip: str, port: int, secret: str, name: str) -> Any:
        return measure_stream(ip, port, secret, name)


def main() -> None:
    questions: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_until_hung_up, args=(questions,), daemon=True).start()
    examiner = _Examiner()
    while True:
        signal.alarm(_IDLE_SECONDS)
        question, arguments = json.loads(questions.get())
        try:
            answer = {"value": getattr(examiner, question)(**arguments)}
        except (OSError, ValueError) as error:
            answer = {"error": str(error)}
        sys.stdout.buffer.write(b"\n" + ANSWER_MARK + json.dumps(answer).encode() + b"\n")
        sys.stdout.buffer.flush()


def _read_until_hung_up(questions: queue.SimpleQueue[bytes]) -> None:
    try:
        with open(0, "rb", closefd=False) as lines:
            for line in lines:
                questions.put(line)
    finally:
        os._exit(0)
