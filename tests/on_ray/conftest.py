import os
import subprocess
import sys

import pytest

from tests.launch.drivers import drive, environment_inside, require_modules
from tests.rig.cluster import Cluster

_RAY_START = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
# Ray takes the number of GPUs on trust, and only hands out their numbers.
_NODE = ["--num-cpus=2", "--num-gpus=2", "--object-store-memory=100000000"]


class Ray:
    """A real Ray cluster of two nodes."""

    def __init__(self, cluster):
        self.cluster = cluster
        head = f"{cluster.address('node1')}:6379"
        cluster.write({"ray-token": [os.urandom(16).hex()]})
        self.environment = environment_inside(
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN_PATH="/run/rig/ray-token",
            RAY_ADDRESS=head,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_memory_monitor_refresh_ms="0",  # Other tests share the machine.
            # As when Ray was started by srun or horovodrun.
            SLURM_STEP_ID="0",
            SLURM_STEP_NUM_TASKS="2",
            SLURM_PROCID="0",
            HALAY_RENDEZVOUS="outer",
        )
        starts = [  # At once, to save time. The second node waits for the head.
            self._start("node1", "--head", "--include-dashboard=false", "--no-monitor"),
            self._start("node2", f"--address={head}"),
        ]
        assert [start.wait(300) for start in starts] == [0, 0]

    def drive(self, name, *arguments):
        drive(self.cluster, "node1", f"tests.on_ray.drivers.{name}", *arguments, environment=self.environment)

    def _start(self, host, *options):
        command = [*self.cluster.prefix(host), *_RAY_START, *_NODE, f"--node-ip-address={self.cluster.address(host)}"]
        return subprocess.Popen([*command, *options], env=self.environment, stdin=subprocess.DEVNULL)


def _two_nodes():
    require_modules("ray", "torch")
    with Cluster(2) as cluster:
        yield Ray(cluster)


two_nodes = pytest.fixture(_two_nodes, scope="module", name="two_nodes")
own_two_nodes = pytest.fixture(_two_nodes, name="own_two_nodes")  # For a test that breaks them.
