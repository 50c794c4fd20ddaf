// The cards that describe the whole search.

const STEP_PARTS = {
  queued: "Waiting for a request's turn",
  model: "Model requests",
  proposing: "Other proposing",
  waiting: "Waiting for a worker",
  evaluating: "Evaluating",
};
const MOST_REPLIES = 3;

addCard("failures", 58, ({ overview, result }) => [overview.failures, listedPartsOf(result)], showFailures);
addCard("niches", 60, ({ overview, account }) => [overview.niches, account.metric, account.direction], showNiches);
addCard("worth", 70, (view) => [view.overview.models, view.overview.kinds, nameGain(view)], showWorth);
addCard("lessons", 90, ({ result, account }) => [result.lessons, mayLearn(account, result)], showLessons);
addCard("time", 100, ({ result }) => [result.time_spent, result.advice], showTime);

addPart("head", 15, () => {
  const node = el("p#replies.soft");
  return { node, draw: ({ replies, report }) => fill(node, !report && describeReplies(replies)) };
});

function describeReplies(replies) {
  const lines = replies.slice(0, MOST_REPLIES).map(({ model, is_writing, seconds, tokens }) => {
    const size = tokens ? `, about ${count(tokens)} tokens so far` : "";
    return `${model} is ${is_writing ? "writing" : "thinking"}: ${duration(seconds)}${size}`;
  });
  if (replies.length > MOST_REPLIES) lines.push(`and ${replies.length - MOST_REPLIES} more`);
  return lines.join(" · ");
}

function showNiches(card, niches, metric, direction) {
  card.hidden = !niches;
  if (!niches) return;
  const { kind, axes, cells, programs, scores } = niches, format = figuresFor(scores, 4);
  const ranked = [...new Set(scores)].sort((one, other) => (direction === "maximize" ? one - other : other - one));
  const cell = (place, ...more) => {
    const title = `Program ${programs[place]}: ${metric} ${format(scores[place])}`;
    const button = el("button.cell", { onclick: () => inspect(programs[place]), title }, more, format(scores[place]));
    button.style.setProperty("--heat", `${8 + (40 * (ranked.indexOf(scores[place]) + 1)) / ranked.length}%`);
    return button;
  };
  if (kind === "islands") {
    const islands = cells.map(([island], place) => cell(place, el("small", {}, `Island ${island + 1}`)));
    const content = islands.length ? el("div.islands", {}, islands) : nothing("No candidate has been scored yet.");
    return fill(card, heading("Islands", `The best ${metric} of each, in the search`), content);
  }
  const note = `${metric} in the search, with ${axes[0]} across${axes[1] ? ` and ${axes[1]} up` : ""}`;
  fill(card, heading("MAP-Elites grid", note), el("div.scroll", {}, nicheGrid(niches, cell)));
}

// Cells come best first, so with more than two features each square shows the best behind it.
function nicheGrid({ bins, cells }, cell) {
  const used = (axis) => [...new Set(cells.map((at) => at[axis] ?? 0))].sort((one, other) => one - other);
  const label = (axis, bin) => (bins[axis] ? el("th", {}, bins[axis][bin] ?? "none") : el("td"));
  const rows = used(1).reverse().map((y) => {
    const places = used(0).map((x) => cells.findIndex((at) => at[0] === x && (at[1] ?? 0) === y));
    return el("tr", {}, label(1, y), places.map((place) => el("td", {}, place < 0 ? null : cell(place))));
  });
  return el("table.grid", {}, rows, el("tr", {}, el("td"), used(0).map((x) => label(0, x))));
}

// A whole program's stages time different functions, so the sum of their gains would mean nothing.
function nameGain({ account, result }) {
  if (isWholeProgram(result)) return null;
  return `Gains in ${isSpeedup(account) ? "speed-up" : account.metric}, as measured in the search`;
}

function showWorth(card, models, kinds, note) {
  const gain = (cell) => (note ? [cell] : []);
  const format = figuresFor([models, kinds].flatMap(Object.values).map(({ gain }) => gain), 4);
  const part = (title, contributions) => {
    const rows = Object.entries(contributions).map(([name, each]) => [
      name,
      ...[each.proposals, each.ran, each.beat_parent, each.new_bests].map(count),
      ...gain(format(each.gain)),
      count(each.tokens),
      dollars(each.cost_usd),
    ]);
    const counts = [">Proposals", ">Scored", ">Beat parent", ">New bests"];
    const headings = [title, ...counts, ...gain(">Gain"), ">Tokens", ">Cost"];
    return rows.length ? table(headings, rows) : null;
  };
  const tables = [part("Kind of step", kinds), part("Model", models)];
  const content = tables[0] ? el("div.scroll", {}, tables) : nothing("Nothing has been proposed yet.");
  fill(card, heading("Gain and cost", note ?? "Each stage's page has its gains"), content);
}

// In a plan's groups, `examples` name the stages' programs.
function showFailures(card, failures, { stages }) {
  const example = ({ run, program }, place, all) => [
    run !== all[place - 1]?.run && el("span.soft", {}, withBreaks(stageOf(run, stages)?.name ?? "")),
    linkToProgram(`${run}.${program}`),
  ];
  const rows = failures.map(({ count: size, status, cause, programs, examples }) => {
    const links = examples?.slice(-3).map(example) ?? programs.slice(-3).map(link);
    return [count(size), pill(status), cause && linkToFailures(status, cause), el("span.actions", {}, links)];
  });
  const list = el("div.scroll", {}, table([">Count", "Status", "Cause", "Examples"], rows));
  fill(card, heading("Failures"), rows.length ? list : nothing("No candidate has failed."));
}

const asksTheModel = (proposer) => ["model", "team"].includes(proposer);
const mayLearn = (account, { stages }) => account.is_live && !stages.length && account.proposers.some(asksTheModel);

function showLessons(card, lessons, mayGetMore) {
  card.hidden = !lessons.length && !mayGetMore;
  const list = el("ul", {}, lessons.map((lesson) => el("li", {}, lesson)));
  const none = nothing("None yet. The model draws them every so many proposals.");
  fill(card, heading("Lessons", "As the model wrote them"), lessons.length ? list : none);
}

function showTime(card, spent, advice) {
  const total = Object.values(spent).reduce((sum, seconds) => sum + seconds, 0);
  const rows = Object.entries(spent).filter(([, seconds]) => seconds > 0).map(([part, seconds]) => {
    const bar = el("i"), share = (100 * seconds) / total;
    bar.style.width = `calc(${share / 100} * min(160px, 18vw))`;
    return [STEP_PARTS[part], el("span.meter", {}, bar, `${Math.round(share)}%`), duration(seconds)];
  });
  const found = [table(["Part of a step", "Share", ">All steps"], rows), el("p", {}, withCodeSpans(advice))];
  fill(card, heading("Where the time went"), rows.length ? found : nothing("No step has ended yet."));
}
