"""No file changes, no server hears of the run, and nothing is left behind."""

import os
import signal
import socket
import sqlite3
import sys
import time
from contextlib import closing

import psutil
import pytest
from command_line import Folder, finish

from stepdoctor.experiments.sandbox import NoSandbox, Sandbox, launchers, mounts


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "my projéct, v2:a").mkdir()
    (tmp_path / "tmp").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)
    return Folder(folder)


@pytest.fixture(params=["bubblewrap", "unshare"])
def sandbox(request, project, monkeypatch):
    launcher = getattr(launchers, request.param)
    monkeypatch.setattr(launchers, "bubblewrap", launcher)
    monkeypatch.setattr(launchers, "unshare", launcher)
    try:
        with Sandbox() as sandbox:
            yield sandbox
    except NoSandbox as error:
        pytest.skip(str(error))


def python(sandbox, code, **options):
    return sandbox.run([sys.executable, "-c", code], **options)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def alive(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in (p.info["cmdline"] or ())]


def test_every_kind_of_write_works_and_changes_nothing(sandbox, project, tmp_path):
    project.write("old/log.txt", "old")
    project.write("gone.txt", "old")
    project.write("../elsewhere/best.pt", "old")
    (project.path / "outputs").symlink_to(tmp_path / "elsewhere")
    with closing(sqlite3.connect("runs.db")) as database:
        database.execute("create table runs (name)")
    before = contents(project.path) | contents(tmp_path / "elsewhere")
    with Sandbox() as knows_the_link:  # Under the same program.
        outcome = python(
            knows_the_link,
            """
import os, shutil, sqlite3, subprocess
with sqlite3.connect("runs.db") as database:
    database.execute("insert into runs values (1)")
shutil.rmtree("old")
os.mkdir("old")
os.replace("gone.txt", "old/moved.txt")
subprocess.run("echo new > outputs/best.pt", shell=True, check=True)
print(os.listdir("old"), open("outputs/best.pt").read())
""",
        )
    assert (outcome.status, outcome.stdout.strip()) == (0, "['moved.txt'] new"), outcome.stderr
    assert contents(project.path) | contents(tmp_path / "elsewhere") == before


@pytest.mark.sandbox
def test_checkpoints_are_saved_and_pruned_in_the_copy_only(project):
    for name in ("best.pt", "best.safetensors", "out/checkpoint-0/model.safetensors"):
        project.write(name, "old")
    before = contents(project.path)
    script = """
import os, torch, safetensors.torch, transformers

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).pow(2).mean()}

model = Model(2, 1)
torch.save(model.state_dict(), "best.pt")
safetensors.torch.save_file(model.state_dict(), "best.safetensors")
rows = [{"x": torch.ones(2), "labels": torch.ones(1)}] * 8
settings = transformers.TrainingArguments("out", max_steps=2, save_steps=1, save_total_limit=1)
transformers.Trainer(model, settings, train_dataset=rows).train()
print(os.listdir("out"), list(torch.load("best.pt")))
"""
    with Sandbox() as sandbox:
        outcome = python(sandbox, script)
    assert outcome.stdout.endswith("['checkpoint-2'] ['weight', 'bias']\n"), outcome.stderr
    assert contents(project.path) == before


def test_a_write_outside_the_copies_is_refused(sandbox, project, tmp_path, monkeypatch):
    real = project.write("../elsewhere/best.pt", "old")
    (project.path / "link").symlink_to(real)
    plan = mounts.plan
    monkeypatch.setattr(mounts, "plan", lambda _, layers: plan([project.path], layers))
    assert "refused a write" in python(sandbox, "open('link', 'w')").advice
    assert real.read_text() == "old"


def test_each_run_starts_from_the_real_files_and_shares_one_folder(sandbox):
    code = f"""
import os
print(os.listdir(), os.listdir("{sandbox.folder}"))
open("a", "w"), open("{sandbox.folder}/b", "w")
"""
    outputs = [python(sandbox, code).stdout for _ in range(2)]
    assert outputs == ["[] []\n", "[] ['b']\n"]


def test_a_folder_with_a_mount_in_it_is_whole_and_writable(sandbox, project, monkeypatch):
    for name in ("data/rows.txt", "small.txt", "large.txt"):
        project.write(name, name * (1 if name != "large.txt" else 9))
    before, points = contents(project.path), mounts.file_systems()
    monkeypatch.setattr(mounts, "file_systems", lambda: points | {project.path / "data": "nfs"})
    monkeypatch.setattr(mounts, "_MOST_COPIED_BYTES", 20)
    code = """
for name in ("data/rows.txt", "small.txt", "new.txt"):
    open(name, "a").write("!")
    print(open(name).read())
print(len(open("large.txt").read()))
open("large.txt", "w")
"""
    outcome = python(sandbox, code)
    assert outcome.stdout.split() == ["data/rows.txt!", "small.txt!", "!", "81"], outcome.stderr
    assert "Read-only" in outcome.stderr
    assert contents(project.path) == before


@pytest.mark.parametrize("is_overlaid", [True, False])
def test_a_trackers_server_is_out_of_reach(sandbox, project, monkeypatch, is_overlaid):
    if not is_overlaid:
        plan = mounts.plan
        monkeypatch.setattr(mounts, "plan", lambda _, layers: plan([], layers))
    with socket.create_server(("127.0.0.1", 0)) as port, socket.socket(socket.AF_UNIX) as file:
        file.bind(path := str(project.path.parent / "s"))
        file.listen()
        code = f"""
import socket
print(socket.socket().connect_ex({port.getsockname()}) == 0)
print(socket.socket(socket.AF_UNIX).connect_ex({path!r}) == 0)
own = socket.create_server(("127.0.0.1", 0))
print(socket.socket().connect_ex(own.getsockname()) == 0)
"""
        assert python(sandbox, code).stdout.split() == ["False", "False", "True"]


def test_processes_end_with_the_run(sandbox, tmp_path):
    daemon = [sys.executable, "-c", "import time; time.sleep(60)", marker := str(tmp_path)]
    start = f"import subprocess; p = subprocess.Popen({daemon}, start_new_session=True)"
    assert python(sandbox, start).status == 0
    assert python(sandbox, f"{start}; p.wait()", timeout=0.3).status is None
    assert python(sandbox, f"{start}; p.wait()", poll=lambda: alive(marker)).status is None
    assert alive(marker) == []


def test_a_signal_and_endless_output_are_reported(sandbox):
    code = "import os; print('x' * 2**22, 'é', flush=True); os.kill(os.getpid(), 9)"
    outcome = python(sandbox, code)
    assert (outcome.status, outcome.stdout[-4:]) == (128 + 9, "x é\n")
    assert len(outcome.stdout) <= 2**20


@pytest.mark.sandbox
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing(project, tmp_path, number):
    project.write("best.pt", "old")
    inner = "import sys, time; open('best.pt', 'w'); open(sys.argv[1] + '/up', 'w'); time.sleep(60)"
    outer = f"""
import signal, sys
from stepdoctor.experiments.sandbox import Sandbox
signal.signal(signal.SIGINT, signal.default_int_handler)
with Sandbox() as sandbox:
    print(sandbox.folder, flush=True)
    sandbox.run([sys.executable, "-c", {inner!r}, str(sandbox.folder)])
"""
    process = project.start(sys.executable, "-c", outer)
    shared = process.stdout.readline().strip()
    while process.poll() is None and not os.path.exists(f"{shared}/up"):
        time.sleep(0.02)
    process.send_signal(number)
    assert finish(process).returncode in (-number, 128 + number)
    assert (project.path / "best.pt").read_text() == "old"
    assert not os.path.exists(os.path.dirname(shared))
    assert alive(shared) == []


@pytest.mark.parametrize("is_wanted", [pytest.param(True, marks=pytest.mark.sandbox), False])
def test_replaced_files_are_seen_by_that_run_only(project, is_wanted, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    module, config = project.write("net.py", "RATE = 1\n"), project.write("c.yaml", "lr: 1\n")
    code = "import net, pathlib; print(net.RATE, pathlib.Path('c.yaml').read_text(), end='')"
    assert project.python("-c", code).stdout == "1 lr: 1\n"
    with Sandbox(is_wanted=is_wanted) as sandbox:
        outcome = python(sandbox, code, files={module: b"RATE = 2\n", config: b"lr: 2\n"})
    assert outcome.stdout == "2 lr: 2\n", outcome.stderr
    assert project.python("-c", code).stdout == "1 lr: 1\n"


def test_a_machine_without_a_sandbox_is_told_how_to_get_one(project, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NoSandbox, match=r"bubblewrap 0\.11.*--no-sandbox"), Sandbox():
        pass
    assert os.listdir(tmp_path / "tmp") == []
