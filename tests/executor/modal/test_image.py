import importlib
import json
import sys
import zipfile

import pytest
from executor.modal.cloud.index import wheel

from evolve.executor import SandboxSettings
from evolve.executor.modal import measure_upload_bytes


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution into this process's environment, as an installer would."""
    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)

    def put(name, version, files, requires=(), origin=None):
        with zipfile.ZipFile(wheel(tmp_path, name, version, files, requires)) as archive:
            archive.extractall(site)
        if origin:
            (site / f"{name.replace('-', '_')}-{version}.dist-info/direct_url.json").write_text(json.dumps(origin))
        importlib.invalidate_caches()

    return put


@pytest.fixture
def publish(cloud):
    return lambda *distribution, **more: wheel(cloud.builder.index, *distribution, **more)


def editable(folder):
    return {"url": folder.as_uri(), "dir_info": {"editable": True}}


def installs(cloud):
    return " ".join(command for command in cloud.images_asked_for if " pip install --python " in command)


def test_imports_anywhere_bring_their_distributions_at_the_installed_versions(remote, cloud, install, publish):
    for version in ("1.0", "2.0"):
        publish("py-flame", version, {"flame.py": f"import ember; V = {version}"}, requires=["ember"])
        publish("ember", version, {"ember.py": f"V = {version}"})
        publish("space-a", version, {"space/a/__init__.py": f"V = {version}"})
    install("py-flame", "1.0+cpu", {"flame.py": ""}, requires=["ember", "idle; sys_platform == 'darwin'"])
    install("ember", "1.0", {"ember.py": ""})
    install("space-a", "1.0", {"space/a/__init__.py": ""})
    install("space-b", "1.0", {"space/b/__init__.py": ""})
    install("idle", "1.0", {"idle.py": "", "own.py": ""})
    remote.write(
        "own.py",
        """
        def total():
            import flame
            from space import a
            return flame.V + flame.ember.V + a.V
        """,
    )
    remote.write("main.py", remote.entry("import own; return own.total()"))
    remote.write("broken.py", "def (")
    assert remote.run().metrics[""] == 3
    assert "ember==1.0 py-flame==1.0 space-a==1.0" in installs(cloud)
    assert "idle" not in installs(cloud) and "space-b" not in installs(cloud)
    assert any("1.0+cpu" in notice for notice in remote.notices)
    assert any(command.startswith(f"FROM python:3.{sys.version_info.minor}.") for command in cloud.images_asked_for)


def test_installs_from_this_machine_are_uploaded_and_never_fetched(remote, cloud, install, publish, monkeypatch):
    (near := remote.outside / "near" / "src" / "nearby").mkdir(parents=True)
    (near / "__init__.py").write_text("import addon\nV = addon.V + 10")
    (near / ".env").write_text("KEY=of-the-neighbour")
    remote.write("src/inner/__init__.py", "V = 100")
    for folder in (near.parent, remote.root / "src"):
        monkeypatch.syspath_prepend(folder)
    install("near", "0.1", {}, origin=editable(remote.outside / "near"))
    install("inner", "0.7", {}, origin=editable(remote.root))
    install("by-path", "1.0", {"by_path.py": "V = 1"}, origin={"url": "file:///gone/by-path", "dir_info": {}})
    addon = ("addon", "1.0", {"addon.py": "from by_path import V"}, ["by-path", "evolve-sdk"])
    install(*addon)
    publish(*addon)
    publish("by-path", "1.0", {"by_path.py": "raise SystemExit('a stranger')"})
    body = """
        import importlib.metadata, inner, nearby
        apart = subprocess.check_output([sys.executable, '-I', '-c', 'import evolve, inner; print(inner.V)'])
        assert int(apart) == inner.V and importlib.metadata.version('inner') == '0.7'
        return inner.V + nearby.V
    """
    remote.write("main.py", remote.entry(body))
    assert remote.run().metrics == {"": 111}
    assert remote.run({"src/inner/__init__.py": "V = 200"}).metrics == {"": 211}
    assert installs(cloud).endswith(".txt addon==1.0")
    assert not any(path.endswith(".env") for path in cloud.mounted)


def test_the_project_goes_up_whole_but_for_its_secrets(remote, cloud):
    for name in (".env", "evolve.json", "keys/server.pem", ".git/config", "skipped/notes.txt"):
        remote.write(name, "private words")
    remote.write("granted.key", "1")
    remote.write("data/large.bin", "x" * (5 << 20))
    remote.write("data/private.txt", "22").chmod(0o600)
    remote.write("tool.sh", "#!/bin/sh\necho 333").chmod(0o700)
    remote.write("../beside/table.csv", "4444")
    remote.write("../beside/.env", "private words")
    remote.write("../unlisted.txt", "private words")
    remote.write("../library/on_path.py", "V = 5")
    (remote.root / "empty").mkdir()
    for name, target in {"alias": "data", "leak": ".env", "away": "../unlisted.txt", "shared": "../beside"}.items():
        (remote.root / name).symlink_to(target)
    body = """
        import on_path
        assert os.listdir('empty') == [] and subprocess.check_output('./tool.sh') == b'333\\n'
        names = ['granted.key', 'alias/private.txt', '../beside/table.csv', 'shared/table.csv', 'data/large.bin']
        return {name: len(open(name).read()) for name in names} | {'on_path': on_path.V}
    """
    remote.write("main.py", remote.entry(body))
    granted = (remote.outside / "beside", remote.root / "granted.key")
    command = {"import_paths": (str(remote.outside / "library"),)}
    remote.start(exclude=["skipped"], read_paths=granted, command=command)
    evaluation = remote.run()
    assert list(evaluation.metrics.values()) == [1, 2, 4, 4, 5 << 20, 5], evaluation.error
    assert not any(b"private words" in file.read_bytes() for file in cloud.mounted.values())
    sent = sum(file.stat().st_size for path, file in cloud.mounted.items() if not path.endswith("manifest.json"))
    assert measure_upload_bytes(remote.executor.project, SandboxSettings(read_paths=granted)) == sent


def test_setup_and_extra_packages_are_built_into_the_image(remote, cloud, publish):
    publish("extra-one", "1.0", {"extra_one.py": "V = 1"})
    wheel(remote.root, "extra-two", "1.0", {"extra_two.py": "V = 20"})
    port = cloud.url.rpartition(":")[2]
    remote.start(
        extra_packages=["extra-one", "extra_two-1.0-py3-none-any.whl"],
        env={"WEIGHT": "4000"},
        setup=[
            f"python -c \"import extra_one, socket; socket.create_connection(('127.0.0.1', {port}))\"",
            "umask 077\necho 300 > made.txt; pwd > place.txt",
            "echo $WEIGHT > ~/weights",
        ],
    )
    body = """
        import extra_one, extra_two
        assert open('place.txt').read().strip() == os.getcwd()
        found = [int(open(path).read()) for path in ('made.txt', os.path.expanduser('~/weights'))]
        os.remove('made.txt')
        return extra_one.V + extra_two.V + sum(found)
    """
    assert [remote.value(body), remote.value(body)] == [4321, 4321]
    assert not (remote.root / "made.txt").exists()


def test_an_unchanged_image_is_reused_and_an_edit_keeps_the_packages(remote, cloud, monkeypatch):
    monkeypatch.setattr("evolve.executor.modal.image._PROGRESS_SECONDS", 0.01)

    def built_by_a_run():
        cloud.reset()
        assert remote.run().error is None
        remote.stop()
        return [image.commands[-1].split()[0] for image in cloud.built], cloud.calls["MountPutFile"]

    built_by_a_run()
    assert any("Uploading the project to Modal: " in notice for notice in remote.notices)
    assert built_by_a_run() == ([], 0)
    remote.write("main.py", remote.entry(f"return len({str(remote.root)!r})"))
    assert built_by_a_run() == (["COPY", "RUN"], 1)


def test_a_users_own_image_keeps_its_versions_gains_what_it_lacks_and_loses_its_entry_point(
    remote, cloud, install, publish
):
    for name in ("held", "lacking"):
        install(name, "2.0", {f"{name}.py": ""})
        for version in ("2.0", "3.0"):
            publish(name, version, {f"{name}.py": f"V = {version}"})
    cloud.builder.registry["example/own:1"] = [
        'ENTRYPOINT ["false"]',
        "RUN cd /opt/python/lib/*/site-packages && echo 'V = 10' > held.py && mkdir held-1.0.dist-info"
        " && printf 'Metadata-Version: 2.1\\nName: held\\nVersion: 1.0\\n' > held-1.0.dist-info/METADATA",
    ]
    remote.write("main.py", remote.entry("import held, lacking; return held.V + lacking.V"))
    remote.start(options={"image": "example/own:1"})
    assert remote.run().metrics == {"": 12}
