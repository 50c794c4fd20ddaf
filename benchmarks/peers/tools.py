"""One task, set up for each tool. Each function writes its files into a folder and returns the command to run there.

The score scrambles the number that `answer()` returns, so new records grow rare, as in a real search. Settings are
each tool's defaults, except that logs are quiet and that nothing asks for embeddings, novelty or prices.
"""

import sys

from environments import openevolve_command, python_of

GOAL = "Find the number with the highest score."
PROGRAM = "def answer():\n    return 0\n"
SCORE = "value * 618033 % 1000003 / 1000003"

# A peer's scorer notes each number that it sees, which is how its candidates are counted.
SCORER = f"""
def score(code):
    names = {{}}
    exec(code, names)
    value = names["answer"]()
    with open(LOG, "a") as log:
        log.write(f"{{value}}\\n")
    return {SCORE}
"""

EVOLVE = f"""
from evolve import evolve, main_entrypoint


@evolve(goal={GOAL!r})
{PROGRAM}

@main_entrypoint
def main():
    value = answer()
    return {{"fitness": {SCORE}}}


main()
"""

OPENEVOLVE_EVALUATOR = """
def evaluate(path):
    with open(path) as file:
        return {"combined_score": score(file.read())}
"""

# ShinkaEvolve starts a process for each candidate. Writing the two files here spares each one the import of `shinka`.
SHINKA_EVALUATOR = """
import json, os, sys

given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
with open(given["--program_path"]) as file:
    metrics = {"combined_score": score(file.read()), "public": {}, "private": {}}
os.makedirs(given["--results_dir"], exist_ok=True)
for name, content in ("metrics", metrics), ("correct", {"correct": True, "error": None}):
    with open(f"{given['--results_dir']}/{name}.json", "w") as file:
        json.dump(content, file)
"""

SHINKA = """
from shinka.core import EvolutionConfig, ShinkaEvolveRunner
from shinka.database import DatabaseConfig
from shinka.launch import LocalJobConfig

search = EvolutionConfig(
    task_sys_msg={goal!r},
    init_program_path="program.py",
    results_dir="output",
    num_generations={candidates} + 1,  # The original is one.
    llm_models=["local/scripted@{url}"],
    embedding_model=None,
)
job = LocalJobConfig(eval_program_path="evaluator.py")
limits = dict(max_evaluation_jobs={workers}, max_proposal_jobs={workers}, max_db_workers={workers})
ShinkaEvolveRunner(search, job, DatabaseConfig(), verbose=False, **limits).run()
"""

GEPA = """
import os

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

from evaluator import score
from gepa.optimize_anything import EngineConfig, GEPAConfig, ReflectionConfig, optimize_anything
from gepa.strategies.proposal_sampling import IndependentSampling

engine = EngineConfig(
    max_candidate_proposals=-(-{candidates} // {workers}),  # It counts rounds.
    sampling_strategy=IndependentSampling({workers}),
    parallel={workers} > 1,
    max_workers={workers},
)
model = ReflectionConfig(reflection_lm="openai/scripted", reflection_lm_kwargs=dict(api_base={url!r}, api_key="none"))
optimize_anything({program!r}, evaluator=score, objective={goal!r}, config=GEPAConfig(engine=engine, reflection=model))
"""


def evolve(folder, environments, url, candidates, workers):
    (folder / "main.py").write_text(EVOLVE.lstrip())
    flags = ["--iterations", str(candidates), "--concurrency", str(workers), "--api-base", url, "--model", "scripted"]
    return [sys.executable, "main.py", "--evolve", "--executor", "local", "--quiet", *flags]


def evolve_no_lessons(*arguments):
    return [*evolve(*arguments), "--lesson-interval", "0"]


def openevolve(folder, environments, url, candidates, workers, **database):
    write_task(folder, OPENEVOLVE_EVALUATOR)
    config = {
        "max_iterations": candidates,
        "llm": {"api_base": url, "api_key": "none", "models": [{"name": "scripted"}]},
        "prompt": {"system_message": GOAL},
        "evaluator": {"parallel_evaluations": workers, "cascade_evaluation": False},
        "database": database,
    }
    return openevolve_command(folder, environments, config)


def openevolve_50(*arguments):
    return openevolve(*arguments, population_size=50, archive_size=20)


def shinka(folder, environments, url, candidates, workers):
    write_task(folder, SHINKA_EVALUATOR)
    (folder / "main.py").write_text(SHINKA.format(goal=GOAL, url=url, candidates=candidates, workers=workers))
    return [python_of("shinka", environments), "main.py"]


def gepa(folder, environments, url, candidates, workers):
    write_task(folder, "")
    script = GEPA.format(goal=GOAL, program=PROGRAM, url=url, candidates=candidates, workers=workers)
    (folder / "main.py").write_text(script)
    return [python_of("gepa", environments), "main.py"]


def write_task(folder, evaluator):
    (folder / "program.py").write_text(f"# EVOLVE-BLOCK-START\n{PROGRAM}# EVOLVE-BLOCK-END\n")
    (folder / "evaluator.py").write_text(f"LOG = {str(folder / 'scored')!r}\n{SCORER}\n{evaluator}")
    (folder / "scored").touch()
