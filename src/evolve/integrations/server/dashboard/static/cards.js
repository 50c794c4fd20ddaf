// The cards that describe the whole search.

addCard("niches", 60, ({ overview, result }) => [overview.niches, result.direction], showNiches);
addCard("worth", 70, ({ overview }) => [overview.models, overview.kinds], showWorth);
addCard("failures", 80, ({ overview }) => [overview.failures], showFailures);
addCard("lessons", 90, ({ result }) => [result.lessons, result.proposer], showLessons);
addCard("time", 100, ({ result }) => [result.time_spent, result.advice], showTime);

function showNiches(card, niches, direction) {
  card.hidden = !niches;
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
    return fill(card, heading("Islands", "The best of each"), islands.length ? el("div.islands", {}, islands) : nothing("No candidate has been scored yet."));
  }
  // Cells come best first, so with more than two features each square shows the best behind it.
  const used = (axis) => [...new Set(cells.map((at) => at[axis] ?? 0))].sort((one, other) => one - other);
  const label = (axis, bin) => el("th", {}, bins[axis] ? (bins[axis][bin] ?? "none") : "");
  const rows = used(1).reverse().map((y) => {
    const places = used(0).map((x) => cells.findIndex((at) => at[0] === x && (at[1] ?? 0) === y));
    return el("tr", {}, label(1, y), places.map((place) => el("td", {}, place < 0 ? null : cell(place))));
  });
  const grid = el("table.grid", {}, rows, el("tr", {}, el("td"), used(0).map((x) => label(0, x))));
  fill(card, heading("MAP-Elites grid", `${axes[0]} across${axes[1] ? `, ${axes[1]} up` : ""}`), el("div.scroll", {}, grid));
}

function showWorth(card, models, kinds) {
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
  fill(card, heading("Gain and cost"), parts[0] ? el("div.scroll", {}, parts) : nothing("Nothing has been proposed yet."));
}

function showFailures(card, failures) {
  const rows = failures.map((each) => [count(each.count), pill(each.status), each.cause, el("span.actions", {}, each.programs.slice(-3).map(link))]);
  const list = el("div.scroll", {}, table([">Count", "Status", "Cause", "Examples"], rows));
  fill(card, heading("Failures"), rows.length ? list : nothing("No candidate has failed."));
}

function asksTheModel(proposer) {
  return ["model", "team"].includes(proposer);
}

function showLessons(card, lessons, proposer) {
  card.hidden = !asksTheModel(proposer);
  const list = el("ul", {}, lessons.map((lesson) => el("li", {}, lesson)));
  fill(card, heading("Lessons", "As the model wrote them"), lessons.length ? list : nothing("None yet. The model draws them every so many proposals."));
}

function showTime(card, spent, advice) {
  const total = Object.values(spent).reduce((sum, seconds) => sum + seconds, 0);
  const names = { queued: "Waiting for a request's turn", model: "Model requests", proposing: "Other proposing", waiting: "Waiting for a worker", evaluating: "Evaluating" };
  const rows = Object.entries(spent).filter(([, seconds]) => seconds > 0).map(([part, seconds]) => {
    const bar = el("i");
    bar.style.width = `${(160 * seconds) / total}px`;
    return [names[part], el("span.meter", {}, bar, `${Math.round((100 * seconds) / total)}%`), duration(seconds)];
  });
  const found = [table(["Part of a step", "Share", ">All steps"], rows), el("p", {}, advice)];
  fill(card, heading("Where the time went"), advice ? found : nothing("No step has ended yet."));
}
