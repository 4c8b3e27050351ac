"""A real Slurm on a cluster's first two hosts, which it calls node1 and node2. The controller is on the login machine.

    with Cluster(3) as cluster:
        slurm = Slurm(cluster)
        subprocess.run([*slurm.prefix(), "salloc", "--nodes=2", "srun", "hostname"])

Each node claims 16 CPUs and four GPUs of type a100, which are links to /dev/null. Slurm ends with the cluster.
"""

import contextlib

from tests.requirements import require_programs
from tests.rig.cluster import wait_until
from tests.rig.layout import FOLDER

_FOLDER = f"{FOLDER}/slurm"
_GPUS = 4
_SETTINGS = [
    "ClusterName=test",
    "SlurmctldHost=login(10.77.0.254)",
    "SlurmUser=root",
    f"StateSaveLocation={_FOLDER}/state",
    f"SlurmctldLogFile={_FOLDER}/slurmctld.log",
    f"SlurmdSpoolDir={_FOLDER}/%n",
    f"SlurmdLogFile={_FOLDER}/%n.log",
    f"SlurmdPidFile={_FOLDER}/%n.pid",
    "SlurmdParameters=config_overrides",
    "ProctrackType=proctrack/linuxproc",
    "TaskPlugin=task/none",
    "MpiDefault=none",
    "SelectType=select/cons_tres",
    "SelectTypeParameters=CR_CPU",
    "SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1",
    "ReturnToService=2",
    "KillWait=2",
    "GresTypes=gpu",
    f"NodeName=node[1-2] NodeAddr=10.77.0.[1-2] CPUs=16 RealMemory=64000 Gres=gpu:a100:{_GPUS}",
    "PartitionName=all Nodes=ALL Default=YES State=UP",
]
_FILES = {
    "slurm/etc/slurm.conf": _SETTINGS,
    "slurm/etc/gres.conf": [f"Name=gpu Type=a100 File={_FOLDER}/gpu[0-{_GPUS - 1}]"],
    # The hosts see no control groups. Version 1 doesn't look for them until it is used, and nothing here uses it.
    "slurm/etc/cgroup.conf": ["CgroupPlugin=cgroup/v1"],
}


class Slurm:
    def __init__(self, cluster):
        require_programs("munged", "mungekey", "slurmctld", "slurmd", "srun", "salloc", "sbatch", "scontrol")
        self.cluster = cluster
        self.hosts = ["node1", "node2"]
        self.prefix, self.run, self.processes = cluster.prefix, cluster.run, cluster.processes
        cluster.write(_FILES)
        for number in range(_GPUS):  # Slurm sets CUDA_VISIBLE_DEVICES only for devices, not for plain files.
            cluster.path(f"{_FOLDER}/gpu{number}").symlink_to("/dev/null")
        for host in (None, *cluster.hosts):
            self.run(["mount", "--bind", f"{_FOLDER}/etc", "/etc/slurm"], host)
        self._start_servers()
        self._wait_until_idle()

    def reset(self):
        """End what a test left running or waiting."""
        self.cluster.reset()
        if jobs := self.run(["squeue", "--noheader", "--format=%A"]).split():
            with contextlib.suppress(RuntimeError):  # A job may have ended since.
                self.run(["scancel", *jobs])
        self._wait_until_idle()

    def _start_servers(self):
        self.cluster.path("/run/munge").mkdir()
        self.run(["mungekey", f"--keyfile={_FOLDER}/munge.key"])
        self.run(["munged", "--force", *(f"--{kind}-file={_FOLDER}/munge.{kind}" for kind in ("key", "log", "seed"))])
        self.run(["slurmctld"])
        for host in self.hosts:
            self.cluster.path(f"{_FOLDER}/{host}").mkdir()
            self.run(["slurmd", "-N", host], host)

    def _wait_until_idle(self):
        try:
            wait_until(lambda: self.run(["sinfo", "--noheader", "--format=%t"]).split() == ["idle"], "idle nodes")
        except (TimeoutError, RuntimeError) as error:
            for log in self.cluster.path(_FOLDER).glob("*.log"):
                error.add_note(f"{log.name}:\n{log.read_text()[-2000:]}")
            raise
