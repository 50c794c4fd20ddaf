// The parts of the page that describe the whole run.

function showHead({ goal, script, targets, models, strategy, stage, progress, part_of, result }) {
  const metric = result.gain?.metric || result.primary_metric;
  const [before, after] = [result.baseline, result.best].map((version) => version.metrics[metric]);
  const change = before && after !== before ? `${after > before ? "+" : "−"}${figure(Math.abs((100 * (after - before)) / before), 3)}%` : "–";
  const proposer = models.length && asksTheModel(result.proposer) ? models.join(", ") : `${result.proposer.replace("builtin", "built-in")} proposer`;
  const isLive = result.status === "running";
  const tile = (name, value, tone = "") => el(`div.${tone}`, {}, el("dt", {}, name), el("dd", {}, value));
  document.title = `${script} · Evolve`;
  fill($("goal"), goal || script);
  fill($("about"), [targets.join(", "), `${result.direction} ${result.primary_metric}`, proposer, `${strategy} strategy`, `${result.executor} executor`].join(" · "));
  fill(
    $("figures"),
    tile(result.improved ? "Winner" : isLive ? "Best so far" : "Best", figure(after), result.improved ? "good" : ""),
    tile("Original", figure(before)),
    tile("Change", change),
    tile("Candidates", count(result.counts.proposed)),
    tile("Time", duration(result.seconds)),
    tile("Cost", dollars(result.usage.cost_usd, result.usage.estimated)),
  );
  Object.assign($("progress"), { value: progress, hidden: !isLive });
  const [tone, title, text] = result.error ? ["failed", "The run failed.", `${result.error}\n${result.verdict}`]
    : result.improved ? ["good", "Improved.", [result.verdict, ...result.checked ?? []].join("\n")]
    : part_of ? [stage, "A stage of a plan.", `Run ${part_of} gives the verdict.`]
    : result.awaits_review ? ["paused", "A review is due.", "Continue, from the best or from the shown program, after any guidance; or stop."]
    : stage === "initializing" ? ["running", "Scoring the original.", ""]
    : isLive ? [stage, "No verdict yet.", "The best so far is a claim, which is measured again when the search ends."]
    : ["paused", result.stop_reason ? "No gain." : "Unfinished.", result.verdict];
  $("verdict").className = `verdict ${tone}`;
  fill($("verdict"), el("strong", {}, title), ` ${text}`);
}

function showStages(stages, metric, isLive) {
  $("stages").hidden = !stages.length;
  const open = (run, at, runs) => (isLive ? el("button.link", { onclick: () => ((followsLatest = false), openRun(run)) }, runs.length > 1 ? `${at + 1}` : run) : run);
  const rows = stages.map((each) => [each.name, pill(each.status), count(each.candidates), figure(each.metrics[metric]), el("span.actions", {}, each.runs.map(open))]);
  const list = el("div.scroll.short", {}, table(["Stage", "Status", ">Candidates", `>${metric}`, "Runs"], rows));
  fill($("stages"), heading("Stages", "The programs below are the best that each handed in"), list);
}

function showFront(front, objectives) {
  const names = Object.keys(objectives);
  $("front-card").hidden = names.length < 2;
  if (names.length < 2) return;
  drawFront(front, objectives);
  const rows = front.map(({ id, metrics }) => [link(numberOf(id)), ...names.map((name) => figure(metrics[name]))]);
  fill($("front-table"), table(["Program", ...names.map((name) => `>${name}`)], rows));
}

function showNiches(niches, direction) {
  $("niches").hidden = !niches;
  if (!niches) return;
  const { kind, axes, bins, cells, programs, scores } = niches;
  const ranked = [...new Set(scores)].sort((one, other) => (direction === "maximize" ? one - other : other - one));
  const cell = (place, ...more) => {
    const button = el("button.cell", { onclick: () => inspect(programs[place]), title: `Program ${programs[place]}` }, more, figure(scores[place], 4));
    button.style.setProperty("--heat", `${8 + (40 * (ranked.indexOf(scores[place]) + 1)) / ranked.length}%`);
    return button;
  };
  if (kind === "islands") {
    const islands = cells.map(([island], place) => cell(place, el("small", {}, `Island ${island + 1}`)));
    return fill($("niches"), heading("Islands", "The best of each"), islands.length ? el("div.islands", {}, islands) : nothing("No candidate has been scored yet."));
  }
  // Cells come best first, so with more than two features each square shows the best behind it.
  const used = (axis) => [...new Set(cells.map((at) => at[axis] ?? 0))].sort((one, other) => one - other);
  const label = (axis, bin) => el("th", {}, bins[axis] ? (bins[axis][bin] ?? "none") : "");
  const rows = used(1).reverse().map((y) => {
    const places = used(0).map((x) => cells.findIndex((at) => at[0] === x && (at[1] ?? 0) === y));
    return el("tr", {}, label(1, y), places.map((place) => el("td", {}, place < 0 ? null : cell(place))));
  });
  const grid = el("table.grid", {}, rows, el("tr", {}, el("td"), used(0).map((x) => label(0, x))));
  fill($("niches"), heading("MAP-Elites grid", `${axes[0]} across${axes[1] ? `, ${axes[1]} up` : ""}`), el("div.scroll", {}, grid));
}

function showWorth(models, kinds) {
  const part = (title, worths) => {
    const rows = Object.entries(worths).map(([name, worth]) => [
      name,
      ...[worth.proposals, worth.ran, worth.beat_parent, worth.new_bests].map(count),
      figure(worth.gain, 4),
      count(worth.tokens),
      dollars(worth.cost_usd),
    ]);
    return rows.length ? table([title, ">Proposals", ">Scored", ">Beat parent", ">New bests", ">Gain", ">Tokens", ">Cost"], rows) : null;
  };
  const parts = [part("Kind of step", kinds), part("Model", models)];
  fill($("worth"), heading("Gain and cost"), parts[0] ? el("div.scroll", {}, parts) : nothing("Nothing has been proposed yet."));
}

function showFailures(failures) {
  const rows = failures.map((each) => [count(each.count), pill(each.status), each.cause, el("span.actions", {}, each.programs.slice(-3).map(link))]);
  const list = el("div.scroll", {}, table([">Count", "Status", "Cause", "Examples"], rows));
  fill($("failures"), heading("Failures"), rows.length ? list : nothing("No candidate has failed."));
}

function asksTheModel(proposer) {
  return ["model", "team"].includes(proposer);
}

function showLessons(lessons, proposer) {
  $("lessons").hidden = !asksTheModel(proposer);
  const list = el("ul", {}, lessons.map((lesson) => el("li", {}, lesson)));
  fill($("lessons"), heading("Lessons", "As the model wrote them"), lessons.length ? list : nothing("None yet. The model draws them every so many proposals."));
}

function showTime(spent, advice) {
  const total = Object.values(spent).reduce((sum, seconds) => sum + seconds, 0);
  const names = { queued: "Waiting for a request's turn", model: "Model requests", proposing: "Other proposing", waiting: "Waiting for a worker", evaluating: "Evaluating" };
  const rows = Object.entries(spent).filter(([, seconds]) => seconds > 0).map(([part, seconds]) => {
    const bar = el("i");
    bar.style.width = `${(160 * seconds) / total}px`;
    return [names[part], el("span.meter", {}, bar, `${Math.round((100 * seconds) / total)}%`), duration(seconds)];
  });
  const found = [table(["Part of a step", "Share", ">All steps"], rows), el("p", {}, advice)];
  fill($("time"), heading("Where the time went"), advice ? found : nothing("No step has ended yet."));
}

function showPrograms({ items, total }, offset, metric) {
  const rows = items.map((each) => [link(each.number), pill(each.status), figure(each.metrics[metric]), each.idea.slice(0, 160) || (each.number ? "" : "The original")]);
  fill($("programs"), table(["Program", "Status", `>${metric}`, "Idea"], rows));
  $("newer").disabled = offset === 0;
  $("older").disabled = offset + items.length >= total;
}
