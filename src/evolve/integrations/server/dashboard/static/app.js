// What the page is showing, and what its controls do.

const PAGE_OF_PROGRAMS = 12;
const IDLE_PER_EFFORT = 40; // The page may share its machine with the run.
const state = { source: null, role: "viewer", run: null, view: null, axis: "candidates", offset: 0, shown: null, compared: null };
let drawn = {}, watching = new AbortController(), followsBest = true, followsLatest = true, inspections = 0, stops = 0, restsUntil = 0, timer;

function problem(error) {
  if (error?.status === 401) return signIn(error);
  $("problem").hidden = !error;
  fill($("problem"), error?.message);
}

function blank(title, text) {
  for (const id of ["run", "stage", "pause", "continue", "stop", "download", "sign-in"]) $(id).hidden = true;
  $("blank").hidden = false;
  fill($("blank").querySelector("h1"), title);
  fill($("blank").querySelector("p"), text);
}

function signIn(error) {
  watching.abort();
  const why = sessionStorage.token ? `${error.message}\n` : "";
  blank("This page needs a token", `${why}Open the link that \`evolve serve\` printed, or paste one from \`evolve token create\`.`);
  $("sign-in").hidden = false;
  $("runs").hidden = $("problem").hidden = true;
  $("token").focus();
}

// Calls `draw` only if its arguments have changed since the last call.
function update(draw, ...parts) {
  const now = JSON.stringify(parts);
  if (drawn[draw.name] !== now) draw(...parts);
  drawn[draw.name] = now;
}

function render() {
  const began = performance.now(), { view, source } = state;
  if (!view) return;
  const { result, overview } = view, metric = result.primary_metric, best = numberOf(result.best.id);
  const isLive = result.status === "running", mayWrite = source.isLive && state.role !== "viewer";
  $("blank").hidden = true;
  $("run").hidden = $("stage").hidden = false;
  $("stage").className = `pill ${view.stage}`;
  update(function showStage(text) { fill($("stage"), text); }, view.stage === "idle" ? result.status : view.stage);
  $("pause").hidden = !mayWrite || !isLive || view.stage === "paused";
  $("continue").hidden = !mayWrite || view.stage !== "paused";
  $("choose").hidden = !mayWrite || !result.awaits_review;
  $("stop").hidden = !mayWrite || !(isLive || result.awaits_review);
  $("stop").textContent = stops ? "Stop now" : "Stop";
  $("download").hidden = best === 0;
  $("download").textContent = result.improved ? "Download patch" : "Download best so far";
  $("say").hidden = !mayWrite;
  $("guide").disabled = !isLive && !result.awaits_review;
  showHead(view);

  const tokens = result.usage.input_tokens + result.usage.output_tokens;
  $("axes").hidden = result.stages?.length > 0; // A plan's run knows only when each stage reported its best.
  const axis = $("axes").hidden ? "seconds" : state.axis === "cost_usd" && !result.usage.cost_usd && tokens ? "tokens" : state.axis;
  const end = { candidates: result.counts.proposed, seconds: result.seconds, cost_usd: result.usage.cost_usd ?? 0, tokens }[axis];
  for (const button of $("axes").children) button.ariaPressed = button.dataset.axis === state.axis;
  update(drawCurve, overview.curve, end, axis, metric);
  const note = { tokens: "The model has no known price, so this counts tokens.", cost_usd: end ? "" : "This run has cost nothing." }[axis];
  fill($("curve-note"), overview.curve.length ? note : "Nothing has been scored yet.");
  update(drawTree, overview.tree, overview.line, metric);
  const shown = overview.tree.programs.length;
  fill($("tree-note"), shown < result.counts.proposed ? `${count(shown)} of ${count(result.counts.proposed + 1)} programs` : "");
  update(function showLine(line) { fill($("line"), el("span.soft", {}, "The best one's line:"), line.map(link)); }, overview.line);
  update(showStages, result.stages ?? [], metric, source.isLive);
  update(showFront, result.front, result.objectives);
  update(showNiches, overview.niches, result.direction);
  update(showWorth, overview.models, overview.kinds);
  update(showFailures, overview.failures);
  update(showLessons, result.lessons, result.proposer);
  update(showTime, result.time_spent, result.advice);
  update(showConversation, overview.messages, view.conversation, mayWrite);
  const isPicking = $("pick").contains(document.activeElement) && document.activeElement.tagName === "INPUT";
  if (followsBest && !isPicking) update(function follow() { load(best, best ? 0 : null); }, best, view.stage === "initializing", isLive);
  if (!state.offset) update(listPrograms, result.counts);
  requestAnimationFrame(() => (restsUntil = performance.now() + Math.min(8000, IDLE_PER_EFFORT * (performance.now() - began))));
}

function receive(view) {
  const news = (each) => each && JSON.stringify([each.stage, each.overview.messages.at(-1), each.conversation.at(-1)?.time]);
  const wait = news(view) === news(state.view) ? restsUntil - performance.now() : 0;
  state.view = view;
  clearTimeout(timer);
  if (!document.hidden) timer = setTimeout(render, wait);
}

async function listPrograms() {
  const { source, run, offset, view } = state;
  const page = await source.programs(run, offset, PAGE_OF_PROGRAMS).catch(problem);
  if (page && run === state.run && offset === state.offset) showPrograms(page, offset, view.result.primary_metric);
}

// Without `against`, the comparison is with the parent.
async function load(number, against = null) {
  const turn = ++inspections, { source, run } = state;
  $("shown").value = number;
  $("against").value = against ?? "";
  try {
    const program = await source.program(run, number);
    const other = against !== null ? await source.program(run, against)
      : program.parents.length ? await source.program(run, program.parents[0]).catch(() => null) : null;
    if (turn !== inspections) return;
    Object.assign(state, { shown: number, compared: other?.number ?? null });
    showProgram(program, other);
  } catch (error) {
    if (turn !== inspections) return;
    state.shown = state.compared = null;
    fill($("program-title"), "Program");
    fill($("program-status"));
    fill($("program"), nothing(error.message));
  }
}

async function inspect(number, against = null) {
  followsBest = followsLatest = false;
  await load(number, against);
  $("inspector").focus({ preventScroll: true });
  $("inspector").scrollIntoView({ block: "nearest" });
}

async function openRun(run) {
  watching.abort();
  const { signal } = (watching = new AbortController());
  Object.assign(state, { run: encodeURIComponent(run), view: null, offset: 0 });
  [drawn, followsBest, stops] = [{}, true, 0];
  if (state.source.isLive) history.replaceState(null, "", `#run=${state.run}`);
  let isCutOff = false;
  while (!signal.aborted) {
    try {
      await state.source.watch(state.run, (view) => {
        if (isCutOff) problem(null);
        isCutOff = false;
        receive(view);
      }, signal);
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 404) return blank("No such run", error.message);
      isCutOff = true;
      problem(error.status ? error : new Refusal(0, "The server does not answer. The page keeps trying."));
    }
    await sleep(1500);
  }
}

async function listRuns() {
  const runs = await state.source.runs();
  if (!runs.length && !state.run) blank("No runs yet", "Start one with: python main.py --evolve\nIt will show here by itself.");
  // Until a run is chosen, the page moves on from one that has ended to a newer one that is live.
  const isOutdated = followsLatest && state.view?.result.status !== "running" && runs[0]?.run !== state.run && runs[0]?.progress < 100 && runs[0].stage !== "idle";
  if (runs.length && (!state.run || isOutdated)) openRun(runs[0].run);
  $("runs").hidden = !runs.length || !state.source.isLive;
  if (document.activeElement === $("runs")) return;
  const label = (each) => `${each.run} · ${each.goal.slice(0, 60) || each.script}`;
  update(function showRuns(options, chosen) {
    fill($("runs"), options.map(([value, text]) => el("option", { value, selected: value === chosen }, text)));
  }, [...runs.map((each) => [each.run, label(each)]), ...runs.some((each) => each.run === state.run) ? [] : [[state.run, state.run]]], state.run);
}

async function start() {
  const given = new URLSearchParams(location.hash.slice(1)), packed = $("data").textContent;
  try {
    state.source = packed ? await Report.unpack(packed) : new Server();
    if (given.has("token") || given.has("code")) {
      sessionStorage.token = given.get("token") ?? given.get("code");
      history.replaceState(null, "", location.pathname);
      if (given.has("code")) sessionStorage.token = (await state.source.json("session", {})).token;
    }
    state.role = await state.source.role();
    state.run = null;
    followsLatest = !given.has("run");
    if (given.has("run") && state.source.isLive) openRun(given.get("run"));
    await listRuns();
  } catch (error) {
    blank("The run cannot be shown", error.message);
    if (error.status === 401) signIn(error);
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  $("theme").textContent = theme === "dark" ? "Light" : "Dark";
  $("theme").ariaLabel = `Use the ${$("theme").textContent.toLowerCase()} theme`;
  drawn = {};
  render();
}

for (const [id, action] of [["pause", "pause"], ["continue", "continue"], ["choose", "continue"], ["stop", "stop"]]) {
  $(id).onclick = async () => {
    if (action === "stop" && !stops && !confirm("End the search, and go to the verdict?")) return;
    stops += action === "stop";
    await state.source.json(`runs/${state.run}/${action}`, id === "choose" ? { parents: [state.shown] } : {}).then(({ note }) => problem(note ? new Error(note) : null), problem);
  };
}
$("download").onclick = async () => {
  const patch = await state.source.patch(state.run, numberOf(state.view.result.best.id)).catch(problem);
  if (patch) el("a", { href: URL.createObjectURL(patch), download: `${state.view.result.best.id}.patch` }).click();
};
$("axes").onclick = ({ target }) => {
  state.axis = target.dataset.axis ?? state.axis;
  render();
};
$("pick").onsubmit = (event) => {
  event.preventDefault();
  followsBest = false;
  load($("shown").valueAsNumber, $("against").value ? $("against").valueAsNumber : null);
};
$("to-best").onclick = () => {
  [followsBest, drawn.follow] = [true, null];
  render();
};
for (const [id, step] of [["newer", -PAGE_OF_PROGRAMS], ["older", PAGE_OF_PROGRAMS]]) {
  $(id).onclick = () => listPrograms((state.offset = Math.max(0, state.offset + step)));
}
$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = $("token").value.replace(/[^!-~]/g, "");
  start();
};
$("runs").onchange = () => {
  followsLatest = false;
  openRun($("runs").value);
};
$("theme").onclick = () => setTheme((localStorage.theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark"));
document.onvisibilitychange = render;
window.onhashchange = start;

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
(prefersDark.onchange = () => setTheme(localStorage.theme ?? (prefersDark.matches ? "dark" : "light")))();
start();
(async function keepListingRuns() {
  await sleep(state.view?.result.status === "running" ? 10000 : 2000);
  if (state.source?.isLive && $("sign-in").hidden && !document.hidden) await listRuns().catch(() => {});
  keepListingRuns();
})();
