import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch.drivers import drive, environment_inside, require_modules
from tests.requirements import require_programs
from tests.rig.cluster import Cluster


def spark_environment(cluster, host):
    return environment_inside(
        PYSPARK_PYTHON=sys.executable,
        SPARK_HOME=str(Path(importlib.util.find_spec("pyspark").origin).parent),
        SPARK_LOCAL_IP=cluster.address(host),
        SPARK_LOCAL_DIRS="/run/spark",
        # A JVM that only schedules a few tasks starts sooner like this.
        JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -Djava.io.tmpdir=/run",
    )


def driver_on(cluster):
    def run(name, *arguments):
        environment = spark_environment(cluster, None)
        drive(cluster, None, f"tests.on_spark.drivers.{name}", *arguments, environment=environment)

    return run


@pytest.fixture
def local_spark(cluster):
    require_modules("pyspark")
    require_programs("java")
    return driver_on(cluster)


@pytest.fixture(scope="module")
def standalone_spark():
    """A master on the login machine, and workers with two cores on two other hosts."""
    require_modules("pyspark", "torch")
    require_programs("java")
    with Cluster(2, plain=True) as cluster:
        master = f"spark://{cluster.address()}:7077"
        # Spark takes the GPUs on trust, and only hands out their addresses.
        gpus = [{"id": {"componentName": "spark.worker", "resourceName": "gpu"}, "addresses": ["4", "5"]}]
        settings = ["spark.worker.resourcesFile /run/rig/gpus.json", "spark.worker.resource.gpu.amount 2"]
        cluster.write({"gpus.json": [json.dumps(gpus)], "worker.conf": settings})
        worker = ["worker.Worker", "--cores", "2", "--memory", "1g", "--properties-file", "/run/rig/worker.conf"]
        roles = {None: ["master.Master", "--host", cluster.address()]}
        roles |= {host: [*worker, "--work-dir", f"/run/{host}", master] for host in cluster.hosts}
        servers = []
        for host, (name, *options) in roles.items():
            environment = spark_environment(cluster, host)
            command = [f"{environment['SPARK_HOME']}/bin/spark-class", f"org.apache.spark.deploy.{name}", *options]
            servers.append(subprocess.Popen([*cluster.prefix(host), *command], env=environment))
        yield lambda name: driver_on(cluster)(name, master)
    for server in servers:
        server.wait()
