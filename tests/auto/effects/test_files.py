import pytest

from tests.auto.effects.jobs import assert_as_plain, auto, printed, start, tree

EVERYDAY = """
import csv, fcntl, gzip, logging, logging.handlers, pickle, sqlite3, tarfile, zipfile
import numpy as np

if not os.path.exists("out"):
    see("making")
    os.makedirs("out/deep")
attempt(os.mkdir, "out")
attempt(open, "missing/a.txt", "w")
for epoch in range(3):
    see("resuming", os.path.exists("out/state.json") and json.load(open("out/state.json")))
    json.dump({"epoch": epoch}, open("out/state.tmp", "w"))
    os.replace("out/state.tmp", "out/state.json")
    with open("out/history.csv", "a", newline="") as file:
        if file.tell() == 0:
            see("header")
        csv.writer(file).writerow([epoch, epoch * 2])
    see(pathlib.Path("out/history.csv").read_text().split())

with open("once.txt", "x") as file:
    file.write("0123456789")
attempt(open, "once.txt", "x")
with open("once.txt", "r+") as file:
    see(file.name, file.mode, file.read(3))
    file.seek(5)
    file.write("--")
    file.seek(0)
    see(file.read())
see(open("once.txt").read())
os.symlink("once.txt", "link")
os.chmod("once.txt", 0o600)
see(os.readlink("link"), oct(os.stat("link").st_mode))
os.remove("link")
attempt(os.remove, "link")
descriptor = os.open("low.txt", os.O_WRONLY | os.O_CREAT | os.O_EXCL)
os.write(descriptor, b"low")
os.close(descriptor)
see(open("low.txt").read())

live = open("live.log", "w")
fcntl.flock(live, fcntl.LOCK_EX | fcntl.LOCK_NB)
fcntl.flock(script := open(__file__), fcntl.LOCK_EX)
for line in range(3):
    print(line, file=live, flush=True)
    see(open("live.log").read().split(), os.path.getsize("live.log"))
logging.basicConfig(filename="train.log", level=logging.INFO)
logging.root.addHandler(logging.handlers.RotatingFileHandler("turns.log", maxBytes=20, backupCount=2))
for line in range(6):
    logging.info("line %d", line)
see(open("train.log").read().count("line"), sorted(glob.glob("turns*")))

values = np.arange(6.0)
np.save("out/a", values), np.savez("out/b", values), np.savetxt("out/c.txt", values), values.tofile("out/d.bin")
see(np.load("out/a.npy"), np.load("out/b.npz")["arr_0"], np.loadtxt("out/c.txt"), np.fromfile("out/d.bin"))
for _ in range(2):
    mapped = np.memmap("out/d.bin", float, "r+")
    mapped += 1
    mapped.flush()
    see(mapped.sum(), np.fromfile("out/d.bin").sum())
with gzip.open("out/e.gz", "wb") as file:
    pickle.dump([1, 2], file)
see(pickle.load(gzip.open("out/e.gz")))
os.unlink("out/e.gz")

with zipfile.ZipFile("all.zip", "w") as archive:
    archive.write("once.txt")
with tarfile.open("all.tgz", "w:gz") as archive:
    archive.add("out")
zipfile.ZipFile("all.zip").extractall("unzipped")
shutil.unpack_archive("all.tgz", "untarred")
see(shutil.copytree("untarred", "copied"), shutil.copy2("once.txt", "copied"), shutil.move("copied", "moved"))
see(sorted(map(str, pathlib.Path("moved").rglob("*"))))
shutil.rmtree("untarred")

with tempfile.TemporaryDirectory() as folder:
    subprocess.run(f"echo made > {folder}/a.txt", shell=True)
    see(pathlib.Path(folder, "a.txt").read_text())
with tempfile.NamedTemporaryFile("w") as file:
    print("passing", file=file, flush=True)
    see(open(file.name).read())
with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
    file.write("atomic")
os.rename(file.name, "atomic.txt")
with tempfile.TemporaryFile() as file:
    see(file.write(b"abc"), file.seek(0), file.read())

for run in range(2):
    with sqlite3.connect("runs.db") as database:
        database.execute("create table if not exists runs (number)")
        database.execute("insert into runs values (?)", [run])
    see(sqlite3.connect("runs.db").execute("select * from runs").fetchall())
    database.close()
with open(os.devnull, "w") as file:
    see(file.write("nothing"), sorted(os.listdir()))
"""


@pytest.mark.parametrize(("size", "late"), [(2, 0), (3, 1)])
def test_files_behave_as_in_one_process_whichever_rank_is_late(tmp_path, size, late):
    assert_as_plain(tmp_path, EVERYDAY, size, late)


@pytest.mark.slow
def test_what_workers_have_written_is_there_once_the_script_has_waited_for_them(tmp_path):
    code = """
    import multiprocessing, threading
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

    def prepare(name):
        time.sleep(0.2 * (rank == 0))
        pathlib.Path(f"{name}.txt").write_text(name)

    for kind in (ThreadPoolExecutor, ProcessPoolExecutor):
        with kind(2) as pool:
            pool.map(prepare, [kind.__name__ + each for each in "abc"])
        see(sorted(os.listdir()))
    with multiprocessing.Pool(2) as pool:
        pool.map(prepare, "de")
        see(sorted(os.listdir()))
        list(pool.imap(prepare, "fg"))
    see(sorted(os.listdir()))
    for kind in (threading.Thread, multiprocessing.Process):
        worker = kind(target=prepare, args=[kind.__name__])
        worker.start()
        worker.join()
        see(sorted(os.listdir()))
    """
    assert_as_plain(tmp_path, code)


@pytest.mark.slow
def test_a_command_is_stopped_by_its_process_id(tmp_path):
    code = """
    import signal

    server = subprocess.Popen(["sleep", "30"])
    os.kill(server.pid, signal.SIGTERM)
    see(server.wait())
    attempt(os.kill, server.pid, 0)
    server = subprocess.Popen(["sleep", "30"], start_new_session=True)
    os.killpg(os.getpgid(server.pid), signal.SIGKILL)
    see(server.wait())
    """
    assert_as_plain(tmp_path, code)


@pytest.mark.slow
def test_a_full_disk_reaches_every_rank(tmp_path):
    code = """
    def save(size):
        with open("full", "wb") as file:
            file.write(bytes(size))

    os.symlink("/dev/full", "full")
    attempt(save, 10)
    attempt(save, 100_000)
    """
    assert auto(tmp_path, code)[0] == ["OSError 28"] * 2


def test_names_that_differ_between_ranks_become_one(tmp_path):
    code = """
    import uuid
    folder = pathlib.Path("runs", f"{time.time()}-{os.getpid()}")
    folder.mkdir(parents=True)
    for epoch in range(2):
        partial = folder / f"{uuid.uuid4()}.part"
        partial.write_text(str(epoch))
        see(partial.read_text())
        partial.rename(folder / f"{epoch}.txt")
    see(folder.is_dir(), sorted(os.listdir(folder)), [path.read_text() for path in sorted(folder.glob("*"))])
    for second in range(3):  # One rank's name is the other's next.
        pathlib.Path(f"at-{second + rank}.txt").write_text(str(second))
    see([open(name).read() for name in sorted(glob.glob("at-*"))])
    os.chdir(folder)
    see(open("1.txt").read())
    """
    lines, folder = auto(tmp_path, code, 3)
    assert lines == ["0", "1", "True ['0.txt', '1.txt'] ['0', '1']", "['0', '1', '2']", "1"]
    (run,) = (folder / "runs").iterdir()
    assert tree(run) == {"0.txt": "0", "1.txt": "1"}


def test_what_only_some_ranks_do_keeps_them_together(tmp_path):
    code = """
    def save(name, text):
        pathlib.Path("partial").write_text(text)
        os.replace("partial", name)
        assert open(name).read() == text

    for turn in range(9):
        if turn % 3 == rank:  # As by the clock.
            with open("clock.log", "a") as file:
                print(turn, file=file)
        if turn // 3 == rank:
            save("clock.txt", str(turn))
            os.system("echo ran >> commands.log")
        pathlib.Path("best.txt").write_text(f"best {turn}")
        see(open("best.txt").read())
        step()
    see(open("clock.txt").read(), open("clock.log").read().split())
    """
    assert_as_plain(tmp_path, code, 3, late=0)


@pytest.mark.slow
def test_threads_models_and_workers_write_once_and_read_their_own(tmp_path):
    code = """
    import multiprocessing, threading

    def work(name):
        os.makedirs("cache", exist_ok=True)
        with open(f"cache/{name}.part", "w") as file:
            file.write(name)
        os.replace(f"cache/{name}.part", f"cache/{name}.txt")
        with open("work.log", "a") as file:
            print(name, file=file)
        assert open(f"cache/{name}.txt").read() == name

    if __name__ == "__main__":
        (thread := threading.Thread(target=work, args=["thread"])).start()
        thread.join()
        with lockstep.apart():
            work("model")
        see(open("cache/thread.txt").read(), open("cache/model.txt").read())
        for method in ("fork", "spawn"):
            (worker := multiprocessing.get_context(method).Process(target=work, args=[method])).start()
            worker.join()
            see(worker.exitcode)
    """
    assert_as_plain(tmp_path, code, late=0)


@pytest.mark.slow
def test_a_library_keeps_its_own_files_on_every_rank(tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "compiler.py").write_text(
        "import os, subprocess, tempfile\n"
        "open(f'{os.environ[\"MARKS\"]}/{os.getpid()}', 'w').close()\n"
        "def build(target):\n"
        "    with open(source := tempfile.mkdtemp() + '/source', 'w') as file:\n"
        "        file.write(str(os.getpid()))\n"
        "    assert subprocess.check_output(['cat', source], text=True) == str(os.getpid())\n"
        "    os.replace(source, target)\n"
        "    return os.path.dirname(source)\n"
    )
    (marks := tmp_path / "marks").mkdir()
    code = f"""
    sys.path.append({str(library)!r})
    import compiler
    print(compiler.build("built.txt"))
    see(open("built.txt").read())
    """
    (left, built), _ = auto(tmp_path, code, 3, variables={"MARKS": str(marks)})
    assert len(list(marks.iterdir())) == 3
    assert (marks / built).exists()
    assert [str(path) for path in (tmp_path / "tmp3").iterdir()] == [left]


def test_rank_0_writes_everything_once_it_is_alone(tmp_path):
    code = """
    log = open("train.log", "w")
    log.write("before ")
    if rank == 1:
        lockstep.meet("elsewhere")
    step()
    log.write("after")
    log.close()
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "a").write_text(input())
        shutil.move(f"{folder}/a", "typed.txt")
    os.system("echo ran >> commands.log")
    """
    job, folder = start(tmp_path, code, input=b"yes\n")
    printed(job, stays_together=False)
    assert tree(folder) == {"train.log": "before after", "typed.txt": "yes", "commands.log": "ran\n"}


@pytest.mark.slow
def test_a_huge_file_is_not_copied_for_an_update(tmp_path):
    code = """
    with open("huge", "wb") as file:
        file.truncate(2 << 30)
    with open("huge", "r+b") as file:
        file.write(b"new")
    print(open("huge", "rb").read(4))
    """
    job, _ = start(tmp_path, code)
    assert printed(job, stays_together=False) == [repr(b"new\0")]
    assert b"open it in mode 'r'" in job.stderr


def test_once_shares_results_and_any_exception(tmp_path):
    code = """
    from halay._auto import effects

    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")
            self.lock = __import__("threading").Lock()

    def fail():
        raise Odd("a", "b")

    see(effects.once("a question", lambda: rank))
    try:
        effects.once("a failure", fail)
    except Odd as error:
        see(str(error))
    effects.write_once("a save", os.mkdir, name := f"saved-{rank}")
    see(os.path.basename(effects.real_name(name)))
    """
    lines, folder = auto(tmp_path, code)
    assert lines == ["0", "a b", "saved-0"]
    assert list(tree(folder)) == ["saved-0"]
