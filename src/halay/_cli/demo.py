"""`halay demo`: checks what the demo needs, once, and then starts its ranks."""

import importlib.util
import math
import sys
from pathlib import Path

from halay._cli.arguments import Parser, at_least
from halay._cli.printing import print_result
from halay._config import usable_cores
from halay._demo.data import load
from halay._demo.idx import DataError
from halay._errors import notice
from halay._launch import run_command


def main(arguments: list[str]) -> int:
    options = make_parser().parse_args(arguments)
    needed = {"torch": "PyTorch"} | ({} if options.data else {"sklearn": "scikit-learn"})
    if missing := [name for module, name in needed.items() if importlib.util.find_spec(module) is None]:
        notice(f'the demo needs {" and ".join(missing)}. In Halay\'s source folder, run: pip install ".[demo]"')
        return 1
    try:
        data = load(options.data)
    except DataError as error:
        notice(str(error))
        return 1

    epochs = options.epochs or _default_epochs(math.ceil(len(data.train) / options.batch_size))
    _, height, width = data.train.images.shape
    heading = (
        f"Data: {data.name}\n"
        f"  {len(data.train):,} training and {len(data.test):,} test images "
        f"of {height} x {width} pixels, in {data.classes} classes\n"
        f"Training on {options.ranks} rank{'s' if options.ranks > 1 else ''}, "
        f"with {options.batch_size} images a step in all\n"
    )
    if code := print_result(heading):
        return code
    del data  # each rank reads its own copy
    command = [sys.executable, "-P", "-m", "halay._demo.train"]
    command += [f"--epochs={epochs}", f"--batch-size={options.batch_size}"]
    if options.data:
        command.append(f"--data={options.data}")
    return run_command(command, options.ranks)


def _default_epochs(steps_per_epoch: int) -> int:
    """A small data set needs more passes to get enough steps."""
    return min(max(4, math.ceil(180 / steps_per_epoch)), 30)


def make_parser() -> Parser:
    parser = Parser(
        prog="halay demo",
        description="Train a small convolutional network on several ranks of this machine.",
        example="halay demo -np 2 --epochs 10",
    )
    parser.add_argument(
        "-np",
        "--num-proc",
        dest="ranks",
        metavar="N",
        type=at_least(1),
        default=min(max(2, usable_cores()), 4),
        help="ranks to start (default: one a core, from 2 to 4)",
    )
    parser.add_argument(
        "--data",
        metavar="DIR",
        type=lambda text: Path(text).expanduser(),
        help="a folder of MNIST-format IDX files, plain or gzipped (default: scikit-learn's digits)",
    )
    parser.add_argument(
        "--epochs",
        metavar="N",
        type=at_least(1),
        help="passes over the data (default: 4, more for a small set)",
    )
    parser.add_argument(
        "--batch-size",
        metavar="N",
        type=at_least(1),
        default=128,
        help="images a step, over all ranks together (default: %(default)s)",
    )
    return parser
