// Draws a chart that also works by keyboard. A point's `label` is its text, and one that has a `program` opens it.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const series = (tone, data, more) => ({ data, borderColor: colour(tone), backgroundColor: colour(tone), ...more });
const chartControls = new WeakMap();

// `x` and `y` are the options of the axes, with a `title` and perhaps a `format`. The canvas is in a `div.chart`.
function plot(canvas, datasets, x, y, hasLegend = false) {
  const options = {
    animation: false,
    parsing: false,
    maintainAspectRatio: false,
    interaction: { mode: "nearest", intersect: false },
    scales: { x: chartAxis(x), y: chartAxis(y) },
    onClick: (event, [found], chart) => found && openPoint(chart.data.datasets[found.datasetIndex].data[found.index]),
    plugins: {
      legend: { display: false },
      tooltip: {
        displayColors: false,
        filter: (item, place) => place === 0,
        callbacks: { title: () => "", label: ({ raw }) => raw.label },
      },
    },
  };
  let chart = Chart.getChart(canvas);
  if (chart) {
    const hidden = chart.data.datasets.filter((each, place) => !chart.isDatasetVisible(place));
    for (const dataset of datasets) dataset.hidden = hidden.some(({ label }) => label === dataset.label);
    chart.data.datasets = datasets;
    chart.options = options;
    chart.update();
  } else {
    chart = new Chart(canvas, { type: "scatter", data: { datasets }, options });
  }
  if (!chartControls.has(canvas)) chartControls.set(canvas, addChartControls(canvas));
  fill(chartControls.get(canvas), hasLegend && chart.data.datasets.map((each, place) => legendButton(chart, place)));
}

function chartAxis({ title, format, ...more }) {
  const callback = (value, place, ticks) => {
    const values = ticks.map((tick) => tick.value), span = Math.abs(values.at(-1) - values[0]);
    return (format ?? figuresFor(values, 5))(Math.abs(value) < 1e-9 * span ? 0 : value);
  };
  return {
    type: "linear",
    title: { display: true, text: title, color: colour("soft") },
    ticks: { color: colour("soft"), callback, maxTicksLimit: 7, maxRotation: 0, padding: 8, precision: more.precision },
    grid: { color: colour("edge"), drawTicks: false },
    border: { display: false },
    ...more,
  };
}

function openPoint({ run, program }) {
  if (program >= 0) go(run ? { run, program } : { program, against: null });
}

function legendButton(chart, place) {
  const { label, borderColor, pointStyle } = chart.data.datasets[place];
  const mark = el(`i.${pointStyle ?? ""}`), button = el("button", {}, mark, label);
  mark.style.background = borderColor;
  button.ariaPressed = chart.isDatasetVisible(place);
  button.onclick = () => {
    chart.setDatasetVisibility(place, !chart.isDatasetVisible(place));
    button.ariaPressed = chart.isDatasetVisible(place);
    chart.update();
  };
  return label ? button : null;
}

// Makes the arrow keys step through the points, and Enter do what a click does. Returns the place for the legend.
function addChartControls(canvas) {
  const [legend, readout] = [el("div.legend"), el("span.chart-readout", { role: "status" })];
  let current;

  function select(stop) {
    const chart = Chart.getChart(canvas), active = stop ? [{ datasetIndex: stop.datasetIndex, index: stop.index }] : [];
    if (!chart) return;
    current = stop?.point ?? current;
    chart.setActiveElements(active);
    chart.tooltip.setActiveElements(active, { x: 0, y: 0 });
    chart.update();
    fill(readout, stop?.point.label);
  }

  canvas.onkeydown = (event) => {
    const stops = listChartStops(Chart.getChart(canvas));
    const at = stops.findIndex(({ point }) => point.label === current?.label), last = stops.length - 1;
    const wanted = { ArrowLeft: at < 0 ? last : at - 1, ArrowRight: at + 1, Home: 0, End: last }[event.key];
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter" && at >= 0) openPoint(stops[at].point);
    if (wanted === undefined) return;
    event.preventDefault();
    select(stops[Math.max(0, Math.min(last, wanted))]);
  };
  canvas.onfocus = () => fill(readout, el("small", {}, "Use the left and right arrow keys to choose a point."));
  canvas.onblur = () => select(null);
  canvas.tabIndex = 0;
  canvas.after(readout);
  canvas.parentNode.after(legend);
  return legend;
}

// Returns the visible points from left to right, each of them once.
function listChartStops(chart) {
  const stops = chart.data.datasets.flatMap(({ data, pointRadius }, datasetIndex) => {
    const isShown = chart.isDatasetVisible(datasetIndex) && pointRadius !== 0;
    return isShown ? data.map((point, index) => ({ point, datasetIndex, index })) : [];
  });
  const distinct = new Map(stops.reverse().map((stop) => [stop.point.label, stop]));
  return [...distinct.values()].reverse().sort((one, other) => one.point.x - other.point.x);
}
