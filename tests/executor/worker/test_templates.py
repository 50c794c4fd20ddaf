"""The packages that candidates bring are imported once, in a process that no candidate can change."""

from evolve.program import Program
from evolve.source.import_lines import list_imports

LIBRARY = "import os\nIMPORTED_IN = os.getpid()\nMODE = os.environ.get('MODE')\nseen = []\n"
WHERE = "return {'template': heavy.IMPORTED_IN * (heavy.IMPORTED_IN != os.getpid()), 'seen': len(heavy.seen)}"


def install(sandbox, **modules):
    (package := sandbox.outside / "site" / "heavy").mkdir(parents=True)
    for name, text in {"__init__": LIBRARY, "part": "VALUE = 7", **modules}.items():
        (package / f"{name}.py").write_text(text)
    sandbox.start(command={"import_paths": (str(package.parent),)})


def score(sandbox, body, **job):
    return sandbox.score(body, imports=list_imports(Program(id="run.1", targets={"": body}), nested=True), **job)


def find_template(sandbox, before="import heavy", **job):
    """The id of the process that imported the package, or 0 if the evaluation did so itself."""
    evaluation = score(sandbox, f"{before}\n{WHERE}", **job)
    assert evaluation.error is None, evaluation.error
    return evaluation.metrics["template"]


def test_a_package_is_imported_once_and_only_for_the_programs_that_import_it(anywhere):
    install(anywhere)
    template = find_template(
        anywhere, "try:\n    from heavy import part, seen\n    import heavy\nexcept OSError:\n    pass"
    )
    changed = "import heavy.part\nheavy.seen.append(1)\nsubprocess.Popen('sleep 60'.split(), start_new_session=True)\n"
    for _ in range(2):
        assert score(anywhere, changed + WHERE).metrics == {"template": template, "seen": 1}
    assert template and find_template(anywhere) not in (0, template)
    assert "has no attribute 'part'" in score(anywhere, "import heavy\nheavy.part").error
    assert anywhere.value("return 'heavy' in sys.modules") is False
    assert find_template(anywhere, afresh=True) == 0
    assert find_template(anywhere, "os.environ['MODE'] = 'x'\nimport heavy\nassert heavy.MODE") == 0


def test_a_package_that_cannot_be_forked_is_imported_by_each_evaluation(sandbox):
    threads = "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
    install(sandbox, threads=threads, log="log = open('/dev/null')", broken="1 / 0")
    assert find_template(sandbox, "import heavy.threads") == find_template(sandbox, "import heavy.log") == 0
    assert "ZeroDivisionError" in score(sandbox, "import heavy.broken").error
    assert find_template(sandbox) and not sandbox.notices


def test_a_package_is_imported_inside_the_sandbox_and_never_from_the_project(confined):
    (private := confined.outside / "private.txt").write_text("private")
    confined.write("own.py", "VALUE = 1")
    install(confined, reads=f"open({str(private)!r}).close()", uses_own="import own")
    assert "private.txt" in score(confined, "import heavy.reads").error
    for value in (2, 3):
        files = {
            "own.py": f"VALUE = {value}",
            "main.py": confined.entry("import heavy.uses_own, own\nreturn own.VALUE"),
        }
        assert confined.run(files, imports=("heavy.uses_own", "own")).metrics == {"": value}


def test_what_a_candidate_does_to_its_template_does_not_reach_the_next(confined):
    install(confined)
    limit = "import heavy, resource\nassert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 50\n"
    opened = score(confined, "import heavy\nopen(f'/proc/{heavy.IMPORTED_IN}/mem', 'rb')")
    assert "PermissionError" in opened.error
    for act, survives in {
        "os.kill(heavy.IMPORTED_IN, 15)": True,
        "os.kill(heavy.IMPORTED_IN, 19)": True,
        "os.kill(heavy.IMPORTED_IN, 9)": False,
        "resource.prlimit(heavy.IMPORTED_IN, resource.RLIMIT_NOFILE, (50, 50))": False,
    }.items():
        before = find_template(confined, limit + act)
        assert (after := find_template(confined, limit)) and (after == before) == survives


def test_memory_that_a_template_holds_counts_towards_the_limit(sandbox):
    (site := sandbox.outside / "site").mkdir()
    (site / "heavy.py").write_text("DATA = b'x' * (60 << 20)")
    sandbox.start(command={"import_paths": (str(site),)}, memory_mb=100)
    assert score(sandbox, "import heavy\nreturn 1").metrics[""] == 1
    assert "`memory_mb`" in score(sandbox, "import heavy\nx = b'y' * (45 << 20)\ntime.sleep(30)").error


def test_a_library_is_compiled_once_even_for_a_job_that_starts_afresh(sandbox):
    install(sandbox)
    body = "compiled = []\nsys.addaudithook(lambda event, _: event == 'compile' and compiled.append(1))\n"
    body += "import heavy.part\nreturn len(compiled)"
    assert [sandbox.value(body, imports=("heavy.part",), afresh=afresh) for afresh in (True, False, True)] == [2, 0, 0]


def test_a_package_keeps_the_files_that_its_import_makes(sandbox):
    install(sandbox, cache="import tempfile\nFOLDER = tempfile.mkdtemp()")
    assert find_template(sandbox, "import heavy.cache\nos.listdir(heavy.cache.FOLDER)") == 0


def test_a_packages_function_is_not_replaced_by_a_module_of_the_same_name(sandbox):
    install(sandbox, __init__="def part():\n    return 3")
    assert score(sandbox, "from heavy import part\nreturn part()").metrics == {"": 3}
