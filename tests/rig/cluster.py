"""Hosts made of namespaces, each with its own network, hostname, /dev/shm and sshd.

    with Cluster(3) as cluster:
        subprocess.run([*cluster.prefix(), "ssh", "node1.test", "hostname"])

All of them see this machine's files. Wherever a method takes a host, None is the login machine, login.test. Also there:

- port 2222, on which every sshd listens too;
- the user `guest`, who is root under another name, and `keyless`, who is asked for a password;
- `down.test`, an address on the cluster's network that no machine has. There is no DNS.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from halay._linux import pidfd_open
from tests.requirements import require_command, require_programs
from tests.rig import layout

_HERE = Path(__file__).parent
_PYTHON = [sys.executable, "-I", "-S"]
_UNSHARE = ["unshare", "--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
_SERVERS = {"sshd", "sshd-session", "munged", "slurmctld", "slurmscriptd", "slurmd", "slurmstepd"}
_MOST_HOSTS = 250


def require_cluster():
    require_programs("ip", "tc", "nft", "nsenter", "ssh", "ssh-keygen", "sshd")
    require_command([*_UNSHARE, "true"], "making hosts out of namespaces needs root")


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.02)
    return result


class Cluster:
    """Unless `plain`, the network is as confusing as real ones: each host has another interface name, all have the same
    address on docker0, and a host's own name resolves to 127.0.1.1 there.
    """

    def __init__(self, size, *, plain=False, shm_size="1g"):
        if not 1 <= size <= _MOST_HOSTS:
            raise ValueError(f"a cluster has 1 to {_MOST_HOSTS} hosts")
        self._machines = [layout.Machine(number, plain) for number in range(size + 1)]
        self._shm_size = shm_size
        self._is_shaped = False
        self._cuts = set()
        self.hosts = [machine.name for machine in self._machines[1:]]

    def __enter__(self):
        require_cluster()
        this_process = pidfd_open(os.getpid())
        command = [*_UNSHARE, *_PYTHON, _HERE / "first_process.py", str(this_process)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._keeper = subprocess.Popen(command, **pipes, pass_fds=[this_process], start_new_session=True)
        os.close(this_process)
        try:
            if not self._keeper.stdout.readline():
                raise RuntimeError("the cluster's first process did not start")
            (self._first_process,) = psutil.Process(self._keeper.pid).children()
            self._boot()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._keeper.communicate(b"end", timeout=60)

    def prefix(self, host=None):
        """What to put before a command to run it on `host`, with the caller's folder and environment.

        Signals to the process that this starts reach the command, and its exit code is the command's. A pid that the
        command prints is the cluster's own: see `process`.
        """
        return [*_PYTHON, str(_HERE / "enter.py"), str(self._namespaces(host))]

    def run(self, command, host=None, *, input="", timeout=60):
        """The output of a command that must succeed."""
        return _output_of([*self.prefix(host), *command], input, timeout)

    def path(self, inside):
        """Where this process finds what the cluster calls `inside`."""
        return Path(f"/proc/{self._first_process.pid}/root{inside}")

    @property
    def home(self):
        """The home of every user, with the key, `known_hosts` and any `config` in .ssh."""
        return self.path(layout.HOME)

    def address(self, host=None):
        return self._machine(host).address

    def interface(self, host=None):
        return self._machine(host).interface

    def processes(self, host=None):
        """The live processes on `host`, as psutil's, without the servers."""
        network = os.readlink(self._namespaces(host) / "net")
        found = []
        for process in self._all_processes():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") == network and process.name() not in _SERVERS:
                    found.append(process)
        return found

    def process(self, inner_pid):
        """The live process to which `os.getpid()` gives `inner_pid` in the cluster, or None."""
        for process in self._all_processes():
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if int(status.partition("NSpid:")[2].partition("\n")[0].split()[-1]) == inner_pid:
                    return process
        return None

    def shape(self, rate):
        """Limit each host's link in both directions, to a rate such as "1gbit". None lifts the limit."""
        if not rate and not self._is_shaped:
            return
        for host in self._machines[1:]:
            for where, device in ((host.name, host.interface), (None, host.bridge_port)):
                limit = f"replace dev {device} root tbf rate {rate} burst 256kb latency 50ms"
                self.run(["tc", "qdisc", *(limit if rate else f"delete dev {device} root").split()], where)
        self._is_shaped = bool(rate)

    def cut(self, host, other=None):
        """Silently lose every packet between `host` and the host `other`, or between `host` and everybody."""
        self._set_cuts(self._cuts | {(self._machine(host), other and self._machine(other))})

    def heal(self, host=None):
        """Undo the cuts that name `host`, or all of them."""
        self._set_cuts({cut for cut in self._cuts if host and self._machine(host) not in cut})

    def reset(self):
        """Undo what a test did to the network, and end what it left running."""
        self.heal()
        self.shape(None)
        wait_until(lambda: not self._kill_leftovers(), "a test's processes to end")

    def write(self, files):
        """Write lists of lines to paths below the cluster's own folder."""
        for name, lines in files.items():
            path = self.path(f"{layout.FOLDER}/{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(f"{line}\n" for line in lines))

    def _boot(self):
        inside = ["nsenter", f"--target={self._first_process.pid}", "--net", "--uts", "--ipc", "--mount", "--pid"]
        _output_of([*inside, "mount", "-t", "tmpfs", "-o", "mode=755", "run", "/run"])
        self.write(layout.shared_files() | {"wiring": layout.wiring_commands(self._machines)})
        for machine in self._machines:
            self.write(
                {
                    f"{machine.short_name}/hosts": layout.hosts_file(machine, self._machines),
                    f"{machine.short_name}/interfaces": layout.interface_commands(machine, self._machines),
                    f"{machine.short_name}/boot": layout.boot_script(machine, self._shm_size),
                }
            )
        _output_of([*inside, "sh", "-e", "-c", "\n".join(layout.setup_script(self._machines))], timeout=300)
        for machine in self._machines:
            self._link_namespaces(machine)
            self._wait_for_carrier(machine)

    def _wait_for_carrier(self, machine):
        """The kernel announces it up to a second late, and until then Halay passes the interface over."""
        show = ["ip", "-brief", "link", "show", machine.interface]
        wait_until(lambda: self.run(show, machine.name).split()[1] == "UP", f"the link of {machine.name}")

    def _link_namespaces(self, machine):
        """The link exists only inside the cluster, so the prefix of one that has ended can lead nowhere else."""
        link = self._namespaces(machine.name)
        pid_file = link.with_name("sshd.pid")
        pid = wait_until(lambda: pid_file.exists() and pid_file.read_text().strip(), f"sshd on {machine.name}")
        link.symlink_to(f"../../../proc/{pid}/ns")

    def _machine(self, host):
        for machine in self._machines:
            if (host or "login") in (machine.name, machine.short_name):
                return machine
        raise ValueError(f"{host} is not in the cluster")

    def _namespaces(self, host):
        return self.path(f"{layout.FOLDER}/{self._machine(host).short_name}/ns")

    def _all_processes(self):
        namespace = os.readlink(self._namespaces(None) / "pid")
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if pid != self._first_process.pid and os.readlink(f"/proc/{pid}/ns/pid") == namespace:
                    process = psutil.Process(pid)
                    if process.status() != psutil.STATUS_ZOMBIE:
                        yield process

    def _kill_leftovers(self):
        leftovers = [process for host in (None, *self.hosts) for process in self.processes(host)]
        for process in leftovers:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return leftovers

    def _set_cuts(self, cuts):
        for machine in self._machines:
            unheard = self._unheard_by(machine, cuts)
            if unheard != self._unheard_by(machine, self._cuts):
                # Only arriving packets are dropped: a sender would be told of a drop on its own side.
                rules = "".join(f"ether saddr {other.mac} drop;" for other in unheard)
                table = f"table inet cuts {{ chain input {{ type filter hook input priority 0; {rules} }}; }}"
                self.run(["nft", f"flush ruleset; {table}"], machine.name)
        self._cuts = cuts

    def _unheard_by(self, machine, cuts):
        def is_cut(one, other):
            return (one, other) in cuts or (one, None) in cuts

        others = (other for other in self._machines if other != machine)
        return [other for other in others if is_cut(machine, other) or is_cut(other, machine)]


def _output_of(command, input="", timeout=60):
    result = subprocess.run(command, input=input, capture_output=True, text=True, timeout=timeout)
    if result.returncode:
        raise RuntimeError(f"{command} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout
