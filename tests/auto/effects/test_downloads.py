import os
import shutil

import pytest

from tests.auto.effects.jobs import auto, tree
from tests.requirements import require_programs

URL = 'import hashlib\nurl = os.environ["URL"]\ndigest = lambda data: hashlib.sha1(data).hexdigest()\n'

URLLIB = """
import tarfile, urllib.error, urllib.request

def download(name):  # As torchvision's data sets do.
    os.makedirs("data/raw", exist_ok=True)
    if not os.path.isfile(path := f"data/raw/{name}"):
        with urllib.request.urlopen(f"{url}/{name}") as response:
            assert response.url == f"{url}/{name}"
        with urllib.request.urlopen(f"{url}/{name}") as response, open(path, "wb") as file:
            see(response.length)
            while piece := response.read(32 * 1024):
                file.write(piece)
    return path

for _ in range(2):
    see(digest(open(download("big"), "rb").read()))
tarfile.open(download("set.tar.gz")).extractall("data")
os.remove("data/raw/set.tar.gz")
see(open("data/set/a.txt").read())
path, headers = urllib.request.urlretrieve(f"{url}/moved")
see(digest(open(path, "rb").read()), headers["content-length"])
urllib.request.urlcleanup()
see(urllib.request.urlopen(f"{url}/chunked").read(), urllib.request.urlopen(f"{url}/small", b"posted").read())
attempt(urllib.request.urlretrieve, f"{url}/cut", "cut")
try:
    urllib.request.urlopen(f"{url}/missing")
except urllib.error.HTTPError as error:
    see(error.code, error.read())
"""

CLIENTS = """
import importlib.util, requests
httpx = __import__("httpx" if importlib.util.find_spec("httpx") else "httpx2")

with requests.Session() as session, session.get(f"{url}/moved", stream=True) as response, open("big", "wb") as file:
    file.writelines(response.iter_content(8192))
    see(session.cookies.get_dict(), len(response.history))
see(digest(open("big", "rb").read()))
for client in (requests, httpx):
    see([client.get(f"{url}/{name}").text for name in ("zipped", "chunked", "missing")])
    see(client.post(f"{url}/small", json={}).text, client.head(f"{url}/big").headers["content-length"])
    see(digest(client.get(f"{url}/big").content))
    attempt(client.get, f"{url}/cut")
"""

COMMANDS = """
see(os.system(f"wget -q {url}/set.tar.gz && tar xf set.tar.gz"), open("set/b.txt").read())
see(subprocess.run(["curl", "-sf", f"{url}/missing"]).returncode)
attempt(subprocess.check_call, ["curl", "-sf", f"{url}/missing"])
attempt(subprocess.run, ["no-such-program"])
attempt(subprocess.run, ["sleep", "60"], timeout=0.01)
see(subprocess.check_output(["curl", "-s", f"{url}/small"], text=True), os.popen(f"curl -s {url}/chunked").read())
see(subprocess.run(["tee", "-a", "fed.txt"], input=b"fed", capture_output=True).stdout)
with subprocess.Popen(["sh", "-c", "cat >> fed.txt; seq 3"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
    child.stdin.write(b" again")
    child.stdin.close()
    see(list(child.stdout))
child = subprocess.Popen(["wget", "-q", f"{url}/big"])
while child.poll() is None:
    time.sleep(0.01)
see(child.returncode, digest(open("big", "rb").read()), open("fed.txt").read())
"""

LIBRARIES = """
os.environ.update({name: os.path.abspath(f"cache/{name}") for name in ("HF_HOME", "TORCH_HOME", "KERAS_HOME")})
os.environ["KERAS_BACKEND"] = "torch"
import filelock, huggingface_hub, keras, torch
from sklearn.datasets._base import RemoteFileMetadata, _fetch_remote

see(open(huggingface_hub.hf_hub_download("team/model", "config.json")).read())
attempt(huggingface_hub.hf_hub_download, "team/model", "missing.json")
with filelock.FileLock("data.lock"):
    torch.hub.download_url_to_file(f"{url}/big", "big", progress=False)
see(digest(open("big", "rb").read()), sorted(glob.glob("big*")))
keras.utils.disable_interactive_logging()
folder = keras.utils.get_file(origin=f"{url}/set.tar.gz", extract=True, cache_dir=".")
see(sorted(os.listdir(f"{folder}/set")))
remote = RemoteFileMetadata("small.txt", f"{url}/small", hashlib.sha256(b"small").hexdigest())
see(open(_fetch_remote(remote, dirname=".")).read())
"""


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(URLLIB, id="urllib"),
        pytest.param(COMMANDS, id="commands"),
        pytest.param(CLIENTS, id="requests-and-httpx", marks=pytest.mark.slow),
        pytest.param(LIBRARIES, id="libraries", marks=pytest.mark.slow),
    ],
)
def test_the_job_makes_the_plain_scripts_requests_and_no_more(tmp_path, server, code):
    if code is COMMANDS:
        require_programs("wget", "curl")
    server.files["/team/model/resolve/main/config.json"] = b"{}"
    expected, plain = auto(tmp_path, URL + code, 0, variables=server.variables)
    requests = server.counts.copy()
    server.counts.clear()
    lines, folder = auto(tmp_path, URL + code, variables=server.variables)
    assert requests
    assert server.counts == requests
    assert lines == expected
    for each in (plain, folder):
        shutil.rmtree(each / "cache", ignore_errors=True)
    assert tree(folder) == tree(plain)
    assert sorted(os.listdir(tmp_path / "tmp2")) == sorted(os.listdir(tmp_path / "tmp0"))


@pytest.mark.slow
def test_a_long_download_is_no_stall(tmp_path, server):
    code = """
    import urllib.request
    see(urllib.request.urlopen(os.environ["URL"] + "/slow").read())
    if rank == 0:  # The others wait at a step.
        urllib.request.urlopen(os.environ["URL"] + "/slow").read()
    """
    limit = """
    from halay._config import Patience
    from halay._runtime import current
    step()
    current.session.engines[0].stalls.patience = Patience(1, 1)  # Only now, so that a slow start doesn't count.
    """
    assert auto(tmp_path, limit + code, variables=server.variables)[0] == ["b'slow'"]


@pytest.mark.slow
def test_a_worker_streams_for_itself_but_saves_nothing(tmp_path, server):
    require_programs("wget", "curl")
    code = """
    with lockstep.apart():
        see(subprocess.check_output(["curl", "-s", os.environ["URL"] + "/small"]))
        subprocess.run("cd . && wget -q $URL/big", shell=True, capture_output=True, check=True)
    """
    lines, folder = auto(tmp_path, code, variables=server.variables)
    assert lines == ["b'small'"]
    assert server.counts == {"GET /small": 2, "GET /big": 1}
    assert list(tree(folder)) == ["big"]


@pytest.mark.slow
def test_a_request_that_one_rank_makes_alone(tmp_path, server):
    code = """
    import urllib.request
    for turn in range(2):
        if turn == rank:  # As by the clock.
            assert urllib.request.urlopen(os.environ["URL"] + "/small").read() == b"small"
            assert urllib.request.urlopen(os.environ["URL"] + "/small", b"a report").status == 200
        step()
    """
    auto(tmp_path, code, variables=server.variables)
    assert server.counts == {"GET /small": 2, "POST /small": 1}
