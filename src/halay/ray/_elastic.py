"""Horovod's elastic jobs on Ray, which are refused."""

from typing import Any, NoReturn


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} asks for an elastic job on Ray, which Halay does not support. Use RayExecutor(num_workers=...) for a "
        "job of fixed size, or horovod.run(min_num_proc=..., host_discovery_script=...) for an elastic one over SSH."
    )


class ElasticRayExecutor:
    """It can be imported, so that a program which only offers it still runs. Any use raises `NotImplementedError`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse("ElasticRayExecutor")

    @staticmethod
    def create_settings(*args: Any, **kwargs: Any) -> NoReturn:
        refuse("ElasticRayExecutor")
