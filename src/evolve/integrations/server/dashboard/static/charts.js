// The charts. A point that has a `program` opens it.

const AXES = { candidates: "Candidates", seconds: "Time", cost_usd: "Cost" };

addPart("main", 30, () => {
  const canvas = el("canvas#curve", { role: "img", ariaLabel: "The best score so far" });
  const choose = ([axis, name]) => el("button", { value: axis, onclick: () => go({ axis }) }, name);
  const axes = el("div#axes.choices", { role: "group", ariaLabel: "Plot against" }, Object.entries(AXES).map(choose));
  const note = el("p#curve-note.soft");
  const update = whenChanged((...data) => drawCurve(canvas, ...data));

  function draw({ result, overview }, address) {
    const chosen = Object.hasOwn(AXES, address.get("axis")) ? address.get("axis") : "candidates";
    const { usage } = result, tokens = usage.input_tokens + usage.output_tokens;
    axes.hidden = result.stages?.length > 0; // A plan's run knows only when each stage reported its best.
    const axis = axes.hidden ? "seconds" : chosen === "cost_usd" && !usage.cost_usd && tokens ? "tokens" : chosen;
    const ends = { candidates: result.counts.proposed, seconds: result.seconds, cost_usd: usage.cost_usd ?? 0, tokens };
    const notes = {
      tokens: "The model has no known price, so this counts tokens.",
      cost_usd: ends.cost_usd ? "" : "This run has cost nothing.",
    };
    for (const button of axes.children) button.ariaPressed = button.value === chosen;
    update(overview.curve, ends[axis], axis, result.primary_metric);
    fill(note, overview.curve.length ? notes[axis] : "Nothing has been scored yet.");
  }

  const header = el("header", {}, el("h2", {}, "Best score"), axes);
  return { node: el("section.card", {}, header, el("div.chart", {}, canvas), note), draw };
});

addPart("main", 40, () => {
  const canvas = el("canvas#tree", { role: "img", ariaLabel: "The tree of descent" });
  const [note, links] = [el("span#tree-note.soft"), el("p#line.links")];
  const update = whenChanged((tree, line, metric) => {
    drawTree(canvas, tree, line, metric);
    fill(links, el("span.soft", {}, "The best one's line:"), line.map(link));
  });

  function draw({ result, overview }) {
    const [shown, all] = [overview.tree.programs.length, result.counts.proposed];
    update(overview.tree, overview.line, result.primary_metric);
    fill(note, shown < all ? `${count(shown)} of ${count(all + 1)} programs` : "");
  }

  const header = el("header", {}, el("h2", {}, "Descent"), note);
  return { node: el("section.card", {}, header, el("div.chart", {}, canvas), links), draw };
});

addPart("main", 50, () => {
  const canvas = el("canvas#front", { role: "img", ariaLabel: "The Pareto front" });
  const list = el("div#front-table.scroll.short");
  const node = el("section#front-card.card", {}, heading("Pareto front"), el("div.chart", {}, canvas), list);
  const update = whenChanged((front, objectives) => {
    const names = Object.keys(objectives);
    node.hidden = names.length < 2;
    if (node.hidden) return;
    drawFront(canvas, front, objectives);
    const rows = front.map(({ id, metrics }) => [link(numberOf(id)), ...names.map((name) => figure(metrics[name]))]);
    fill(list, table(["Program", ...names.map((name) => `>${name}`)], rows));
  });
  return { node, draw: ({ result }) => update(result.front, result.objectives) };
});

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function plot(canvas, datasets, x, y, legend = false) {
  const axis = ({ title, format = (value) => figure(value, 5), ...more }) => ({
    type: "linear",
    title: { display: true, text: title, color: colour("soft") },
    ticks: { color: colour("soft"), callback: (value) => format(value), maxTicksLimit: 7, padding: 8, precision: more.precision },
    grid: { color: colour("edge"), drawTicks: false },
    border: { display: false },
    ...more,
  });
  const programAt = ([found], chart) => found && chart.data.datasets[found.datasetIndex].data[found.index].program;
  const options = {
    animation: false,
    parsing: false,
    maintainAspectRatio: false,
    interaction: { mode: "nearest", intersect: false },
    scales: { x: axis(x), y: axis(y) },
    onClick(event, found, chart) {
      if (programAt(found, chart) >= 0) inspect(programAt(found, chart));
    },
    plugins: {
      legend: { display: legend, position: "bottom", labels: { color: colour("soft"), usePointStyle: true, boxHeight: 6, filter: (item) => item.text } },
      tooltip: { displayColors: false, filter: (item, place) => place === 0, callbacks: { label: ({ raw }) => raw.label } },
    },
  };
  const chart = Chart.getChart(canvas);
  if (!chart) return new Chart(canvas, { type: "scatter", data: { datasets }, options });
  datasets.forEach((dataset, place) => (dataset.hidden = !chart.isDatasetVisible(place)));
  chart.data.datasets = datasets;
  chart.options = options;
  chart.update();
}

const series = (tone, data, more) => ({ data, borderColor: colour(tone), backgroundColor: colour(tone), ...more });

function drawCurve(canvas, curve, end, axis, metric) {
  const x = {
    candidates: { title: "Candidates", precision: 0 },
    seconds: { title: "Time", format: (value) => (value ? duration(value) : "0") },
    cost_usd: { title: "Cost", format: (value) => `$${figure(value, 3)}` },
    tokens: { title: "Tokens", precision: 0 },
  }[axis];
  const points = curve.map((at) => ({ x: at[axis], y: at.score, program: at.program, label: `#${at.program}: ${figure(at.score)}` }));
  const last = points.at(-1);
  const steps = last ? [...points, { ...last, x: Math.max(last.x, end) }] : [];
  const radius = steps.map((point, place) => (place < points.length ? 3 : 0));
  const line = series("accent", steps, { showLine: true, stepped: "before", borderWidth: 2, pointRadius: radius, clip: 6 });
  plot(canvas, [line], { ...x, min: 0, bounds: "data" }, { title: metric, grace: "6%" });
}

function drawTree(canvas, { programs, parents, generations, statuses, scores }, line, metric) {
  const nodes = programs.map((program, row) => ({
    x: program,
    y: generations[row],
    program,
    parent: parents[row],
    status: statuses[row],
    label: `#${program}: ${statuses[row] === "ok" ? `${metric} ${figure(scores[row])}` : statuses[row]}`,
  }));
  const above = (node) => ({ x: node.parent, y: node.y - 1, program: node.parent, label: `#${node.parent}` });
  const edges = nodes.filter((node) => node.parent >= 0).flatMap((node) => [above(node), node, { x: NaN, y: NaN }]);
  const size = nodes.length > 300 ? 1.5 : 3;
  const dots = (label, tone, ...kinds) => series(tone, nodes.filter((node) => kinds.includes(node.status)), { label, pointRadius: size, clip: 6 });
  const datasets = [
    series("accent", nodes.filter((node) => line.includes(node.program)), { label: "The best one's line", showLine: true, borderWidth: 2.5, pointRadius: 4, clip: 6 }),
    dots("Scored", "other", "ok"),
    dots("Failed", "bad", "failed", "timeout", "rejected"),
    dots("Pruned, duplicate or pending", "faint", "pruned", "duplicate", "pending"),
    series(nodes.length > 300 ? "edge" : "faint", edges, { label: "", showLine: true, borderWidth: 0.7, pointRadius: 0 }),
  ];
  plot(canvas, datasets, { title: "Program", min: 0, precision: 0, bounds: "data" }, { title: "Generation", min: 0, precision: 0 }, true);
}

function drawFront(canvas, front, objectives) {
  const [first, second] = Object.keys(objectives);
  const points = front.map(({ id, metrics }) => ({ x: metrics[first], y: metrics[second], program: numberOf(id), label: `#${numberOf(id)}` }));
  const axis = (name) => ({ title: `${name} (${objectives[name]})`, grace: "6%" });
  plot(canvas, [series("accent", points, { pointRadius: 5 })], axis(first), axis(second));
}
