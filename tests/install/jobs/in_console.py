"""Makes a local cluster through the console, opens its JupyterLab, and runs a job in it."""

import json
import re
import subprocess
import urllib.request
from pathlib import Path

JOBS = Path(__file__).parent
open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def call(url, authorization, method="GET", body=None):
    headers = {"Authorization": authorization, "Content-Type": "application/json"}
    with open_url(urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)) as answer:
        return json.loads(answer.read() or "null")


with subprocess.Popen(["halay", "console", "--port", "0"], stdout=subprocess.PIPE, text=True) as console:
    try:
        url, token = next(found for line in console.stdout if (found := re.findall(r"(http\S+)/#token=(\S+)", line)))[0]
        clusters, bearer = f"{url}/api/v1/clusters", f"Bearer {token}"
        call(clusters, bearer, "POST", {"name": "one", "nodes": 1, "slots": 2, "mounts": [str(JOBS)]})
        lab = call(f"{clusters}/one/jupyter", bearer, "POST")
        assert call(f"http://127.0.0.1:{lab['port']}/api/status", f"token {lab['token']}")["kernels"] == 0
        job = ["horovodrun", "-np", "2", "python", "with_numpy.py"]
        subprocess.run(["halay", "cluster", "exec", "one", "--", *job], check=True)
        call(f"{clusters}/one", bearer, "DELETE")
    finally:
        console.terminate()
