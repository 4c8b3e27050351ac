"""Imports a framework, perhaps joins a job for one allreduce, and prints when it had done each."""

import importlib
import sys
import time


def main(name: str, in_job: bool) -> None:
    began = time.monotonic()
    framework = importlib.import_module(name)
    imported = time.monotonic()
    if in_job:
        hvd = importlib.import_module("halay.numpy" if name == "numpy" else f"horovod.{name}")
        hvd.init()
        if (total := float(hvd.allreduce(framework.ones(1), op=hvd.Sum)[0])) != hvd.size():
            sys.exit(f"wrong result: the ones of {hvd.size()} ranks add up to {total}")
    sys.stdout.write(f"halay-bench: {began} {imported} {time.monotonic()}\n")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] == "job")
