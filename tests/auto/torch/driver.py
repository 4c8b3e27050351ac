"""Runs plain scripts one after another, so that they share one import of torch.

`driver.py OUTPUT SCRIPT ...` saves each script's `result` in OUTPUT, and prints the multiplications that this process
made for it. They are counted beneath Halay, so they show whether the work was divided.
"""

import runpy
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten


class Work(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if count := flop_registry.get(op.overloadpacket):
            self.total += count(*args, **(kwargs or {}), out_val=result)
        elif op.overloadpacket is aten.mkldnn_rnn_layer:
            self.total += args[0].numel() * len(args[1])
        return result


if __name__ == "__main__":
    output, *scripts = map(Path, sys.argv[1:])
    results = {}
    for script in scripts:
        torch.set_default_dtype(torch.float32)
        torch.manual_seed(1)
        print(f"starting {script.stem}", file=sys.stderr)
        with Work() as work:
            results[script.stem] = runpy.run_path(str(script), run_name="__main__")["result"]
        print(f"work {script.stem} {work.total}")
    torch.save(results, output)
