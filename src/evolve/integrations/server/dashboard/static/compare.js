// Chosen runs side by side. The keys of its address are `compare`, `axis`, `from` and `to`.

const RUN_MARKS = ["circle", "rect", "triangle", "rectRot"];
const RUN_DASHES = [[], [9, 4], [3, 3]]; // The last run's is solid, as it lies under the others.

function openComparison({ source, signal }, names) {
  const sections = [buildComparedRuns(), buildComparedCurves(), buildComparedSettings(), buildWinnersDiff(source)];
  const node = el("div#comparison.sheet", {}, el("h1", {}, "Comparison"), sections.map((section) => section.node));
  let comparison;

  async function load(isCurrent) {
    const answer = await source.comparison(names);
    if (!isCurrent()) return;
    comparison = { ...answer, runs: answer.runs.map((run, place) => ({ ...run, id: run.account.run, place })) };
    draw();
  }

  function draw() {
    if (!comparison) return;
    if (!comparison.runs.length) return fill($("view"), notice("No such runs", comparison.problems.map(nothing)));
    if (!node.isConnected) fill($("view"), node);
    for (const section of sections) section.draw(comparison, address());
  }

  document.title = "Comparison · Evolve";
  if (names.length > MOST_COMPARED || !names.every((name) => /^\w{1,40}$/.test(name))) {
    const remedy = `A comparison takes the ids of up to ${MOST_COMPARED} runs. Choose them in the list of all runs.`;
    return fill($("view"), notice("These runs cannot be compared", nothing(remedy)));
  }
  fill($("view"), notice("Loading"));
  keepLoading(load, signal, 3000)();
  return draw;
}

const runTag = ({ id, place }) => el(`span.run-tag.series-${place}`, {}, id);
const listOf = (runs) => new Intl.ListFormat("en").format(runs.map(({ id }) => id));
const distinct = (runs, read) => new Set(runs.map((run) => JSON.stringify(read(run)))).size > 1;

function buildComparedRuns() {
  const node = el("section#compared-runs.card");
  const columns = RUN_COLUMNS.map((column) => (column[0] === "started" ? ["seconds", "Time"] : column));
  const row = (run, _, runs) => {
    const { account } = run, scores = scoresBeside(account, runs.map((each) => each.account));
    const title = [linkTo({ run: run.id }, runTag(run)), el("small.line", { title: account.title }, account.title)];
    const seconds = account.seconds ? duration(account.seconds) : "–";
    const cells = { ...describeRun(account, scores), title, seconds };
    return el("tr", {}, columns.map((column) => runCell(column, cells[column[0]])));
  };
  const heads = columns.map(([field, name]) => el(`th.of-${field}`, { scope: "col" }, name));
  const body = el("tbody"), cautions = el("div");
  const list = el("table.run-table", {}, el("thead", {}, el("tr", {}, heads)), body);
  const update = whenChanged((runs, problems) => {
    fill(body, runs.map(row));
    fill(cautions, [...problems, ...cautionsAbout(runs)].map((text) => el("p.not-comparable", {}, withCodeSpans(text))));
  });
  node.append(list, cautions);
  return { node, draw: ({ runs, problems }) => update(runs, problems) };
}

// What keeps the runs' scores from being read against each other.
function cautionsAbout(all) {
  const runs = all.filter(({ files }) => files);
  if (distinct(runs, ({ account }) => account.targets.toSorted())) {
    const each = runs.map(({ id, account }) => `${id} has ${account.targets.join(", ")}`);
    return [`These runs have different targets, so their scores may not be comparable: ${each.join("; ")}.`];
  }
  if (distinct(runs, ({ account, files }) => [account.script, files])) {
    return ["These runs began from different code, so their scores may not be comparable."];
  }
  return [];
}

function buildComparedCurves() {
  const choose = ([axis, { title }]) => el("button", { value: axis, onclick: () => go({ axis }) }, title);
  const buttons = Object.entries(AXES).map(choose);
  const charts = el("div"), notes = el("div#curve-notes");
  let canvases = [];

  const makeRoom = whenChanged((titles) => {
    for (const canvas of canvases) Chart.getChart(canvas)?.destroy();
    canvases = titles.map((title) => el("canvas", { role: "img", ariaLabel: `The best ${title} so far, by run` }));
    fill(charts, canvases.map((canvas) => el("div.chart.tall", {}, canvas)));
  });
  const update = whenChanged((runs, axis) => {
    const shown = runs.filter((run) => !whyNoCurve(run, axis));
    const groups = [...Map.groupBy(shown, ({ account }) => `${account.metric} (${account.direction})`)];
    makeRoom(groups.map(([title]) => title));
    groups.forEach(([title, members], place) => {
      const x = { ...AXES[axis], min: 0, bounds: "data" };
      const lines = members.map((run, row) => curveOf(run, axis, members.length - 1 - row));
      plot(canvases[place], lines, x, { title, grace: "6%" }, true);
    });
    fill(notes, notesOnCurves(runs, axis, groups.length).map(nothing));
    for (const button of buttons) button.ariaPressed = button.value === axis;
  });

  const axes = el("div.choices", { role: "group", ariaLabel: "Plot against" }, buttons);
  const header = el("header", {}, el("h2", {}, "Best score in the search"), axes);
  const axisOf = (now) => (Object.hasOwn(AXES, now.get("axis")) ? now.get("axis") : "candidates");
  const node = el("section#compared-curves.card", {}, header, charts, notes);
  return { node, draw: ({ runs }, now) => update(runs, axisOf(now)) };
}

function whyNoCurve({ account, curve }, axis) {
  if (!curve.length) return "nothing has been scored";
  if (axis === "cost_usd" && account.cost_usd === null) return "the model's price is unknown";
  if (axis === "cost_usd" && !account.cost_usd) return "nothing was spent";
  if (axis === "tokens" && !account.tokens) return "no model was asked";
  return "";
}

function notesOnCurves(runs, axis, charts) {
  const reasons = [...Map.groupBy(runs, (run) => whyNoCurve(run, axis))].filter(([reason]) => reason);
  return [
    ...(charts > 1 ? ["These runs rank by different metrics, so each metric has its own chart."] : []),
    ...reasons.map(([reason, absent]) => `There is no line for ${listOf(absent)}: ${reason}.`),
  ];
}

function curveOf({ id, place, account, curve }, axis, below) {
  const format = figuresFor(curve.map(({ score }) => score));
  const label = (at) => `${id} #${at.program}: ${format(at.score)}`;
  const points = curve.map((at) => ({ x: at[axis], y: at.score, label: label(at) }));
  const end = { ...points.at(-1), x: Math.max(points.at(-1).x, account[axis]) };
  return series(`series-${place}`, [...points, end], {
    label: id,
    showLine: true,
    stepped: "before",
    borderWidth: 2,
    borderDash: RUN_DASHES[below % RUN_DASHES.length],
    pointStyle: RUN_MARKS[place % RUN_MARKS.length],
    pointRadius: [...points.map(() => 3), 0],
    clip: 6,
  });
}

function buildComparedSettings() {
  const body = el("div.scroll");
  const text = (value) => (value === null ? "not set" : typeof value === "string" ? value : JSON.stringify(value));
  const cell = (values, { id }) => (Object.hasOwn(values, id) ? text(values[id]) : el("span.soft", {}, "not stored"));
  const update = whenChanged((runs, settings) => {
    const cells = (values) => runs.map((run) => el("td", {}, el("span.stacked", {}, runTag(run)), cell(values, run)));
    const row = ([name, values]) => el("tr", {}, el("th", { scope: "row" }, el("code", {}, name)), cells(values));
    const heads = ["Setting", ...runs.map(runTag)].map((name) => el("th", { scope: "col" }, name));
    const rows = Object.entries(settings).map(row);
    const none = runs.length > 1 ? "These runs have the same settings." : "Fewer than two of these runs have begun.";
    fill(body, rows.length ? el("table", {}, el("thead", {}, el("tr", {}, heads)), rows) : nothing(none));
  });
  const begun = (runs) => runs.filter(({ files }) => files).map(({ id, place }) => ({ id, place }));
  const node = el("section#compared-settings.card", {}, heading("Settings that differ"), body);
  return { node, draw: ({ runs, settings }) => update(begun(runs), settings) };
}

function buildWinnersDiff(source) {
  const choose = (key) => el("select", { onchange: ({ target }) => go({ [key]: target.value }) });
  const [from, to] = ["from", "to"].map(choose);
  const pair = el("span.actions.soft", {}, el("label", {}, "From ", from), el("label", {}, "to ", to));
  const body = el("div"), notes = el("div");
  let loads = 0, failures = 0;

  const load = whenChanged(async (sides) => {
    const turn = ++loads;
    try {
      const programs = await Promise.all(sides.map(([run, number]) => source.program(run, number)));
      if (turn === loads) fill(body, sides.length ? diffOfWinners(...programs) : null);
    } catch (error) {
      if (turn === loads) fill(body, nothing(error.message));
      failures += 1; // The next draw tries again.
    }
  });
  const offer = whenChanged((ids) => [from, to].forEach((box) => fill(box, ids.map((id) => el("option", {}, id)))));

  function draw({ runs }, now) {
    const winners = runs.filter(({ account }) => account.improved);
    const others = runs.filter((run) => !winners.includes(run));
    const named = (key) => winners.find(({ id }) => id === now.get(key));
    const first = named("from") ?? winners[0], second = named("to") ?? winners.find((run) => run !== first);
    const sides = winners.length > 1 ? [first, second] : [];
    pair.hidden = !sides.length;
    offer(winners.map(({ id }) => id));
    [from.value, to.value] = sides.map(({ id }) => id);
    load(sides.map(({ id, account }) => [id, numberOf(account.best_program)]), failures);
    fill(notes, [...others.map(whyNoWinner), sides.length ? "" : "A diff needs two winners."].map(nothing));
  }

  const header = el("header", {}, el("h2", {}, "The winners' code"), pair);
  return { node: el("section#winners.card", {}, header, body, notes), draw };
}

function whyNoWinner({ id, account }) {
  if (account.plan) return `Run ${id} is a stage of run ${account.plan}, which gives the verdict.`;
  if (account.state === "completed") return `Run ${id} has no winner: its verdict confirmed no gain.`;
  return `Run ${id} has no winner${["failed", "cancelled"].includes(account.state) ? "" : " yet"}.`;
}

// Code that only one winner has is shown whole, since it is no change to the other's.
function diffOfWinners(before, after) {
  const names = [...new Set([before, after].flatMap(({ highlighted }) => Object.keys(highlighted)))];
  return names.map((name) => {
    const having = [before, after].filter(({ highlighted }) => Object.hasOwn(highlighted, name));
    const [older, newer] = [having[0], having.at(-1)].map(({ highlighted }) => highlighted[name]);
    const isSame = JSON.stringify(older) === JSON.stringify(newer);
    const note = having.length < 2 ? `only in ${having[0].id}`
      : isSame ? "the same in both" : `from ${before.id} to ${after.id}`;
    return [el("h3", {}, `${name}, ${note}`), diffOf(older, newer)];
  });
}
