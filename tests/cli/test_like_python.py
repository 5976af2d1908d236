"""Each script runs under `python` and under `stepdoctor run`, and must not tell the difference."""

import py_compile
import sys
import zipfile

import pytest
from command_line import STEPDOCTOR, without_summary

SURROUNDINGS = """
import sys
print(__name__, __file__, __doc__, __package__, __spec__ and __spec__.name, sorted(globals()))
print(type(__loader__).__name__, type(__builtins__).__name__, sys.argv, sys.path)
print(vars(sys.modules["__main__"]) is globals(), "torch" in sys.modules, sys.stdin.read())
"""

SCRIPTS = {
    "exit-code": "import sys; sys.exit(3)",
    "exit-negative": "import sys; sys.exit(-1)",
    "exit-message": "import sys; print('out'); sys.exit('no data')",
    "hard-exit": "import os; os._exit(4)",
    "chained-exception": """
        def load():
            try:
                {}["key"]
            except KeyError as error:
                raise ValueError("bad") from error
        load()
    """,
    "base-exception": "raise GeneratorExit",
    "syntax-error": "x = (1,\nprint(",
    "own-excepthook": "import sys; sys.excepthook = lambda *e: print('hook', e[1]); 1 / 0",
    "broken-excepthook": "import sys; sys.excepthook = lambda *e: [][0]; 1 / 0",
    "exiting-excepthook": "import sys; sys.excepthook = lambda *e: sys.exit(7); 1 / 0",
    "order-of-shutdown": """
        import atexit, threading, time
        class Noisy:
            def __del__(self):
                print("freed")
        def late():
            time.sleep(0.2)
            print("thread")
        def main():
            local = Noisy()
            raise RuntimeError
        kept = Noisy()
        atexit.register(print, "atexit")
        threading.Thread(target=late).start()
        main()
    """,
    "thread-pool-left-open": """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor()
        pool.submit(print, "done")
    """,
    "spawned-workers": """
        import multiprocessing, pickle, signal
        class Point:
            pass
        def name(point):
            return type(point).__name__
        if __name__ == "__main__":
            quiet = (signal.SIGINT, signal.SIG_IGN)
            with multiprocessing.get_context("spawn").Pool(1, signal.signal, quiet) as pool:
                print(pool.map(name, [Point()]), pickle.dumps(Point()))
    """,
    "workers-terminated-as-they-start": """
        import multiprocessing, time
        for _ in range(30):
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            worker.start()
            worker.terminate()
            worker.join()
            print(worker.exitcode, flush=True)
    """,
    "what-it-can-see-of-us": """
        import signal, threading
        print(threading.active_count(), signal.getsignal(signal.SIGTERM))
        print(signal.signal(signal.SIGTERM, signal.SIG_IGN))
    """,
    "changes-directory": "import os; os.mkdir(d := f'in{os.getpid()}'); os.chdir(d)",
}


def assert_same(folder, *arguments, stdin=""):
    plain = folder.python(*arguments, stdin=stdin)
    watched = folder.run(*arguments, stdin=stdin)
    assert watched.stdout == plain.stdout
    assert without_summary(watched.stderr) == plain.stderr
    assert watched.returncode == plain.returncode == folder.report()["exit_code"]
    assert watched.stderr.count("0 steps watched") == 1
    return watched


@pytest.mark.parametrize("name", SCRIPTS)
def test_script(folder, name):
    folder.write("train.py", SCRIPTS[name])
    assert_same(folder, "train.py")


@pytest.mark.parametrize(
    "command",
    [
        ["./my prójèct/train.py", "--json", "x", "--", "--help", "-m"],
        ["link.py"],
        ["compiled.pyc"],
        ["package"],
        ["archive.zip"],
        ["-m", "package", "--stop"],
        ["-m", "package.train", "-h"],
    ],
    ids=" ".join,
)
def test_surroundings(folder, command):
    script = folder.write("my prójèct/train.py", SURROUNDINGS)
    (folder.path / "link.py").symlink_to(script)
    py_compile.compile(script, folder.path / "compiled.pyc")
    folder.write("package/__init__.py", "import sys; print('parent', sys.argv)")
    folder.write("package/__main__.py", SURROUNDINGS)
    folder.write("package/train.py", SURROUNDINGS)
    with zipfile.ZipFile(folder.path / "archive.zip", "w") as archive:
        archive.write(script, "__main__.py")
    assert "True False typed" in assert_same(folder, *command, stdin="typed").stdout


def test_traceback_of_a_module(folder):
    folder.write("train.py", "1 / 0")
    assert_same(folder, "-m", "train")


@pytest.mark.parametrize(
    "content",
    [b"\xef\xbb\xbfprint('\xc3\xa9')\r\n", b"# coding: latin-1\nprint('\xe9')"],
    ids=["bom-crlf", "latin-1"],
)
def test_encodings(folder, content):
    (folder.path / "train.py").write_bytes(content)
    assert assert_same(folder, "train.py").stdout == "é\n"


def test_siblings_named_like_our_dependencies(folder):
    names = ["click", "rich", "jinja2", "wrapt", "psutil"]
    for name in names:
        folder.write(f"{name}.py", f"print('my {name}')")
    folder.write("train.py", f"import {', '.join(names)}")
    result = folder.run("--html", "report.html", "--steps", "5", "train.py")
    assert result.stdout.splitlines() == [f"my {name}" for name in names]
    assert (result.returncode, without_summary(result.stderr)) == (0, "")
    assert "could not" not in result.stderr


def test_globals_outlive_the_report(folder):
    folder.write(
        "train.py",
        """
        import os
        class Noisy:
            def __del__(self, write=os.write):
                write(2, b"freed")
        kept = Noisy()
        """,
    )
    assert folder.run("train.py").stderr.endswith("not checked\nfreed")
    assert folder.run("-m", "train").stderr.endswith("not checked\nfreed")


@pytest.mark.parametrize(
    "action", ["sys.stderr.close()", "sys.stderr = None", "os.dup2(os.open(os.devnull, 1), 2)"]
)
def test_summary_survives_what_the_script_does_to_stderr(folder, action):
    folder.write("train.py", f"import os, sys; {action}")
    result = folder.run("train.py")
    assert result.returncode == 0
    assert "0 steps watched" in result.stderr


def test_forked_child_neither_prints_nor_writes_the_report(folder):
    folder.write(
        "train.py",
        """
        import os, sys
        for leave in (sys.exit, os._exit):
            if not os.fork():
                leave(9)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        print('"exit_code": null' in open("report.json").read())
        """,
    )
    result = folder.run("train.py")
    assert result.stdout.split() == ["9", "9", "True"]
    assert result.stderr.count("0 steps watched") == 1


def test_safe_path_is_respected(folder):
    folder.write("train.py", "import sys; print(sys.path)")
    watched = folder.execute(sys.executable, "-P", *STEPDOCTOR[1:], "run", "train.py")
    assert watched.stdout == folder.python("-P", "train.py").stdout
