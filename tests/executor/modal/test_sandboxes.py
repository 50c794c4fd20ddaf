import os

from modal_proto import api_pb2 as api

from evolve.program import Separation


def test_a_warm_candidate_costs_one_write_and_one_read(remote, cloud, monkeypatch):
    monkeypatch.setattr("evolve.executor.modal.fleet.HEARTBEAT_SECONDS", 40)
    remote.start(workers=4)
    remote.run()
    before, chunks = cloud.calls.copy(), cloud.chunks_read
    assert [remote.value(f"return {number}") for number in range(10)] == list(range(10))
    assert (cloud.calls - before, cloud.chunks_read - chunks) == ({"TaskExecStdinWrite": 10}, 10)
    assert len(cloud.sandboxes) == 1


def test_a_container_reuses_a_scripts_start(remote):
    script = "import os\nSTARTED_IN = int(os.readlink('/proc/self'))\n" + remote.entry("return STARTED_IN")
    remote.write("main.py", script)
    first, second = (remote.run(separation=Separation(reuses_start=True)) for _ in range(2))
    assert first.error is None and first.metrics == second.metrics


def test_the_pool_grows_to_its_size_and_counts_its_seconds(remote, cloud):
    remote.start(workers=3)
    executor = remote.executor
    assert all(job.result().error is None for job in [remote.begin() for _ in range(9)])
    assert len(cloud.running) == 3
    assert cloud.calls["MountGetOrCreate"] == 1
    remote.stop()
    assert not cloud.running and executor.sandbox_seconds > 0


def test_a_candidate_past_the_clients_buffer_arrives_whole(remote):
    files = {"big.txt": "x" * (18 << 20), "main.py": remote.entry("return os.path.getsize('big.txt')")}
    assert remote.run(files).metrics[""] == 18 << 20


def test_the_settings_become_modals_limits_and_a_secret(remote, cloud, monkeypatch, eventually):
    monkeypatch.setattr("evolve.executor.modal.fleet.HEARTBEAT_SECONDS", 0.1)
    remote.start(options={"gpu": "A10G"}, cpus=2, memory_mb=1000, env={"TOKEN": "open sesame"})
    assert remote.value("return os.environ['TOKEN'] == 'open sesame' and os.environ['OMP_NUM_THREADS'] == '2'")
    definition = cloud.sandboxes[0].definition
    resources = definition.resources
    assert (resources.gpu_config.gpu_type, resources.milli_cpu_max, resources.memory_mb_max) == ("A10G", 2000, 1256)
    assert (resources.memory_mb, definition.runtime) == (256, "gvisor")  # A VM would stay at what it asked for.
    assert definition.timeout_secs == 24 * 3600
    assert definition.secret_ids and "open sesame" not in str(definition)
    assert not any(b"open sesame" in file.read_bytes() for path, file in cloud.mounted.items() if "/lib/" not in path)
    assert eventually(lambda: cloud.calls["SandboxStdinWrite"])


def test_the_network_is_blocked_unless_it_is_granted(remote, cloud):
    connects = f"socket.create_connection(('127.0.0.1', {cloud.url.rpartition(':')[2]})); return 1"
    assert "Set `network` to true" in remote.score(connects).error
    assert cloud.sandboxes[0].definition.network_access.network_access_type == api.NetworkAccess.BLOCKED
    remote.stop()
    remote.start(network=True)
    assert remote.value(connects) == 1


def test_a_candidate_owns_its_view_and_nothing_else(remote, cloud):
    remote.write("large.bin", "x" * (5 << 20)).chmod(0o666)
    ordinary = f"""
        import multiprocessing, shutil, tempfile
        assert os.getcwd() == {str(remote.root)!r} and 0 not in (*os.getresuid(), *os.getresgid(), *os.getgroups())
        for folder in ('.', os.environ['HOME'], tempfile.gettempdir(), '/tmp'):
            shutil.copy('main.py', os.path.join(folder, 'copy.py'))
        with multiprocessing.Manager() as shared, multiprocessing.Pool(2) as pool:
            return sum(shared.list(pool.map(abs, [-1, -2])))
    """
    assert remote.value(ordinary) == 3
    for attempt in (
        "open('large.bin', 'w')",
        "open('/evolve/project/main.py', 'w')",
        "open(sys.modules['evolve'].__file__, 'w')",
        "os.kill(os.getppid(), 9)",
        "open('/proc/1/fd/0', 'w')",
        "os.setuid(0)",
    ):
        assert "PermissionError" in remote.score(attempt).error
    assert remote.value(f"return os.path.exists({os.path.abspath(__file__)!r})") == 0
    assert len(cloud.sandboxes) == 1


def test_no_process_outlives_its_evaluation(remote):
    assert remote.value("return os.system('setsid sleep 600 &')") == 0
    sleeping = "sum(open(path, 'rb').read().startswith(b'sleep') for path in glob.glob('/proc/[0-9]*/cmdline'))"
    assert remote.value(f"import glob; return {sleeping}") == 0


def test_errors_name_modals_own_remedies(remote):
    assert "`extra_packages`" in remote.score("import numpy").error
    assert "`modal_gpu`" in remote.score("raise RuntimeError('Found no NVIDIA driver on your system')").error
