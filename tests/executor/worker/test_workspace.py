"""Everything that an evaluation starts sees the candidate, and nothing that it writes lasts."""

import shutil
import sys
import venv
from pathlib import Path

import pytest

import evolve

CANDIDATE = {"src/lib.py": "VALUE = 2"}
HERE_AND_IN_A_SUBPROCESS = """
    import lib
    return 10 * lib.VALUE + int(subprocess.check_output([sys.executable, "-c", "import lib; print(lib.VALUE)"]))
"""
EDITABLE_FINDER = """
import importlib.util, sys
class Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {path!a}) if name == "lib" else None
sys.meta_path.append(Finder)
"""


def use_environment(folder, monkeypatch):
    """Have workers run on a new virtual environment, and return its site-packages."""
    venv.create(folder, symlinks=True)
    monkeypatch.setattr(sys, "executable", str(folder / "bin" / "python"))
    return next(folder.glob("lib/*/site-packages"))


@pytest.mark.parametrize("way", ["PYTHONPATH", "linked-PYTHONPATH", "pth-file", "finder"])
def test_each_kind_of_import_path_leads_to_the_candidate(anywhere, monkeypatch, way):
    lib = anywhere.write("src/lib.py", "VALUE = 1")
    import_paths = ()
    if way == "linked-PYTHONPATH":
        (anywhere.outside / "alias").symlink_to(anywhere.root)
        import_paths = (str(anywhere.outside / "alias" / "src"),)
    elif way == "PYTHONPATH":
        import_paths = (str(lib.parent),)
    else:
        packages = use_environment(anywhere.root / ".venv", monkeypatch)
        (packages / "lib_finder.py").write_text(EDITABLE_FINDER.format(path=str(lib)))
        line = f"import sys; sys.path.append({str(lib.parent)!a})" if way == "pth-file" else "import lib_finder"
        (packages / "lib.pth").write_text(line)
    anywhere.write("main.py", anywhere.entry(HERE_AND_IN_A_SUBPROCESS))
    anywhere.start(command={"import_paths": import_paths}, libraries=("lib", "missing", "os.path.join"))
    outcomes = [(each.error, each.metrics) for each in (anywhere.run(CANDIDATE), anywhere.run())]
    assert outcomes == [(None, {"": 22}), (None, {"": 11})]
    assert anywhere.notices == []


def test_a_path_that_the_script_adds_leads_to_the_candidate(anywhere):
    folder = anywhere.write("src/lib.py", "VALUE = 1").parent
    script = anywhere.entry(f"sys.path.insert(0, {str(folder)!r})\nimport lib\nreturn lib.VALUE")
    assert anywhere.run({**CANDIDATE, "main.py": script}).metrics == {"": 2}


def test_a_module_named_like_one_that_the_worker_has_loaded_wins(sandbox):
    sandbox.write("numbers.py", "VALUE = 1")
    script = sandbox.entry("import numbers\nreturn numbers.VALUE")
    assert sandbox.run({"numbers.py": "VALUE = 2", "main.py": script}).metrics == {"": 2}


def test_a_project_may_hold_evolve_itself(anywhere, monkeypatch):
    package = anywhere.root / "src" / "evolve"
    shutil.copytree(Path(evolve.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    packages = use_environment(anywhere.root / ".venv", monkeypatch)
    (packages / "evolve.pth").write_text(f"import sys; sys.path.append({str(package.parent)!a})")
    monkeypatch.setattr("evolve.executor.process.MAIN", str(package / "executor" / "worker" / "__main__.py"))
    assert anywhere.value("return subprocess.call([sys.executable, '-c', 'import evolve.program'])") == 0
    assert anywhere.score("1 / 0").error.count("File") == 1


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_a_process_pool_sees_the_candidate(confined, method):
    evaluation = confined.script(f"""
        import multiprocessing
        def guess(_):
            return 42
        @main_entrypoint
        def main():
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                return pool.map(guess, [1])[0]
        if __name__ == "__main__":
            main()
    """)
    assert (evaluation.error, evaluation.metrics) == (None, {"": 42})


def test_pytest_sees_the_candidate(confined):
    confined.write("lib.py", "VALUE = 1")
    confined.write("test_lib.py", "import lib\ndef test_value(tmp_path):\n    assert lib.VALUE == 2\n")
    command = "['python', '-m', 'pytest', '-q'], env={**os.environ, 'PYTEST_DISABLE_PLUGIN_AUTOLOAD': '1'}"
    evaluation = confined.run({"lib.py": "VALUE = 2", "main.py": confined.entry(f"return subprocess.call({command})")})
    assert evaluation.metrics == {"": 0}, evaluation.output


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_compiler_builds_the_candidate(confined):
    confined.write("a.c", "int main(void) { return 1; }")
    script = confined.entry("subprocess.run(['cc', 'a.c', '-o', 'a'], check=True)\nreturn subprocess.call(['./a'])")
    candidate = "#include <stdlib.h>\nint main(void) { return abs(-42); }"
    assert confined.run({"a.c": candidate, "main.py": script}).metrics == {"": 42}


def test_bytecode_from_setup_never_hides_a_candidate(sandbox):
    sandbox.write("lib.py", "VALUE = 1")
    sandbox.write("main.py", sandbox.entry("import lib\nreturn lib.VALUE"))
    sandbox.start(setup=("python -m compileall --invalidation-mode unchecked-hash lib.py",))
    assert [sandbox.run(files).metrics[""] for files in ({"lib.py": "VALUE = 2"}, {})] == [2, 1]


def test_what_one_candidate_writes_is_gone_for_the_next(anywhere):
    anywhere.write("data/a.txt", "a")
    look = """
        import json, tempfile
        found = [os.listdir(folder) for folder in (".", "data", os.environ["HOME"])]
        left = os.path.exists(tempfile.gettempdir() + "/left") or hasattr(json, "left")
        return {"state": [list(map(sorted, found)), open("data/a.txt").read(), left]}
    """
    clean = anywhere.score(look).notes
    assert anywhere.value("""
        import json, tempfile
        for folder in (".", "data", os.environ["HOME"], tempfile.gettempdir()):
            json.left = open(folder + "/left", "w").write("x")
        open("data/a.txt", "w").write("b")
        os.chmod("data", 0)
        return 1
    """)
    assert anywhere.score(look).notes == clean == {"state": "[[['data', 'main.py'], ['a.txt'], []], 'a', False]"}


def test_large_data_is_read_in_place_and_cannot_be_changed(confined):
    large = confined.write("data/large.bin", "x" * (5 << 20))
    assert confined.value("return len(open('data/large.bin').read())") == 5 << 20
    assert "read-only. Write to another file" in confined.score("open('data/large.bin', 'w')").error
    assert confined.value("os.remove('data/large.bin')\nreturn 1")
    assert confined.value("return os.path.getsize('data/large.bin')") == large.stat().st_size == 5 << 20


def test_a_candidates_file_cannot_leave_the_view(anywhere):
    (anywhere.root / "exit").symlink_to(anywhere.outside)
    for path in ("../escaped", "exit/escaped", str(anywhere.outside / "escaped")):
        assert "outside the project" in anywhere.run({path: "x"}).error
    assert not (anywhere.outside / "escaped").exists()


@pytest.mark.parametrize(
    "library, reason",
    [
        ("import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()", "starts threads"),
        ("try:\n    import lib\nexcept ImportError:\n    pass", "imports the project's own module lib"),
    ],
    ids=["threads", "own-module"],
)
def test_a_library_that_rules_out_forking_gets_a_fresh_process(confined, library, reason):
    source = confined.write("src/lib.py", "VALUE = 1").parent
    (confined.outside / "site").mkdir()
    (confined.outside / "site" / "library.py").write_text(library)
    confined.start(command={"import_paths": (str(source), str(confined.outside / "site"))}, libraries=("library",))
    script = confined.entry("import library, lib\nreturn lib.VALUE")
    assert confined.run({**CANDIDATE, "main.py": script}).metrics == {"": 2}
    (private := confined.outside / "private.txt").write_text("private")
    assert "`read_paths`" in confined.score(f"open({str(private)!r})").error
    assert len(confined.notices) == 1 and reason in confined.notices[0]


def test_a_module_is_compiled_once_and_never_used_for_other_text(sandbox):
    sandbox.write("lib.py", "VALUE = 1")
    body = """
        compiled = []
        sys.addaudithook(lambda event, details: event == "compile" and compiled.append(details[1]))
        import lib
        return {"value": lib.VALUE, "compiled": len(compiled)}
    """
    sandbox.write("main.py", sandbox.entry(body))
    outcomes = [tuple(sandbox.run(files).metrics.values()) for files in ({}, {}, {"lib.py": "VALUE = 2"}, {})]
    assert outcomes == [(1, 1), (1, 0), (2, 1), (1, 0)]
    assert sandbox.run({"lib.py": "VALUE = ("}).error.count("File") == 2
