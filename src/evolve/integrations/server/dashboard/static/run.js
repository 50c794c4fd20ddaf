// The page of one run. It follows the run, and hands each view of it to the parts.
//
// A part is a script in this folder, with a stylesheet of the same name if it needs one. It calls
//
//   addPart("main", 30, (run) => ({ node: el("section.card"), draw(view, address) { ... } }));
//
// The function is called each time that a run is opened, so nothing carries over from another run. A part keeps its
// elements in variables and does not look them up by id: an answer that arrives late then reaches only elements that
// are off the page. `draw` is called when the view, the address or the theme changes. `run` has:
//
//   id         the run's id, safe to put in a path
//   source     the `Server` or the `Report`
//   mayWrite   whether this user may steer
//   view       the latest view
//   signal     aborted when the run is no longer shown
//   shown, compared    the numbers of the programs that the inspector shows, or null
//   problem(cause, sentence)    `setProblem`, for as long as the run is shown

const IDLE_PER_EFFORT = 40; // The page may share its machine with the run.
const parts = [];

// `place` is "bar-start", "bar-end", "head", "main" or "side". Within one place, a lower `order` comes first.
function addPart(place, order, build) {
  parts.push({ place, order, build });
}

// Adds a card that `show(card, ...pick(view, run))` fills whenever the picked data changes.
function addCard(id, order, pick, show) {
  addPart("main", order, (run) => {
    const node = el(`section#${id}.card`);
    const update = whenChanged((...data) => show(node, ...data));
    return { node, draw: (view) => update(...pick(view, run)) };
  });
}

function openRun({ source, role, signal }, id) {
  const problem = (cause, sentence) => signal.aborted || setProblem(cause, sentence);
  const mayWrite = source.isLive && role !== "viewer";
  const run = { id: encodeURIComponent(id), source, mayWrite, signal, problem };
  run.view = run.shown = run.compared = null;
  let built, timer, restsUntil = 0;

  function draw() {
    if (!run.view || signal.aborted) return;
    const began = performance.now();
    for (const part of (built ??= buildParts(run))) drawPart(part, run.view);
    requestAnimationFrame(() => {
      restsUntil = performance.now() + Math.min(8000, IDLE_PER_EFFORT * (performance.now() - began));
    });
  }

  function receive(view) {
    const wait = newsOf(view) === newsOf(run.view) ? restsUntil - performance.now() : 0;
    run.view = view;
    clearTimeout(timer);
    if (!document.hidden) timer = setTimeout(draw, wait);
  }

  fill($("view"), notice("Loading"));
  followRun(run, receive);
  return draw;
}

// A view in which any of this has changed is drawn at once.
function newsOf(view) {
  const said = [view?.overview?.messages.at(-1), view?.conversation?.at(-1)?.time];
  return JSON.stringify([view?.stage, view?.account?.state, view?.steering, said]);
}

function buildParts(run) {
  const [head, main, side] = [el("div.head"), el("div.column"), el("div.column.side")];
  const places = { "bar-start": $("bar-start"), "bar-end": $("bar-end"), head, main, side };
  fill($("view"), el("div#run", {}, head, main, side));
  return parts.toSorted((one, other) => one.order - other.order).map(({ place, build }) => {
    const part = build(run);
    places[place].append(part.node);
    return part;
  });
}

// A task that has no run yet has no `result`. Only the parts that say `drawsTasks: true` are shown for it.
function drawPart(part, view) {
  const isAbsent = !view.result && !part.drawsTasks;
  part.node.classList.toggle("absent", isAbsent);
  try {
    if (!isAbsent) part.draw(view, address());
  } catch (error) {
    reportError(error); // The other parts are still drawn.
  }
}

async function followRun(run, receive) {
  const show = (view) => {
    run.problem("connection", null);
    if (!run.signal.aborted) receive(view);
  };
  while (!run.signal.aborted) {
    try {
      await run.source.watch(run.id, show, run.signal);
    } catch (error) {
      if (run.signal.aborted) return;
      if (error.status === 404 && run.view) return showNotice("This run has been deleted");
      if ([404, 422].includes(error.status)) return showNotice("No such run", nothing(error.message));
      run.problem("connection", explainFailure(error));
    }
    await sleep(1500);
  }
}
