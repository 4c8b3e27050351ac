"""What Horovod has for Spark and Halay does not."""

from typing import Any, NoReturn


def run_elastic(*args: Any, **kwargs: Any) -> NoReturn:
    """Not supported: it raises `NotImplementedError`."""
    raise NotImplementedError(
        "Halay does not support elastic jobs on Spark. Use horovod.spark.run() for a job of fixed size, or "
        "horovod.run(min_num_proc=..., host_discovery_script=...) for an elastic one over SSH."
    )


def refuse_import(module: str) -> NoReturn:
    raise ImportError(
        f"{module} is not part of Halay, which has none of Horovod's Spark estimators, stores, data loaders or data "
        "service. Write the training as a function that reads its share of the data, and pass it to "
        "horovod.spark.run()."
    )
