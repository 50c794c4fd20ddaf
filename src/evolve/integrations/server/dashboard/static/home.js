// The home page: all runs and tasks. The keys of its address are `state`, `search`, `sort`, `page` and `pick`.

const RUNS_PER_PAGE = 25;
const MOST_COMPARED = 8;
const ARRIVAL_MILLISECONDS = 10_000; // A run that is started together with the server takes a moment to appear.
const RUN_GROUPS = {
  all: "All",
  live: "Live",
  queued: "Queued",
  review: "Waiting for review",
  improved: "Improved",
  completed: "Completed",
  interrupted: "Interrupted",
  cancelled: "Cancelled",
  failed: "Failed",
};

// `isArriving` says that the user has just followed the server's own link, which names no view.
function openHome({ source, signal, isArriving }) {
  const filters = buildRunFilters(), list = buildRunTable(), pager = buildRunPager(), picks = buildPickBar();
  const empty = el("p#no-runs.soft");
  const card = el("section.card", {}, picks.node, list.node, empty, pager.node);
  const node = el("div#home.sheet", {}, el("h1", {}, "Runs"), filters.node, card);
  const arrival = watchArrival(isArriving, signal);
  let page, asked;

  // A server that has just started has yet to read every run, so the latest are shown first, without any totals.
  async function preview(query, isCurrent) {
    const { items } = await source.runs({ ...query, latest: RUNS_PER_PAGE });
    if (!isCurrent() || items.length < RUNS_PER_PAGE) return;
    [page, asked] = [{ items, total: 0, counts: null }, JSON.stringify(query)];
    show();
  }

  async function load(isCurrent) {
    const query = runQuery(address());
    if (!page && isDefaultQuery(query)) await preview(query, isCurrent);
    const answer = await source.runs(query);
    if (arrival.isOpen(answer.counts) && answer.counts.live === 1) {
      const [live] = (await source.runs({ state: "live" })).items;
      if (live && isCurrent()) return go({ run: live.run });
    }
    const isHeld = asked === JSON.stringify(query) && list.wouldMove(answer.items);
    const kept = isHeld ? (await source.runs({ run: list.ids(), limit: RUNS_PER_PAGE })).items : null;
    if (!isCurrent()) return;
    const last = Math.max(1, Math.ceil(answer.total / RUNS_PER_PAGE));
    if (!isHeld && pageNumber(address()) > last) return go({ page: last > 1 ? last : null }, { replace: true });
    [page, asked] = [{ ...answer, kept }, JSON.stringify(query)];
    show();
  }

  function show() {
    if (!page) return;
    const now = address();
    if (page.counts?.all === 0 && !page.kept) return fill($("view"), noRunsYet());
    if (!node.isConnected) fill($("view"), node);
    if (page.kept) list.keep(page.kept);
    else list.show(page.items);
    for (const part of [filters, list, pager, picks]) part.draw(now, page);
    fill(empty, list.ids().length ? "" : "No run matches.");
  }

  const refresh = keepLoading(load, signal, 2000);
  const update = whenChanged(refresh);
  for (const type of ["pointerleave", "focusout"]) list.node.addEventListener(type, () => page?.kept && refresh());
  document.title = "Runs · Evolve";
  fill($("view"), notice("Loading"));
  return () => {
    show();
    update(runQuery(address()));
  };
}

function noRunsYet() {
  const command = el("code", {}, "python main.py --evolve");
  return notice("No runs yet", el("p", {}, "Start one with ", command, ".\nIt will show here by itself."));
}

// A newcomer is taken to the only live run, but not once they have begun to use the list.
function watchArrival(isArriving, signal) {
  let until = isArriving ? Infinity : 0;
  for (const type of ["pointerdown", "keydown", "wheel"]) addEventListener(type, () => (until = 0), { signal });
  return {
    isOpen(counts) {
      if (counts.all) until = Math.min(until, performance.now() + ARRIVAL_MILLISECONDS);
      return performance.now() < until;
    },
  };
}

const pageNumber = (now) => Math.min(1e6, Math.max(1, parseInt(now.get("page")) || 1));
const runGroup = (now) => (Object.hasOwn(RUN_GROUPS, now.get("state")) ? now.get("state") : "all");
const idsIn = (text) => [...new Set((text ?? "").split(",").filter(Boolean))];
const isDefaultQuery = (query) => JSON.stringify(query) === JSON.stringify(runQuery(new URLSearchParams()));

function runQuery(now) {
  return {
    ...runOrder(now),
    state: runGroup(now) === "all" ? null : runGroup(now),
    search: now.get("search")?.slice(0, 200),
    offset: (pageNumber(now) - 1) * RUNS_PER_PAGE,
    limit: RUNS_PER_PAGE,
  };
}

function buildRunFilters() {
  const choose = (group) => () => go({ state: group === "all" ? null : group, page: null });
  const buttons = Object.keys(RUN_GROUPS).map((value) => el("button", { value, hidden: true, onclick: choose(value) }));
  const placeholder = "Search goals, targets and ids";
  const search = el("input#run-search", { type: "search", maxLength: 200, ariaLabel: "Search the runs", placeholder });
  search.oninput = () => go({ search: search.value, page: null }, { replace: address().has("search") });

  function draw(now, { counts }) {
    for (const button of counts ? buttons : []) {
      button.ariaPressed = button.value === runGroup(now);
      button.hidden &&= !counts[button.value] && button.value !== runGroup(now); // Once shown, it keeps its place.
      button.textContent = `${RUN_GROUPS[button.value]} ${count(counts[button.value] ?? 0)}`;
    }
    search.value = now.get("search") ?? "";
  }

  const groups = el("div.choices", { role: "group", ariaLabel: "Show" }, buttons);
  return { node: el("div.run-filters", {}, groups, search), draw };
}

function buildRunPager() {
  const turn = (step) => () => {
    const number = pageNumber(address()) + step;
    go({ page: number > 1 ? number : null });
  };
  const back = el("button", { onclick: turn(-1) }, "Previous"), on = el("button", { onclick: turn(1) }, "Next");
  const range = el("span#run-range.soft.gap");
  const node = el("nav.actions.run-pager", { ariaLabel: "Pages" }, range, back, on);

  function draw(now, { items, total }) {
    const first = (pageNumber(now) - 1) * RUNS_PER_PAGE;
    node.hidden = total <= RUNS_PER_PAGE;
    fill(range, `${count(first + 1)} to ${count(first + items.length)} of ${count(total)}`);
    [back.disabled, on.disabled] = [first === 0, first + RUNS_PER_PAGE >= total];
  }

  return { node, draw };
}

function buildPickBar() {
  const compare = el("button.primary", { onclick: () => go({ compare: address().get("pick") }) }, "Compare");
  const clear = el("button", { onclick: () => go({ pick: null }, { replace: true }) }, "Clear");
  const note = el("span#pick-note.soft.gap", { role: "status" });

  function draw(now, { kept }) {
    const picked = idsIn(now.get("pick")).length;
    const chosen = picked < MOST_COMPARED ? `${picked} chosen.` : `${picked} chosen, which is the most.`;
    const text = picked ? chosen : "Choose runs to compare them.";
    note.textContent = kept ? "The order has changed. Leave the table to see it." : text;
    [compare.disabled, clear.hidden] = [picked < 2, !picked];
  }

  return { node: el("div.run-picks", {}, note, clear, compare), draw };
}
