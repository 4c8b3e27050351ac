"""What a cluster's machines look like: their addresses, their files and the commands that set them up."""

from pathlib import Path
from typing import NamedTuple

FOLDER = "/run/rig"
HOME = f"{FOLDER}/home"
BRIDGE = "switch"


class Machine(NamedTuple):
    """Number 0 is the login machine, which holds the bridge."""

    number: int
    is_plain: bool

    @property
    def short_name(self):
        return f"node{self.number}" if self.number else "login"

    @property
    def name(self):
        return f"{self.short_name}.test"

    @property
    def address(self):
        return f"10.77.0.{self.number or 254}"

    @property
    def mac(self):
        return f"02:77:00:00:00:{self.number:02x}"

    @property
    def interface(self):
        if not self.number:
            return BRIDGE
        return "eth0" if self.is_plain else ("eth{}", "ens{}", "enp{}s0")[self.number % 3].format(self.number)

    @property
    def bridge_port(self):
        return f"to-{self.short_name}"


def shared_files():
    """Root's home moves into the cluster, so that neither its real ~/.ssh nor its real ~/.bashrc is read."""
    accounts = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")]
    logins = [f"{user}:*:0:0::{HOME}:/bin/bash" for user in ("root", "guest", "keyless")]
    return {
        "etc/passwd": [*logins, *accounts],
        "etc/shadow": [],
        "etc/nsswitch.conf": ["passwd: files", "group: files", "shadow: files", "hosts: files", "services: files"],
        "etc/ssh/ssh_config": [],
        "etc/ssh/sshd_config": [
            "Port 22",
            "Port 2222",
            f"HostKey {FOLDER}/host_key",
            "PermitRootLogin yes",
            "StrictModes no",
            "MaxStartups 200",
            "KexAlgorithms curve25519-sha256",  # The default costs ten times as much.
            "Match User keyless",
            "PubkeyAuthentication no",
        ],
    }


def hosts_file(own, machines):
    lines = ["127.0.0.1 localhost", "::1 localhost", "10.77.0.253 down.test"]
    for machine in machines:
        address = "127.0.1.1" if machine == own and not own.is_plain else machine.address
        lines.append(f"{address} {machine.name} {machine.short_name}")
    return lines


def interface_commands(own, machines):
    """Input for `ip -batch`, once the machine has its interface."""
    lines = ["link set lo up", f"address add {own.address}/24 dev {own.interface}", f"link set {own.interface} up"]
    # The kernel limits learned neighbours to 1,024 in all namespaces together, which 32 hosts would pass.
    return lines + [
        f"neighbour add {other.address} lladdr {other.mac} dev {own.interface} nud permanent"
        for other in machines
        if other != own
    ]


def wiring_commands(machines):
    """Input for `ip -batch` on the login machine."""
    login, *hosts = machines
    lines = [f"link add {BRIDGE} address {login.mac} type bridge"]
    for host in hosts:
        # An interface keeps its index when it moves. A high one puts docker0 first, as a careless choice would find it.
        peer = f"name {host.interface} index {1000 + host.number} address {host.mac} netns {host.short_name}"
        lines += [
            f"netns add {host.short_name}",
            f"link add {host.bridge_port} index {2000 + host.number} type veth peer {peer}",
            f"link set {host.bridge_port} master {BRIDGE} up",
        ]
    return lines


def boot_script(own, shm_size):
    """Runs in the machine's namespaces. The pid file appears when sshd listens."""
    folder = f"{FOLDER}/{own.short_name}"
    lines = [
        f"hostname {own.name}",
        f"mount --bind {folder}/hosts /etc/hosts",
        f"mount -t tmpfs -o size={shm_size} shm /dev/shm",
        f"ip -batch {folder}/interfaces",
    ]
    if not own.is_plain:
        lines += ["ip link add docker0 index 900 up type bridge", "ip address add 172.17.0.1/16 dev docker0"]
    return [*lines, f'"$(command -v sshd)" -E {folder}/sshd.log -o PidFile={folder}/sshd.pid']


def setup_script(machines):
    """Runs on the login machine, which boots last, as the hosts start from a copy of its mounts."""
    lines = [
        f"cd {FOLDER}",
        "mkdir -p /run/sshd home/.ssh",
        "mount -t sysfs sysfs /sys",
        *(f"mount --bind etc/{name} /etc/{name}" for name in ("passwd", "shadow", "nsswitch.conf", "ssh")),
        "ssh-keygen -q -t ed25519 -N '' -f host_key",
        "ssh-keygen -q -t ed25519 -N '' -f home/.ssh/id_ed25519",
        "cp home/.ssh/id_ed25519.pub home/.ssh/authorized_keys",
        'echo "* $(cat host_key.pub)" > home/.ssh/known_hosts',
        "ip -batch wiring",
    ]
    for host in machines[1:]:
        lines.append(f"ip netns exec {host.short_name} unshare --uts --ipc sh -e {host.short_name}/boot")
    return [*lines, "sh -e login/boot"]
