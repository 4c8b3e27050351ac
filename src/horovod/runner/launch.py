"""`python -m horovod.runner.launch` is `horovodrun`."""

from halay._cli.main import horovodrun as _horovodrun

__all__ = ["run_commandline"]


def run_commandline() -> None:
    """Run `horovodrun` with `sys.argv`. It returns if the job succeeds, and otherwise exits with the job's code."""
    if code := _horovodrun():
        raise SystemExit(code)


if __name__ == "__main__":
    run_commandline()
