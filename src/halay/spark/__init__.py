"""Jobs in the tasks of Spark.

On the driver, `_stage` starts a task for each rank, `_reception` takes their calls, and `_run` hands the connections
to the launcher. On an executor, `_executor` makes the call, and runs the agent of its host or waits.
"""

try:
    import pyspark as _pyspark  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "pyspark":
        raise
    raise ModuleNotFoundError(
        'halay.spark needs PySpark. Run `pip install ".[spark]"` in Halay\'s checkout, or `pip install pyspark`. '
        "It has horovod.spark.run(), and none of Horovod's Spark estimators, which are out of scope.",
        name="pyspark",
    ) from None

from halay.spark._refusals import run_elastic
from halay.spark._run import run

__all__ = ["run", "run_elastic"]
