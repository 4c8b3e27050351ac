"""The files that turn a machine with Python and OpenSSH into a node, whoever provides it.

A provider puts `node_files` into FOLDER, executable; the keys into KEYS, for their owner alone; `ssh_config` at
/etc/ssh/ssh_config; and `hostfile` and a discovery script into /etc/mpi. It then runs BOOT as the node's first process.
"""

import shlex
from importlib import resources

from halay._cluster import keys
from halay._cluster.frameworks import FRAMEWORKS
from halay._cluster.model import Spec
from halay._config import CLUSTER_HOSTFILE, CLUSTER_VARIABLE

FOLDER = "/etc/halay"
KEYS = "/etc/halay-keys"
LOGIN = f"{FOLDER}/login"
# Private to a node, and gone with it.
RUNTIME = "/tmp/.halay"
READY_FILE = f"{RUNTIME}/ready"
# How long a node that is told to stop waits for its processes: an elastic worker leaves at its next commit.
DRAIN_SECONDS = 30
BOOT = ("python3", f"{FOLDER}/boot.py", f"{FOLDER}/sshd_config", RUNTIME, str(DRAIN_SECONDS))

_SCRIPTS = ("boot.py", "check_image.py", "tether.py", "job.py", "job_watch.py", "jupyter.py")
# The default costs ten times as much, and the console logs in every few seconds.
CLIENT_OPTIONS = {
    "HostKeyAlias": keys.HOST_ALIAS,
    "StrictHostKeyChecking": "yes",
    "IdentitiesOnly": "yes",
    "KexAlgorithms": "curve25519-sha256",
    "ConnectTimeout": "15",
    "ServerAliveInterval": "10",
    "LogLevel": "ERROR",
}


def script(name: str) -> str:
    return resources.files("halay._cluster.node").joinpath(name).read_text()


def node_files(spec: Spec, ssh_port: int, master_port: int, shared_cores: int = 0) -> dict[str, str]:
    """They are the same on every node, and don't depend on the number of nodes.

    `shared_cores` are those of a machine that all nodes lie on, each of which would take them for its own.
    """
    return {name: script(name) for name in _SCRIPTS} | {
        "on-all-nodes": f"#!/usr/bin/env python3\n{script('on_all_nodes.py')}",
        "login": _login(spec, master_port, shared_cores),
        "sshd_config": _sshd_config(ssh_port),
    }


def hostfile(spec: Spec) -> str:
    return "".join(f"{node} slots={spec.slots}\n" for node in spec.node_names)


def ssh_config(spec: Spec, ssh_port: int) -> str:
    options = CLIENT_OPTIONS | {
        "Port": str(ssh_port),
        "IdentityFile": f"{KEYS}/{keys.LOGIN_KEY}",
        "UserKnownHostsFile": f"{KEYS}/{keys.KNOWN_HOSTS}",
    }
    # Other hosts, such as a Git server whose name begins alike, keep the client's defaults.
    patterns = " ".join(f"{spec.name}-{'?' * digits}" for digits in (1, 2, 3))
    return f"Host {patterns}\n" + "".join(f"    {name} {value}\n" for name, value in options.items())


def _sshd_config(port: int) -> str:
    return f"""\
Port {port}
HostKey {KEYS}/{keys.HOST_KEY}
AuthorizedKeysFile {KEYS}/{keys.LOGIN_KEY}.pub
AuthenticationMethods publickey
PermitRootLogin prohibit-password
StrictModes no
PidFile {RUNTIME}/sshd.pid
MaxStartups 200
ClientAliveInterval 30
LogLevel ERROR
Subsystem sftp halay-sftp
ForceCommand exec /bin/sh {LOGIN}
"""


def _login(spec: Spec, master_port: int, shared_cores: int) -> str:
    facts = {"launcher": spec.node_names[0], "port": master_port, "slots": spec.slots}
    variables = {name: value.format(**facts) for name, value in FRAMEWORKS[spec.framework].variables.items()}
    if spec.framework == "deepspeed" and not spec.gpus:
        variables["DS_ACCELERATOR"] = "cpu"
    if shared_cores:
        share = f"{shared_cores} / (NNODES * {spec.slots})"
        variables["OMP_NUM_THREADS"] = f"$(({share} > 0 ? {share} : 1))"
    variables |= {name: shlex.quote(value) for name, value in spec.variables.items()}
    exports = "".join(f"export {name}={value}\n" for name, value in variables.items())
    folder = shlex.quote(spec.mounts[0].target) if spec.mounts else '"$HOME"'
    return f"""\
#!/bin/sh
# Every login runs through this, since sshd passes on none of the image's variables.
. {RUNTIME}/environment
read -r HOSTNAME < /proc/sys/kernel/hostname
NODE_RANK=${{HOSTNAME##*-}}
NNODES=0
while read -r _; do NNODES=$((NNODES + 1)); done < {CLUSTER_HOSTFILE}
export HOSTNAME {CLUSTER_VARIABLE}={spec.name} PATH="$PATH:{FOLDER}"
{exports}cd {folder}
command=$SSH_ORIGINAL_COMMAND
unset SSH_ORIGINAL_COMMAND
if [ "$command" = halay-sftp ]; then
    for server in /usr/lib/openssh/sftp-server /usr/libexec/openssh/sftp-server /usr/lib/ssh/sftp-server; do
        [ -x $server ] && exec $server
    done
fi
[ -n "$command" ] && exec "$SHELL" -c "$command"
exec "$SHELL"
"""
