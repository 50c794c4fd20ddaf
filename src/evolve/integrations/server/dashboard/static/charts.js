// The charts of one run. All their scores are the search's.

const AXES = {
  candidates: { title: "Candidates", precision: 0 },
  seconds: { title: "Time", format: (value) => (value ? duration(value) : "0") },
  cost_usd: { title: "Cost", format: (value) => `$${figure(value, 3)}` },
  tokens: { title: "Tokens", precision: 0 },
};
const RUN_AXES = ["candidates", "seconds", "cost_usd"]; // Tokens stand in for a cost that is unknown.

addPart("main", 30, () => {
  const canvas = el("canvas#curve", { role: "img" });
  const choose = (axis) => el("button", { value: axis, onclick: () => go({ axis }) }, AXES[axis].title);
  const axes = el("div#axes.choices", { role: "group", ariaLabel: "Plot against" }, RUN_AXES.map(choose));
  const [title, note] = [el("h2#curve-title"), el("p#curve-note.soft")];
  const update = whenChanged((...data) => drawCurve(canvas, ...data));

  function draw({ account, result, overview }, address) {
    const chosen = RUN_AXES.includes(address.get("axis")) ? address.get("axis") : "candidates";
    const { candidates, seconds, tokens } = account;
    const axis = chosen === "cost_usd" && !account.cost_usd && tokens ? "tokens" : chosen;
    const ends = { candidates, seconds, cost_usd: account.cost_usd ?? 0, tokens };
    const notes = [
      !overview.curve.length && "Nothing has been scored yet.",
      axis === "tokens" && "The model has no known price, so this counts tokens.",
      axis === "cost_usd" && !ends.cost_usd && "This run has cost nothing.",
      result.stages?.length > 1 && "The stages are laid end to end.",
      isSpeedup(account) && "The search times each candidate briefly. The verdict's speed-up is from fresh runs.",
    ];
    for (const button of axes.children) button.ariaPressed = button.value === chosen;
    update(overview.curve, ends[axis], axis, account.metric, account.direction);
    fill(title, `Best ${isSpeedup(account) ? "speed-up" : account.metric} in the search`);
    fill(note, notes.filter(Boolean).join(" "));
  }

  return { node: el("section.card", {}, el("header", {}, title, axes), el("div.chart", {}, canvas), note), draw };
});

addPart("main", 40, () => {
  const canvas = el("canvas#tree", { role: "img" });
  const [note, links] = [el("span#tree-note.soft"), el("p#line.links")];
  const update = whenChanged((tree, line, metric) => {
    drawTree(canvas, tree, line, metric);
    fill(links, el("span.soft", {}, "The best one's line:"), line.map(link));
  });

  function draw({ account, result, overview }) {
    const [shown, all] = [overview.tree.programs.length, account.candidates];
    const sample = shown < all ? `${count(shown)} of ${count(all + 1)} programs` : "";
    update(overview.tree, overview.line, account.metric);
    fill(note, result.stages?.length ? "Of the programs that the stages handed in" : sample);
  }

  const header = el("header", {}, el("h2", {}, "Descent"), note);
  return { node: el("section.card", {}, header, el("div.chart", {}, canvas), links), draw };
});

addPart("main", 50, () => {
  const canvas = el("canvas#front", { role: "img" });
  const list = el("div#front-table.scroll.short");
  const header = heading("Pareto front", "By the scores in the search");
  const node = el("section#front-card.card", {}, header, el("div.chart", {}, canvas), list);
  const update = whenChanged((front, objectives, outcomes) => {
    const names = Object.keys(objectives);
    node.hidden = names.length < 2;
    if (node.hidden) return;
    const formats = names.map((name) => figuresFor(front.map(({ metrics }) => metrics[name])));
    const figures = front.map(({ metrics }) => names.map((name, place) => formats[place](metrics[name])));
    const name = (number) => el("span.actions", {}, link(number), outcomes[number] && outcomePill(outcomes[number]));
    const rows = front.map(({ id }, row) => [name(numberOf(id)), ...figures[row]]);
    drawFront(canvas, front, objectives, figures);
    fill(list, table(["Program", ...names.map((name) => `>${name}`)], rows));
  });
  return { node, draw: ({ result, outcomes }) => update(result.front, result.objectives, outcomes) };
});

const isWholeProgram = (result) => result.hot_spots?.length > 0;
const isSpeedup = (account) => Boolean(account.blueprint) && account.metric === "speedup";

function drawCurve(canvas, curve, end, axis, metric, direction) {
  const x = AXES[axis];
  const format = figuresFor(curve.map(({ score }) => score));
  const points = curve.map(({ run, program, score, [axis]: x }) => {
    const label = `#${program}${run ? " of a stage" : ""}: ${metric} ${format(score)}`;
    return { x, y: score, run, program, label };
  });
  const last = points.at(-1);
  const steps = last ? [...points, { ...last, x: Math.max(last.x, end) }] : [];
  const pointRadius = steps.map((point, place) => (place < points.length ? 3 : 0));
  const line = series("accent", steps, { showLine: true, stepped: "before", borderWidth: 2, pointRadius, clip: 6 });
  const course = last ? `from ${format(points[0].y)} to ${format(last.y)} at program ${last.program}` : "none yet";
  canvas.ariaLabel = `The best ${metric} in the search, by ${x.title.toLowerCase()}: ${course}`;
  const y = { title: `${metric} (${direction})`, grace: "6%", ...stopAtZero(points.map((point) => point.y)) };
  plot(canvas, [line], { ...x, min: 0, bounds: "data" }, y);
}

// The margin of an axis must not cross zero if no score does. A speed-up cannot be negative.
function stopAtZero(scores) {
  const [low, high] = [Math.min(...scores), Math.max(...scores)], margin = 0.06 * (high - low);
  return low >= 0 && low < margin ? { min: 0 } : high <= 0 && -high < margin ? { max: 0 } : {};
}

function drawTree(canvas, { programs, parents, generations, statuses, scores }, line, metric) {
  const format = figuresFor(scores);
  const nodes = programs.map((program, row) => ({
    x: program,
    y: generations[row],
    program,
    parent: parents[row],
    status: statuses[row],
    label: `#${program}: ${statuses[row] === "ok" ? `${metric} ${format(scores[row])} in the search` : statuses[row]}`,
  }));
  const isCrowded = nodes.length > 300;
  const above = (node) => ({ x: node.parent, y: node.y - 1, program: node.parent, label: `#${node.parent}` });
  const edges = nodes.filter((node) => node.parent >= 0).flatMap((node) => [above(node), node, { x: NaN, y: NaN }]);
  const dots = (label, tone, ...kinds) => {
    const members = nodes.filter((node) => kinds.includes(node.status));
    return series(tone, members, { label, pointRadius: isCrowded ? 1.5 : 3, clip: 6 });
  };
  const ancestors = nodes.filter((node) => line.includes(node.program));
  const thick = { showLine: true, borderWidth: 2.5, pointRadius: 4, clip: 6 };
  const datasets = [
    series("accent", ancestors, { label: "The best one's line", ...thick }),
    dots("Scored", "other", "ok"),
    dots("Failed", "bad", "failed", "timeout", "rejected"),
    dots("Pruned, duplicate or pending", "faint", "pruned", "duplicate", "pending"),
    series(isCrowded ? "edge" : "faint", edges, { label: "", showLine: true, borderWidth: 0.7, pointRadius: 0 }),
  ];
  const axis = (title) => ({ title, min: 0, precision: 0 });
  const depth = count(Math.max(0, ...generations));
  canvas.ariaLabel = `The descent of ${count(nodes.length)} programs, up to generation ${depth}`;
  plot(canvas, datasets, { ...axis("Program"), bounds: "data" }, axis("Generation"), true);
}

// `figures` has the text of each program's value on each objective.
function drawFront(canvas, front, objectives, figures) {
  const names = Object.keys(objectives), [first, second] = names;
  const points = front.map(({ id, metrics }, row) => {
    const label = `#${numberOf(id)}: ${names.map((name, place) => `${name} ${figures[row][place]}`).join(", ")}`;
    return { x: metrics[first], y: metrics[second], program: numberOf(id), label };
  });
  const axis = (name) => ({ title: `${name} (${objectives[name]})`, grace: "6%" });
  canvas.ariaLabel = `The Pareto front of ${first} and ${second}, which the next table lists`;
  plot(canvas, [series("accent", points, { pointRadius: 5 })], axis(first), axis(second));
}
