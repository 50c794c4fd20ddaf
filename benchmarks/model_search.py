"""What a real model finds for its cost, on circle packing and bin packing. This spends your money.

    make bench-model FLAGS="--model openrouter/openai/gpt-6-luna --max-cost 2"

Each example is one ordinary run of 150 proposals, on a fresh copy, with the key from the environment. Other flags are
Evolve's, and a budget counts for each of the two. The runs, and a plot of the best score against cost, are left in
`--out`. Where no price is known, the plot is against tokens.
"""

import argparse
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from matplotlib.figure import Figure

from evolve.database import ProgramDatabase
from evolve.database.tally import Tally
from evolve.events import Evaluated

EXAMPLES = Path(__file__).parents[1] / "examples"
MARKS = {"circle_packing": ("best known, 2.635983", 2.635983), "bin_packing": None}


def draw(axes, name, database):
    tally, ranking, is_priced = Tally(), database.ranking, bool(database.tally.usage.cost_usd)
    spent, scores = [], []
    for _, event in database.log.read():
        tally.add(event)
        if isinstance(event, Evaluated) and event.context == "search" and event.evaluation.status == "ok":
            spent.append(tally.charges.total.cost if is_priced else tally.charges.total.tokens)
            scores.append(min([*scores[-1:], event.evaluation.metrics[ranking.metric]], key=ranking.loss))
    axes.step(spent, scores, where="post")
    axes.set(title=name, xlabel="dollars" if is_priced else "tokens", ylabel=ranking.metric)
    if MARKS[name]:
        axes.axhline(MARKS[name][1], linestyle=":", color="grey", label=MARKS[name][0])
        axes.legend()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("build/bench-model"))
    options, flags = parser.parse_known_args()
    figure = Figure(figsize=(10, 4), layout="constrained")
    for name, axes in zip(MARKS, figure.subplots(1, 2), strict=True):
        folder = options.out.resolve() / name
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(EXAMPLES / name / "main.py", folder)
        own = ["--proposer", "model", "--iterations", "150", "--mount-dir", ".", "--database", "runs.db"]
        if code := subprocess.run([sys.executable, "main.py", "--evolve", *own, *flags], cwd=folder).returncode:
            sys.exit(code)
        database = ProgramDatabase(folder / "runs.db")
        with closing(database.storage):
            draw(axes, name, database)
    figure.savefig(options.out / "score_by_cost.svg")
    print(f"The plot is {options.out / 'score_by_cost.svg'}")


if __name__ == "__main__":
    main()
