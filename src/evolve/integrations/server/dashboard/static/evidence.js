// Why the result holds: the finalists with their fresh runs, what `optimize` checked, and the best solution.

// A program's status. For a finalist it is what the verdict made of it, which says more than "ok".
function statusPill(view, { number, status }) {
  const outcome = view.outcomes?.[number];
  return outcome ? outcomePill(outcome) : pill(status);
}

function outcomePill({ outcome, label, is_refused, reason }) {
  return el(`span.pill.${outcome === "winner" ? "good" : is_refused ? "rejected" : "other"}`, { title: reason }, label);
}

addPart("main", 35, (run) => {
  const node = el("div#evidence.column", { hidden: true });
  const load = loaderOf(run, "evidence");

  const update = whenChanged(async (hotSpots, workload) => {
    const evidence = await load();
    if (!evidence) return;
    fill(
      node,
      evidence.solution && solutionCard(run, evidence.solution),
      hotSpots.length > 0 && hotSpotCard(hotSpots, workload, evidence.begun_hot_spots, run.view.account.is_live),
      evidence.finalists.length > 0 && finalistCard(evidence, Boolean(run.view.account.blueprint)),
      evidence.functions.length > 0 && functionCard(run, evidence.functions),
    );
    node.hidden = !node.firstChild;
  });

  function draw({ result, account, overview }) {
    const caught = account.blueprint && [account.original, Math.min(account.failed, 5), overview.failures.length];
    const stages = account.blueprint && result.stages.map(({ status, metrics }) => [status, account.metric in metrics]);
    update(result.hot_spots ?? [], result.workload, account.state, result.verdict, result.solution, caught, stages);
  }

  return { node, draw };
});

// Returns a function that fetches one of the run's routes, or takes its answer from the report. That gives null if a
// later call has overtaken it, and tries again while the server does not answer.
function loaderOf(run, route) {
  let turns = 0;
  return async () => {
    if (!run.source.isLive) return run.view.offline[route];
    for (const turn = ++turns; turn === turns && !run.signal.aborted; await sleep(3000)) {
      const answer = await run.source.json(`runs/${run.id}/${route}`).catch((error) => error);
      if (turn !== turns) break;
      const hasFailed = answer instanceof Error;
      run.problem(route, hasFailed && answer.status !== 404 ? explainFailure(answer) : null);
      if (!hasFailed) return answer;
      if (answer.status === 404) break;
    }
    return null;
  };
}

// A link to a program of this run, or of another such as a stage.
function programLink(run, id) {
  return runOf(id) === run.view.run ? link(numberOf(id)) : linkToProgram(id);
}

function solutionCard(run, { program, metrics, description }) {
  const objectives = run.view.account.objectives;
  const scores = objectives.map(({ metric, best }) => {
    const format = figuresFor([metrics[metric], best], 10);
    return `${metric} ${format(metrics[metric])}`;
  });
  const getFile = () => getDownload(run, "solution", run.view.offline?.solution);
  const isLeftOut = !run.source.isLive && !run.view.offline.solution;
  const button = !isLeftOut && downloadButton(run, "Download solution", `${run.view.run}.solution.json`, getFile);
  return el(
    "section#solution.card",
    {},
    el("header", {}, el("h2", {}, "Best solution"), button),
    el("p", {}, el("strong", {}, scores.join(", ")), ", from one run of ", programLink(run, program)),
    nothing(description),
    isLeftOut && nothing("It is too large for a report. `evolve serve` has it to download."),
  );
}

function hotSpotCard(hotSpots, workload, begunPlaces, isLive) {
  const [begun, untried] = isLive ? ["In progress", "Not tried yet"] : ["Not finished", "Not tried"];
  const rows = hotSpots.map(({ target, share, outcome }, place) => [
    [el("code", {}, withBreaks(target.split("::").pop())), el("div.soft", {}, withBreaks(target.split("::")[0]))],
    el("span.share", {}, shareBar(share), percent(share)),
    outcome || el("span.soft", {}, begunPlaces.includes(place) ? begun : untried),
  ]);
  const runs = workload && `, by the median of ${counted(workload.runs, "fresh run")} of each`;
  return el(
    "section#hot-spots.card",
    {},
    heading("Hot spots"),
    workload && el("p", {}, "The whole workload: ", timeChange(workload), runs),
    el("div.scroll", {}, table(["Function", "Share of the time", "Outcome"], rows)),
  );
}

function shareBar(share) {
  const bar = el("i");
  bar.style.width = `${Math.max(2, 70 * share)}px`;
  return bar;
}

const percent = (share) => `${Math.round(100 * share)}%`;
const timeChange = ({ before, after }) => el("strong", {}, `${preciseTime(before)} → ${preciseTime(after)}`);

function preciseTime(seconds) {
  const units = [[1, "s"], [1e-3, "ms"], [1e-6, "µs"]];
  const [size, unit] = units.find(([size]) => seconds >= 0.9995 * size) ?? [1e-9, "ns"];
  return `${figure(seconds / size, 3)} ${unit}`;
}

// The scores of `optimize` are mostly timings, whose later digits are noise.
function finalistCard({ finalists, guard }, isOptimize) {
  const compared = finalists.flatMap(({ fresh, holdout }) => [fresh, holdout]).filter(Boolean);
  const scores = compared.flatMap(({ score, original_score }) => [score, original_score]);
  const format = figuresFor([...finalists.map((each) => each.search_score), ...scores], isOptimize ? 3 : 6);
  const winnerFirst = finalists.toSorted((one, other) => (other.outcome === "winner") - (one.outcome === "winner"));
  const guardLine = guard.length > 0 && el("p#guard", {}, el("span.soft", {}, "Guard: "), guard.join(" "));
  const item = (finalist) => el(
    "li",
    {},
    el(
      "div.actions",
      {},
      link(numberOf(finalist.id)),
      outcomePill(finalist),
      el("span.soft", {}, `${finalist.metric} ${format(finalist.search_score)} in the search`),
    ),
    el("p", {}, withCodeSpans(finalist.reason)),
    dotPlot("Fresh runs", finalist, "fresh", finalists, format),
    dotPlot("Holdout", finalist, "holdout", finalists, format),
    finalist.outcome === "winner" && guardLine,
  );
  const title = heading("Finalists", "The search's best, measured again");
  return el("section#finalists.card", {}, title, el("ol", {}, winnerFirst.map(item)));
}

// One dot for each run of the finalist and of the original. Plots of the same kind share their scale.
function dotPlot(title, finalist, kind, finalists, format) {
  const compared = finalist[kind];
  if (!compared) return null;
  const peers = finalists.map((each) => each[kind]).filter((each) => each?.metric === compared.metric);
  const values = peers.flatMap((each) => [...each.runs, ...each.original_runs]).filter(Number.isFinite);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const place = (value) => `${high > low ? (100 * (value / 2 - low / 2)) / (high / 2 - low / 2) : 50}%`;
  const row = (name, runs, score, tone) => runs.length > 0 && [
    el("span", {}, name),
    dotStrip(runs, place, tone, `${name}: ${runs.map(format).join(", ")}`, format),
    el("span.score", {}, format(score)),
    el("span.soft", {}, runs.length > 1 ? `${compared.average} of ${runs.length}` : "1 run"),
  ];
  const better = compared.direction === "minimize" ? "lower" : "higher";
  return el(
    `figure.dots.${kind}`,
    {},
    el("figcaption", {}, title, el("span.soft", {}, ` · ${compared.metric}, ${better} is better`)),
    row(`#${numberOf(finalist.id)}`, compared.runs, compared.score, finalist.is_refused ? "alert" : "good"),
    row("Original", compared.original_runs, compared.original_score, ""),
  );
}

// Dots are spread over a few heights, so that equal scores can be counted.
function dotStrip(runs, place, tone, description, format) {
  const heights = Math.min(runs.length, 4);
  const dots = runs.filter(Number.isFinite).map((value, turn) => {
    const dot = el("i", { title: format(value) });
    Object.assign(dot.style, { left: place(value), top: `${(100 * ((turn % heights) + 0.5)) / heights}%` });
    return dot;
  });
  return el(`span.strip.${tone}`, { role: "img", ariaLabel: description }, dots);
}

function functionCard(run, searches) {
  const item = (search) => el(
    "li",
    {},
    el("h3", {}, search.run === run.view.run ? nameTargets(search) : linkTo({ run: search.run }, nameTargets(search))),
    el("dl.checked", {}, listChecks(run, search).map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)])),
    Object.entries(search.profiles).map(([side, text]) => text && slowestLines(side, text)),
  );
  return el("section#checked.card", {}, heading("What was checked"), el("ol", {}, searches.map(item)));
}

const nameTargets = ({ targets }) => targets.slice(0, 3).join(", ") + (targets.length > 3 ? " and more" : "");

const slowestLines = (side, text) =>
  el("details", {}, el("summary", {}, `The slowest lines of the ${side}`), el("pre.lines", { tabIndex: 0 }, text));

function listChecks(run, search) {
  const caught = search.counterexamples.map(({ program, text }) =>
    el("div.counterexample", {}, programLink(run, `${search.run}.${program}`), el("code", {}, text)));
  const coverage = Object.entries(search.coverage).filter(([, each]) => each).map(describeCoverage);
  return [
    ["Time", search.times && [timeChange(search.times), " for the timed calls, in fresh runs"]],
    ["Inputs", describeInputs(search)],
    ["Tests", search.tests ? `${count(search.tests)} that the original passes` : "None that passes was found"],
    ["Coverage", coverage.length > 0 && coverage],
    ["Counterexamples", caught.length > 0 && caught],
  ].filter(([, value]) => value);
}

function describeInputs({ inputs, held_out, further_inputs }) {
  const origins = Object.entries(inputs).map(([origin, number]) => `${count(number)} ${origin}`);
  const further = further_inputs ? ` ${count(further_inputs)} more were made for the winner.` : "";
  return origins.length > 0 && `${origins.join(", ")}. Of these, ${count(held_out)} are held out.${further}`;
}

function describeCoverage([side, { lines, covered, missed }]) {
  const share = `${Math.floor((100 * covered) / lines)}% of the ${side} (${covered} of ${counted(lines, "line")})`;
  return el("div", {}, share, missed && el("span.soft", {}, `. No input ran ${missed}`));
}
