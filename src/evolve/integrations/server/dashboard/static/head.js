// The top of a run's page: its state, its goal, its figures and its verdict.

addPart("bar-start", 10, () => {
  const node = el("span#stage.pill", { role: "status" });
  const update = whenChanged((stage, text) => Object.assign(node, { className: `pill ${stage}`, textContent: text }));
  return { node, draw: (view) => update(view.stage, view.stage === "idle" ? view.result.status : view.stage) };
});

addPart("head", 10, () => {
  const nodes = {
    goal: el("h1#goal"),
    about: el("p#about.soft"),
    figures: el("dl#figures.figures"),
    progress: el("progress#progress", { max: 100, ariaLabel: "Budget used" }),
    verdict: el("div#verdict.verdict"),
  };
  return { node: el("section", {}, Object.values(nodes)), draw: (view) => showHead(nodes, view) };
});

function showHead(nodes, { goal, script, targets, models, strategy, stage, progress, part_of, result }) {
  const metric = result.gain?.metric || result.primary_metric;
  const [before, after] = [result.baseline, result.best].map((version) => version.metrics[metric]);
  const change = before && after !== before ? `${after > before ? "+" : "−"}${figure(Math.abs((100 * (after - before)) / before), 3)}%` : "–";
  const proposer = models.length && asksTheModel(result.proposer) ? models.join(", ") : `${result.proposer.replace("builtin", "built-in")} proposer`;
  const isLive = result.status === "running";
  const tile = (name, value, tone = "") => el(`div.${tone}`, {}, el("dt", {}, name), el("dd", {}, value));
  document.title = `${script} · Evolve`;
  fill(nodes.goal, goal || script);
  fill(nodes.about, [targets.join(", "), `${result.direction} ${result.primary_metric}`, proposer, `${strategy} strategy`, `${result.executor} executor`].join(" · "));
  fill(
    nodes.figures,
    tile(result.improved ? "Winner" : isLive ? "Best so far" : "Best", figure(after), result.improved ? "good" : ""),
    tile("Original", figure(before)),
    tile("Change", change),
    tile("Candidates", count(result.counts.proposed)),
    tile("Time", duration(result.seconds)),
    tile("Cost", dollars(result.usage.cost_usd, result.usage.estimated)),
  );
  Object.assign(nodes.progress, { value: progress, hidden: !isLive });
  const [tone, title, text] = result.error ? ["failed", "The run failed.", `${result.error}\n${result.verdict}`]
    : result.improved ? ["good", "Improved.", [result.verdict, ...result.checked ?? []].join("\n")]
    : part_of ? [stage, "A stage of a plan.", `Run ${part_of} gives the verdict.`]
    : result.awaits_review ? ["paused", "A review is due.", "Continue, from the best or from the shown program, after any guidance; or stop."]
    : stage === "initializing" ? ["running", "Scoring the original.", ""]
    : isLive ? [stage, "No verdict yet.", "The best so far is a claim, which is measured again when the search ends."]
    : ["paused", result.stop_reason ? "No gain." : "Unfinished.", result.verdict];
  nodes.verdict.className = `verdict ${tone}`;
  fill(nodes.verdict, el("strong", {}, title), ` ${text}`);
}
