import asyncio
import signal
import subprocess
import sys

import pytest
from executor.modal.cloud.sandboxes import Sandbox
from grpclib import Status
from people import COMMAND, SCRIPT

from evolve.errors import ExecutionError, SandboxError
from evolve.executor import SandboxSettings
from evolve.executor.modal import ModalExecutor, upload

FAULTS = {
    "expiry": lambda cloud: cloud.end_all("TIMEOUT"),
    "pre-emption": lambda cloud: cloud.end_all("TERMINATED"),
    "dropped stream": lambda cloud: cloud.drop_streams(),
}


def evolving(user, *flags):
    flags = ["--evolve", "--json", "--executor", "modal", "--proposer", "builtin", "--seed", "1", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "main.py", *flags], cwd=user.folder, **pipes)


def has_a_job(cloud):
    return cloud.calls["TaskExecStdinWrite"] >= 2


@pytest.mark.parametrize("fault", FAULTS)
def test_a_sandbox_lost_between_jobs_is_replaced_unnoticed(remote, cloud, fault):
    assert remote.value("return 1") == 1
    FAULTS[fault](cloud)
    assert remote.value("return 2") == 2
    assert [bool(sandbox.ended) for sandbox in cloud.sandboxes] == [True, False]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_sandbox_lost_in_mid_job_asks_for_another_try(remote, cloud, eventually, fault):
    lost = remote.begin({"main.py": remote.entry("time.sleep(600)")}, timeout=600)
    assert eventually(lambda: has_a_job(cloud))
    FAULTS[fault](cloud)
    with pytest.raises(SandboxError, match="ended unexpectedly"):
        lost.result()
    assert remote.value("return 2") == 2
    assert len(cloud.running) == 1


def test_a_job_that_ends_its_sandbox_three_times_is_the_candidates_failure(user, cloud, monkeypatch):
    class Fragile(Sandbox):
        """As a sandbox that one candidate takes past its memory."""

        async def execute(self, name, arguments):
            await super().execute(name, arguments)
            write = self.executions[name].write

            async def write_or_end(data, offset):
                if b'"files": {"' in data:
                    self.end("FAILURE")
                else:
                    await write(data, offset)

            self.executions[name].write = write_or_end

    monkeypatch.setattr("executor.modal.cloud.service.Sandbox", Fragile)
    run = evolving(user, "--iterations", "1", "--workers", "1")
    run.communicate()
    assert run.returncode == 0
    exported = subprocess.run([COMMAND, "export"], capture_output=True, text=True).stdout
    assert "The sandbox failed 3 times on this candidate" in exported
    assert [sandbox.ended for sandbox in cloud.sandboxes[:3]] == ["FAILURE"] * 3 and not cloud.running


def test_a_sandbox_is_replaced_only_if_its_clean_up_fails(remote, cloud, eventually):
    remote.write("data/kept.txt", "kept")
    mess = "os.makedirs('a/b'); os.chmod('a', 0); os.remove('data/kept.txt'); subprocess.Popen(['sleep', '600'])\n"
    assert remote.value(mess + "open('/tmp/left', 'w'); open('/dev/shm/left', 'w'); return 1") == 1
    left = "sum(map(os.path.exists, ['a', '/tmp/left', '/dev/shm/left']))"
    assert remote.value(f"return {left} + len(open('data/kept.txt').read())") == 4
    assert len(cloud.sandboxes) == 1

    waits = "open('/tmp/waiting', 'w')\nwhile not os.path.exists('/tmp/only/root'): time.sleep(0.01)\nreturn 1"
    job, temporary = remote.begin({"main.py": remote.entry(waits)}), cloud.sandboxes[0].root / "tmp"
    assert eventually((temporary / "waiting").exists)
    (temporary / "only/root").mkdir(parents=True)
    assert job.result().error is None
    assert eventually(lambda: not cloud.running)
    assert remote.value("return os.path.exists('/tmp/only')") == 0
    assert len(cloud.sandboxes) == 2


def test_the_quota_shrinks_the_pool_with_one_message(remote, cloud):
    cloud.quota = 2
    remote.start(workers=6)
    jobs = [remote.begin({"main.py": remote.entry(f"return {number}")}) for number in range(20)]
    assert [job.result().metrics[""] for job in jobs] == list(range(20))
    assert (len(cloud.sandboxes), cloud.calls["SandboxCreateV2"]) == (2, 6)
    assert sum("may run 2 containers" in notice for notice in remote.notices) == 1


def test_no_job_waits_for_ever_on_a_quota_that_tells_the_client_to_keep_trying(remote, cloud, monkeypatch):
    monkeypatch.setattr("evolve.executor.modal.fleet._FURTHER_SECONDS", 1)
    cloud.quota, cloud.retry_after = 1, 0.1
    remote.start(workers=3)
    remote.run()
    jobs = [remote.begin({"main.py": remote.entry(f"return {number}")}) for number in range(3)]
    assert [job.result(30).metrics[""] for job in jobs] == [0, 1, 2]
    assert cloud.calls["SandboxCreateV2"] > 3
    assert sum("as many workers as it is given" in notice for notice in remote.notices) == 1


def test_a_first_sandbox_that_never_comes_is_waited_for_aloud_and_ends_the_run(remote, cloud, monkeypatch):
    monkeypatch.setattr("evolve.executor.modal.fleet._FIRST_SECONDS", 1)
    monkeypatch.setattr("evolve.executor.modal.fleet._PROGRESS_SECONDS", 0.2)
    cloud.quota, cloud.retry_after = 0, 0.1
    with pytest.raises(ExecutionError, match="no sandbox in 1 s") as raised:
        remote.begin().result(120)
    assert not isinstance(raised.value, SandboxError)
    assert any(notice.startswith("Waiting for a Modal sandbox") for notice in remote.notices)


def test_no_job_fails_for_a_sandbox_that_could_not_be_made(remote, cloud, eventually, monkeypatch):
    monkeypatch.setattr("evolve.executor.modal.fleet._PAUSE_SECONDS", 0.01)
    remote.run()
    cloud.refusals["SandboxCreateV2"] = Status.ABORTED
    cloud.end_all("TERMINATED")
    waiting = remote.begin()
    assert eventually(lambda: cloud.calls["SandboxCreateV2"] > 5 or waiting.done())
    cloud.refusals.clear()
    assert waiting.result().error is None


def test_with_no_room_at_all_the_run_waits_and_then_gives_up(remote, cloud, eventually, monkeypatch):
    monkeypatch.setattr("evolve.executor.pool._QUOTA_PAUSES", [0.01] * 3)
    cloud.quota = 0
    with pytest.raises(ExecutionError, match="no room for one worker") as raised:
        remote.run()
    assert not isinstance(raised.value, SandboxError)

    monkeypatch.setattr("evolve.executor.pool._QUOTA_PAUSES", [0.01] * 10_000)
    waiting = remote.begin()
    assert eventually(lambda: cloud.calls["SandboxCreateV2"] > 6)
    cloud.quota = 1
    assert waiting.result().error is None


def test_leaving_during_a_creation_ends_that_sandbox(remote, cloud, eventually):
    cloud.may_answer_creation.clear()

    async def cancelled():
        async def use():
            async with ModalExecutor().over(remote.project(), SandboxSettings()):
                await asyncio.Event().wait()

        using = asyncio.create_task(use())
        assert await asyncio.to_thread(eventually, lambda: cloud.running)
        for _ in range(2):
            using.cancel()
            await asyncio.sleep(0.05)
        cloud.may_answer_creation.set()
        await asyncio.wait([using])

    asyncio.run(cancelled())
    assert [sandbox.ended for sandbox in cloud.sandboxes] == ["TERMINATED"]


def test_a_sandbox_whose_worker_cannot_start_is_ended(remote, cloud):
    cloud.refusals["TaskExecStart"] = Status.NOT_FOUND
    with pytest.raises(SandboxError, match="could not be started"):
        remote.run()
    assert cloud.sandboxes and not cloud.running


def test_an_original_that_fails_leaves_no_sandbox(user, cloud):
    user.write(SCRIPT.replace("return 1", "raise ValueError('broken')"))
    run = evolving(user)
    assert "broken" in run.communicate()[1] and run.returncode == 1
    assert [sandbox.ended for sandbox in cloud.sandboxes] == ["TERMINATED"]


def test_ctrl_c_ends_the_sandboxes(user, cloud, eventually):
    user.write(SCRIPT.replace("return 1", "import time; time.sleep(600)"))
    run = evolving(user, "--timeout", "600")
    assert eventually(lambda: has_a_job(cloud))
    run.send_signal(signal.SIGINT)
    run.communicate()
    assert run.returncode == 130
    assert [sandbox.ended for sandbox in cloud.sandboxes] == ["TERMINATED"]


def test_after_kill_9_a_sandbox_ends_itself_in_mid_job(user, cloud, eventually):
    impatient = (
        "import sys\nif '--evolve' in sys.argv:\n"
        "    from evolve.executor.modal import fleet\n"
        "    fleet.HEARTBEAT_SECONDS, fleet.SILENCE_SECONDS = 0.2, 3\n"
    )
    user.write(impatient + SCRIPT.replace("return 1", "while True: pass"))
    run = evolving(user, "--timeout", "600")
    try:
        assert eventually(lambda: cloud.calls["SandboxStdinWriteV2"] > 20 and has_a_job(cloud))
        assert [sandbox.ended for sandbox in cloud.sandboxes] == [None]
    finally:
        run.kill()
        run.communicate()
    assert eventually(lambda: not cloud.running)
    assert (cloud.sandboxes[0].ended, cloud.calls["SandboxTerminateV2"]) == ("SUCCESS", 0)


def test_the_silence_that_ends_a_sandbox_is_under_a_minute(remote, cloud):
    remote.run()
    *_, script, seconds = cloud.sandboxes[0].definition.entrypoint_args
    assert script == upload.WATCHDOG and float(seconds) < 60


def test_missing_or_refused_credentials_say_what_to_run(remote, cloud, monkeypatch):
    cloud.refusals["AppGetOrCreate"] = Status.UNAUTHENTICATED
    with pytest.raises(SandboxError, match=r"(?s)refused the credentials.*`modal setup`"):
        remote.run()
    remote.stop()
    monkeypatch.delenv("MODAL_TOKEN_ID")
    with pytest.raises(SandboxError, match=r"No Modal credentials.*`modal setup`"):
        remote.start()


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({"setup": ["echo $((6 * 7)) $TOKEN; exit 3"], "env": {"TOKEN": "open sesame"}}, r"42 \[hidden\]"),
        ({"extra_packages": ["not-in-the-index"]}, "not-in-the-index was not found"),
        ({"options": {"image": "nobody/nothing:1"}}, "manifest unknown"),
        ({"options": {"gpu": "Z1"}}, "Z1 is not a GPU type"),
    ],
)
def test_a_failed_build_or_a_wrong_request_shows_why_and_is_not_tried_again(remote, cloud, settings, shown):
    remote.start(**settings)
    with pytest.raises(ExecutionError, match=shown) as raised:
        remote.run()
    assert not isinstance(raised.value, SandboxError) and not cloud.sandboxes
