import contextlib

import pytest

from tests.auto.effects.jobs import printed, tree, write_script
from tests.launch.remote import replaced, run_on

pytestmark = pytest.mark.slow

OTHER = "node2.test"
SCRIPT = """
import tarfile, torch, urllib.request

os.chdir(sys.argv[1])
for folder in ("common", "local"):
    os.makedirs(f"{folder}/run")
    torch.save({"epoch": 3}, f"{folder}/run/best.pt")
    with open(f"{folder}/run/train.log", "a") as file:
        print("line", file=file)
    subprocess.run("echo ran >> run/more.log", shell=True, cwd=folder)
    urllib.request.urlretrieve(pathlib.Path("set.tgz").absolute().as_uri(), f"{folder}/run/set.tgz")
    shutil.unpack_archive(f"{folder}/run/set.tgz", f"{folder}/run")
    see(torch.load(f"{folder}/run/best.pt"), open(f"{folder}/run/train.log").read().split())
    see(open(f"{folder}/run/more.log").read().split(), open(f"{folder}/run/set/a.txt").read())

    for turn in range(3):
        if turn == rank:  # As by the clock.
            torch.save(turn, f"{folder}/run/clock.pt")
        step()
    see(torch.load(f"{folder}/run/clock.pt"))
order = os.listdir("local/samples"), glob.glob("local/samples/*"), next(os.walk("local/samples"))
assert lockstep.meet("a step", order) == [order] * 3
"""


@pytest.mark.parametrize("is_shared", [True, False])
def test_each_file_system_is_written_once(cluster, tmp_path, server, is_shared):
    (tmp_path / "set.tgz").write_bytes(server.files["/set.tar.gz"])
    for name in ("common", "local/samples"):
        (tmp_path / name).mkdir(parents=True)
    for name in "abcde":
        (tmp_path / "local/samples" / name).touch()
    command = write_script(tmp_path, SCRIPT)
    with contextlib.ExitStack() as stack:
        if not is_shared:
            stack.enter_context(replaced(cluster, OTHER, str(tmp_path / "local")))
            cluster.run(["sh", "-c", f"cd {tmp_path}/local && mkdir samples && cd samples && touch c a e b d"], OTHER)
        job = run_on(cluster, "--auto", "-H", f"node1.test,{OTHER}:2", *command, tmp_path)
        assert printed(job) == ["{'epoch': 3} ['line']", "['ran'] set/a.txt", "0"] * 2
        assert cluster.run(["cat", str(tmp_path / "local/run/train.log")], OTHER) == "line\n"
        assert cluster.run(["ls", "-A", str(tmp_path / "local")], OTHER).split() == ["run", "samples"]
    logs = {name: text for name, text in tree(tmp_path).items() if name.endswith(".log")}
    assert set(logs.values()) == {"line\n", "ran\n"}
    assert not list(tmp_path.rglob(".halay*"))


def test_a_download_reaches_a_host_with_its_own_disk(cluster, tmp_path):
    """Rank 0 serves the file on its own loopback, which the other host cannot reach."""
    code = """
    import http.server, threading, urllib.request
    os.chdir(sys.argv[1])
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + bytes(3_000_000))

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    port = lockstep.meet("a step", server.server_port)[0]
    urllib.request.urlretrieve(f"http://127.0.0.1:{port}/data", "data")
    see(os.path.getsize("data"))
    print(requests)
    """
    (local := tmp_path / "local").mkdir()
    with replaced(cluster, OTHER, str(local)):
        job = run_on(cluster, "--auto", "-H", f"node1.test,{OTHER}", *write_script(tmp_path, code), local)
        assert printed(job) == ["3000000", "['/data']"]
        assert cluster.run(["stat", "-c", "%s", str(local / "data")], OTHER) == "3000000\n"
