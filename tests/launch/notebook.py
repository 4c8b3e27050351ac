"""A session with a real Jupyter kernel. It runs on a host of tests/rig, where it sees no other test's processes."""

import os
import sys

import psutil
from jupyter_client.manager import KernelManager

from tests.launch.jobs import DEADLINE_SECONDS

_DEFINITIONS = """
import horovod, inspect, subprocess, time

def share_of(total, rank):
    return total // (1 - rank)

def work(total):
    import halay.numpy as hvd
    hvd.init()
    print("said by", hvd.rank())
    return hvd.allreduce(share_of(total, 0) + hvd.rank(), op=hvd.Sum).item(), inspect.getsource(share_of)[:12]
"""
_FAILURE = """
def fail():
    import halay.numpy as hvd
    hvd.init()
    hvd.allreduce(share_of(1, hvd.rank()))

horovod.run(fail, np=2)
"""
_WAIT = "horovod.run(lambda: (subprocess.Popen(['sleep', '600']), print('ready'), time.sleep(600)), np=2)"


def execute(client, code, on_output=len):
    """What the cell shows as its output, and its result or error."""
    shown, ends = [], []

    def note(message):
        content = message["content"]
        if message["msg_type"] == "stream":
            shown.append(content["text"])
            on_output("".join(shown))
        elif message["msg_type"] == "error":
            ends.append(f"{content['ename']}: {content['evalue']}")
        elif message["msg_type"] == "execute_result":
            ends.append(content["data"]["text/plain"])

    client.execute_interactive(code, output_hook=note, stop_on_error=False, timeout=DEADLINE_SECONDS)
    return "".join(shown), "".join(ends)


def session(hosts):
    os.environ["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    manager = KernelManager(transport="ipc", ip="/run/kernel")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(DEADLINE_SECONDS)
    where = f"np=2, hosts={hosts!r}"
    interrupts = [manager.interrupt_kernel]

    def interrupt_when_ready(shown):
        if shown.count("ready") == 2 and interrupts:
            interrupts.pop()()

    assert execute(client, _DEFINITIONS) == ("", "")
    _, end = execute(client, _WAIT.replace("np=2", where), interrupt_when_ready)
    assert end == "KeyboardInterrupt: ", end
    assert not [each for each in psutil.process_iter() if each.name() == "sleep"]
    assert not psutil.Process(manager.provisioner.pid).children()

    shown, end = execute(client, f"horovod.run(work, args=(10,), {where})")
    assert sorted(shown.splitlines()) == ["[0]<stdout>:said by 0", "[1]<stdout>:said by 1"], shown
    assert end == "[(21, 'def share_of'), (21, 'def share_of')]", end

    _, end = execute(client, _FAILURE.replace("np=2", where))
    for part in ("RuntimeError", "share_of(1, hvd.rank())", "return total // (1 - rank)", "ZeroDivision", "rank 1 ("):
        assert part in end, end
    client.stop_channels()
    manager.shutdown_kernel(now=True)
