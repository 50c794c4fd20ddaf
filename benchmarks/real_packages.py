"""Runs `evolve optimize` on three real packages, from their source distributions and with their own tests.

In each, one function is slowed down. The candidates are a wrong rewrite and the package's own version.
Of networkx's tests, which take minutes, only those of shortest paths are used. Name packages to run only those.
"""

import ast
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from evolve.database import ProgramDatabase

PACKAGES = {
    "more-itertools==11.2.1": {
        "target": "more_itertools/recipes.py::unique_everseen",
        "slow": """
    seen = []
    for element in iterable:
        value = element if key is None else key(element)
        hash(value)
        if value not in seen:
            seen.append(value)
            yield element
""",
        "wrong": """
    seen = set()
    for element in iterable:
        digest = hash(element if key is None else key(element))
        if digest not in seen:
            seen.add(digest)
            yield element
""",
    },
    "toolz==1.2.0": {
        "target": "toolz/itertoolz.py::frequencies",
        "slow": """
    items = list(seq)
    return {item: items.count(item) for item in items}
""",
        "wrong": """
    return dict(collections.Counter(seq).most_common())
""",
    },
    "networkx==3.6.1": {
        "target": "networkx/algorithms/shortest_paths/unweighted.py::single_source_shortest_path_length",
        "tests": ["networkx/algorithms/shortest_paths", "networkx/algorithms/tests/test_distance_measures.py"],
        "slow": """
    if source not in G:
        raise nx.NodeNotFound(f"Source {source} is not in G")
    found, level, depth = [(source, 0)], [source], 0
    while level and (cutoff is None or cutoff > depth):
        depth, start = depth + 1, len(found)
        for node in level:
            for neighbour in G._adj[node]:
                if neighbour not in dict(found):
                    found.append((neighbour, depth))
        level = [node for node, _ in found[start:]]
    return dict(found)
""",
        "wrong": """
    if source not in G:
        raise nx.NodeNotFound(f"Source {source} is not in G")
    limit = float("inf") if cutoff is None or cutoff < 0 else cutoff
    return dict(_single_shortest_path_length(G._adj, [source], limit))
""",
    },
}


def with_body(source, name, body):
    """Return the source with another body under the function's docstring."""
    node = next(each for each in ast.parse(source).body if getattr(each, "name", "") == name)
    lines = source.splitlines(keepends=True)
    return "".join([*lines[: node.body[0].end_lineno], body.lstrip("\n"), *lines[node.end_lineno :]])


def download_source(requirement, folder):
    """Download and unpack a package's source distribution, and return its folder."""
    name = requirement.partition("=")[0]
    download = ["pip", "download", "--quiet", "--no-deps", "--no-binary", name, "--dest", folder, requirement]
    subprocess.run([sys.executable, "-m", *download], check=True, capture_output=True)
    with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
        archive.extractall(Path(folder, "source"), filter="data")  # Git refuses a folder of another owner.
    return next(Path(folder, "source").iterdir())


def main():
    """Optimize the slowed function of each package, and print what became of each candidate."""
    for requirement, case in PACKAGES.items():
        if sys.argv[1:] and requirement.partition("=")[0] not in sys.argv:
            continue
        with tempfile.TemporaryDirectory() as folder:
            project, (path, _, name) = download_source(requirement, folder), case["target"].partition("::")
            own = (project / path).read_text()
            Path(folder, "right.py").write_text(own)
            Path(folder, "wrong.py").write_text(with_body(own, name, case["wrong"]))
            (project / path).write_text(with_body(own, name, case["slow"]))
            words = ["optimize", case["target"], "--iterations", "0", "--proposer", "builtin", "--json"]
            words += [word for tests in case.get("tests", ()) for word in ("--tests", tests)]
            words += ["--start-from", f"{folder}/wrong.py", "--start-from", f"{folder}/right.py"]
            done = subprocess.run([sys.executable, "-m", "evolve", *words], cwd=project, stdout=subprocess.PIPE)
            result, database = json.loads(done.stdout), ProgramDatabase(project / ".evolve" / "evolve.db")
            print(f"{requirement}: improved {result['improved']} in {result['seconds']:.0f} s", result["error"] or "")
            for program in database.programs()[1:]:
                print(f"  {Path(program.idea).name}: {program.status} {(program.error or '')[-300:]}")
            print("", result["verdict"], *result["checked"], *result["warnings"], sep="\n  ")
            database.storage.close()


if __name__ == "__main__":
    main()
