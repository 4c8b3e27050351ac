from halay.spark import run, run_elastic

__all__ = ["run", "run_elastic"]
