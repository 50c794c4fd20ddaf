"""What evaluated code can and cannot do. Every file, socket and process that it tries is the test's own."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from evolve.errors import ExecutionError, SandboxError
from evolve.executor.local import SandboxDescription

WRAPPER = str(Path(__file__).parents[1] / "without_namespaces.py")


@pytest.fixture
def private(tmp_path):
    file = tmp_path.resolve() / "private.txt"
    file.write_text("private")
    return file


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def test_files_outside_cannot_be_read_and_the_error_says_how(confined, private):
    confined.write(".env", "DUMMY=1")
    confined.write("skipped/data.txt", "data")
    confined.start(exclude=["skipped"])
    for body in (
        f"open({str(private)!r})",
        "open('../private.txt')",
        f"subprocess.check_call(['cat', {str(private)!r}])",
    ):
        assert f"Add {private} to `read_paths`" in confined.score(body).error
    for path in (".env", str(confined.root / ".env"), "skipped/data.txt"):
        assert "`exclude`" in confined.score(f"open({path!r})").error
    assert "sandbox" not in confined.score("open('never-there.txt')").error


def test_files_outside_cannot_be_changed_even_where_they_can_be_read(confined, private):
    def state():
        status = private.stat()
        return private.read_text(), status.st_mode, status.st_ctime_ns, status.st_mtime_ns

    confined.start(read_paths=(private,))
    before = state()
    for change in (
        "open(path, 'a')",
        "os.truncate(path, 0)",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.remove(path)",
        "os.rename(path, 'mine')",
        "os.link(path, 'mine')",
        "os.chmod(path, 0o777)",
        "os.fchmod(os.open(path, os.O_RDONLY), 0o777)",
        "os.symlink(path, 'link'); os.chmod('link', 0o777)",
        "os.chown(path, os.getuid(), os.getgid())",
        "os.utime(path, (0, 0))",
        "os.setxattr(path, 'user.note', b'x')",
    ):
        assert confined.score(f"path = {str(private)!r}\n{change}\nreturn 1").status == "failed", change
    assert state() == before
    assert confined.value(f"return open({str(private)!r}).read() == open('../private.txt').read() == 'private'")


def test_the_users_own_folder_stays_as_it_is(confined):
    data = confined.write("data.txt", "data")
    confined.score(f"open({str(data)!r}, 'w').write('changed')")
    assert data.read_text() == "data"


def test_a_grant_of_a_folder_above_the_project_leaves_its_secrets_out(confined, private):
    secret = confined.write(".env", "DUMMY=1")
    confined.start(read_paths=(confined.outside,))
    assert confined.value("return len(open('../private.txt').read())") == 7
    assert confined.score(f"open({str(secret)!r})\nreturn 1").status == "failed"


def test_an_excluded_folder_can_be_granted(anywhere):
    folder = anywhere.write("weights/model.bin", "12345").parent
    anywhere.start(exclude=["weights"], read_paths=(folder,))
    assert anywhere.value("return len(open('weights/model.bin').read())") == 5


def test_an_import_path_outside_is_readable_but_for_its_dot_files(confined):
    (other := confined.outside / "other").mkdir()
    (other / "library.py").write_text("VALUE = 3")
    (other / ".env").write_text("DUMMY=1")
    confined.start(command={"import_paths": (str(other),)})
    assert confined.value("import library\nreturn library.VALUE") == 3
    assert confined.score(f"open({str(other / '.env')!r})\nreturn 1").status == "failed"


SECRETS = ("secrets.yaml", "deep/er/.env", "deep/token.json", ".aws/credentials", "evolve.json", ".git/config", "a.txt")
DATA = ("rows.csv", "deep/er/rows.csv", "deep/cacert.pem")
READABLE = """
    def can_read(path):
        try:
            return bool(open(path).read())
        except OSError:
            return False
    os.listdir({0!r} + '/deep')
    return {{path: float(can_read(os.path.join({0!r}, path))) for path in {1!r}}}
"""


def fill(folder):
    texts = {"a.txt": "ghp_" + "Zq7hW2kLp9Xv4TnB8mRc3YdF6sGj1AeU5oKi", DATA[2]: "-----BEGIN CERTIFICATE-----\nQw==\n"}
    for path in (*SECRETS, *DATA, ".aws/config"):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(texts.get(path, "made up"))
    return folder


def readable_in(sandbox, folder):
    evaluation = sandbox.score(READABLE.format(str(folder), (*SECRETS, *DATA)))
    assert evaluation.error is None
    return {path for path, can in evaluation.metrics.items() if can}


def test_secrets_stay_hidden_in_a_granted_folder_and_on_an_import_path(confined):
    beside, imported = fill(confined.outside / "beside"), fill(confined.outside / "imported")
    copied, excluded = fill(confined.root / "copied"), fill(confined.root / "excluded")
    (link := confined.outside / "link").symlink_to(beside)
    confined.start(
        read_paths=(link, copied, excluded), exclude=["excluded"], command={"import_paths": (str(imported),)}
    )
    for folder in (link, beside, "../link", imported, copied, "copied", excluded, "excluded"):
        assert readable_in(confined, folder) == set(DATA), folder
    assert f"Add {beside}/secrets.yaml to `read_paths`" in confined.score(f"open('{beside}/secrets.yaml')").error


def test_a_secret_in_a_granted_folder_is_read_if_it_is_named_too(confined):
    beside, other = fill(confined.outside / "beside"), fill(confined.outside / "other")
    named = (beside / "deep/token.json", beside / ".aws/config", other / ".aws", other / ".git")
    confined.start(read_paths=(beside, other, *named))
    assert readable_in(confined, beside) == {*DATA, "deep/token.json"}
    assert readable_in(confined, other) == {*DATA, ".aws/credentials", ".git/config"}
    assert confined.value("return len(open('../beside/.aws/config').read())") == 7


def test_an_import_path_within_a_hidden_folder_still_works(confined):
    (library := confined.outside / "beside/.terraform/modules").mkdir(parents=True)
    (library / "library.py").write_text("VALUE = 3")
    confined.start(read_paths=(confined.outside / "beside",), command={"import_paths": (str(library),)})
    assert confined.value("import library\nreturn library.VALUE") == 3


def test_a_grant_of_the_project_itself_leaves_its_secrets_out(confined):
    confined.start(read_paths=(fill(confined.root),))
    assert readable_in(confined, confined.root) == set(DATA)


def test_only_passed_variables_are_seen(confined, monkeypatch):
    monkeypatch.setenv("DUMMY_SECRET", "dummy")
    confined.start(env={"DUMMY_PASSED": "12345"})
    assert "Add DUMMY_SECRET to `pass_env`" in confined.score("os.environ['DUMMY_SECRET']").error
    assert confined.value("return len(os.environ['DUMMY_PASSED'])") == 5


def test_no_socket_outside_can_be_reached(confined, server):
    with (
        tempfile.TemporaryDirectory() as short,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as stream,
        socket.socket(socket.AF_UNIX) as abstract,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagram,
    ):
        for each, address in (
            (udp, ("127.0.0.1", 0)),
            (stream, f"{short}/s"),
            (datagram, f"{short}/d"),
            (abstract, ""),
        ):
            each.bind(address)
        assert "`network`" in confined.score(f"socket.create_connection({server.getsockname()})").error
        for listener in (stream, abstract):
            listener.listen()
            connect = f"socket.socket(socket.AF_UNIX).connect({listener.getsockname()!r})"
            assert confined.score(f"{connect}\nreturn 1").status == "failed"
        for receiver in (udp, datagram):
            confined.score(f"socket.socket({int(receiver.family)}, 2).sendto(b'x', {receiver.getsockname()!r})")
            with pytest.raises(BlockingIOError):
                receiver.recv(1, socket.MSG_DONTWAIT)


def test_the_network_can_be_granted(confined, server):
    confined.start(network=True)
    assert confined.value(f"return socket.create_connection(('localhost', {server.getsockname()[1]})).send(b'x')") == 1
    with server.accept()[0] as connection:
        assert connection.recv(1) == b"x"


def test_no_process_outside_can_be_reached(confined):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"PATH": os.defpath}, start_new_session=True) as other:
        for reach in (
            "os.kill(pid, 15)",
            "os.killpg(pid, 15)",
            "import signal; signal.pidfd_send_signal(os.pidfd_open(pid), 15)",
            "import resource; resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9))",
            "os.setpriority(os.PRIO_PROCESS, pid, 19)",
            "os.sched_setaffinity(pid, os.sched_getaffinity(0))",
            "open(f'/proc/{pid}/environ').read()",
        ):
            assert confined.score(f"pid = {other.pid}\n{reach}\nreturn 1").status == "failed", reach
        assert other.poll() is None


def test_the_worker_is_out_of_reach(confined):
    confined.score("os.kill(os.getppid(), 9)")
    assert confined.score("open(f'/proc/{os.getppid()}/mem', 'rb')\nreturn 1").status == "failed"
    assert confined.value("return 1") == 1


def test_ordinary_code_keeps_working(confined):
    confined.write("data.txt", "data")
    for body in (
        "import shutil; os.utime('data.txt', (5, 5)); shutil.copy2('data.txt', 'b'); assert os.stat('b').st_mtime == 5",
        "import shutil; os.mkdir('d'); os.chmod('d', 0o700); shutil.copytree('d', 'e'); shutil.rmtree('d')",
        "subprocess.check_call('cp -p data.txt b && chmod +x b && touch b && tar cf t b && tar xf t', shell=True)",
        "import tempfile; os.mkdir('d'); os.replace('data.txt', 'd/x'); tempfile.TemporaryFile().write(b'x')",
        "import asyncio; asyncio.run(asyncio.sleep(0))",
        "import multiprocessing; assert multiprocessing.Manager().dict(a=1)['a'] == 1",
        "import multiprocessing; multiprocessing.Lock().acquire()",
        "from multiprocessing.shared_memory import SharedMemory as S; a = S(None, True, 9); S(a.name).unlink()",
        "child = subprocess.Popen(['sleep', '99']); child.terminate(); assert child.wait() == -15",
        "child = subprocess.Popen(['sleep', '99'], start_new_session=True); os.killpg(child.pid, 9); child.wait()",
        "import signal; signal.signal(10, lambda *_: None); signal.raise_signal(10); os.nice(1)",
        "import sqlite3; sqlite3.connect('x.db').execute('create table t (a)')",
        "import getpass, ssl; getpass.getuser(); ssl.create_default_context(); open('/dev/stdout', 'w')",
    ):
        assert confined.value(f"{body}\nreturn 1")


def test_a_connection_waits_for_room_in_the_listeners_queue(confined):
    assert (
        confined.value("""
        import threading
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("s")
        listener.listen(0)
        def send():
            for _ in range(5):
                with socket.socket(socket.AF_UNIX) as client:
                    client.connect("s")
                    client.send(b"x")
        threading.Thread(target=send).start()
        time.sleep(0.05)
        return sum(len(listener.accept()[0].recv(1)) for _ in range(5))
    """)
        == 5
    )


def test_shared_memory_is_private_and_does_not_last(confined):
    name = f"evolve-test-{os.getpid()}"
    create = f"from multiprocessing.shared_memory import SharedMemory\nreturn SharedMemory({name!r}, True, 9).size"
    assert [confined.value(create), confined.value(create)] == [9, 9]
    assert not os.path.exists(f"/dev/shm/{name}")


def test_the_oldest_landlock_still_stops_truncation(floor, private, monkeypatch):
    launcher = floor.outside / "first_landlock.py"
    launcher.write_text(
        "from evolve.executor.worker import keeper\nfrom evolve.executor.worker.confinement import kernel\n"
        "kernel.get_landlock_version = lambda: 1\nkeeper.main()\n"
    )
    monkeypatch.setattr("evolve.executor.process.MAIN", str(launcher))
    floor.start(read_paths=(private,))
    for change in ("os.truncate(path, 0)", "os.open(path, os.O_RDONLY | os.O_TRUNC)"):
        assert "PermissionError" in floor.score(f"path = {str(private)!r}\n{change}").error
    assert private.read_text() == "private"
    assert floor.value("return open('main.py', 'w').write('x')") == 1


def test_without_namespaces_the_floor_is_chosen(floor):
    show = "from evolve.executor.local import *; import json; print(json.dumps(vars(describe_sandbox())))"
    found = json.loads(subprocess.check_output([sys.executable, WRAPPER, sys.executable, "-c", show]))
    assert found["level"] == "floor"
    assert any("Namespaces cannot be used here" in sentence for sentence in found["details"])


def test_with_no_sandbox_the_executor_refuses_and_names_another(floor, monkeypatch):
    nothing = SandboxDescription(level="none", details=("Landlock is off.",))
    monkeypatch.setattr("evolve.executor.local.describe_sandbox", lambda: nothing)
    with pytest.raises(SandboxError, match=r"(?s)Landlock is off.*`unsandboxed`"):
        floor.start()


def test_a_hidden_program_is_named_to_evaluations_and_to_setup(confined, monkeypatch):
    (tools := confined.outside / "tools").mkdir()
    (tools / "my-tool").write_text("#!/bin/sh\n")
    (tools / "my-tool").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    assert "`read_paths`" in confined.score("subprocess.run(['my-tool'])").error
    confined.stop()
    shutil.rmtree(confined.outside / "snapshot")
    confined.start(setup=("my-tool",))
    with pytest.raises(ExecutionError, match="`read_paths`"):
        confined.run()
