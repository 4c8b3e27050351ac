"""`several.py FILE[:FUNCTION] ...` runs plain scripts in one process, which saves importing TensorFlow for each.

Each leaves its numbers in `result`, or is a function that returns them. A line of JSON has them, with the numbers of
rows that passed `spy.see` in this process.
"""

import json
import os
import runpy
import sys

import numpy as np
import spy

for target in sys.argv[1:]:
    path, _, function = target.partition(":")
    spy.rows.clear()
    names = runpy.run_path(path, run_name="__main__")
    result = names[function]() if function else names["result"]
    values = [np.asarray(value, np.float64).ravel().tolist() for value in result]
    print(f"\nRESULT {json.dumps([os.path.basename(target), values, spy.rows])}", flush=True)
