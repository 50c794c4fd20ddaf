// The table of a run's programs. Its order, filters and page are in the address.
//
// It lists the programs in the order that they had at the time `as_of`, and only counts those that came later.

const PAGE_OF_PROGRAMS = 15;
const METRIC_COLUMNS = 3;
const PROGRAM_STATUSES = ["ok", "failed", "timeout", "rejected", "duplicate", "pruned", "pending"];
const IDLE_PER_LISTING = 20;

// Goes to the first page of another list.
const relist = (changes, options) => go({ ...changes, page: null, as_of: null }, options);

// A link to all the programs of one failure group.
function linkToFailures(status, cause) {
  const node = linkTo({ status, cause, search: null, stage: null, page: null, as_of: null }, cause, "a.cause");
  node.addEventListener("click", ({ defaultPrevented: opensHere }) => {
    if (!opensHere) return;
    $("programs-card").focus({ preventScroll: true });
    $("programs-card").scrollIntoView({ block: "start" });
  });
  return node;
}

addPart("main", 55, (run) => {
  const [filters, pager] = [buildProgramFilters(), buildProgramPager()];
  const [rows, note] = [el("div#programs.scroll"), el("p#programs-note.soft")];
  const more = el("button#new-programs", { hidden: true, onclick: takeNew });
  const header = el("header", {}, el("h2", {}, "Programs"), more);
  const node = el("section#programs-card.card", { tabIndex: -1 }, header, filters.node, rows, note, pager.node);
  const showRows = whenChanged((...data) => fill(rows, programTable(...data)));
  let requests = 0, restsUntil = 0, timer, anchor, listed;

  function takeNew() {
    anchor = null;
    relist({}, { replace: true });
    node.focus({ preventScroll: true });
    list();
  }

  async function list() {
    const [turn, began, query] = [++requests, performance.now(), readProgramQuery(address(), run.view)];
    const key = JSON.stringify({ ...query, offset: 0, as_of: null });
    clearTimeout(timer);
    restsUntil = Infinity;
    const as_of = query.as_of ?? (anchor?.key === key ? anchor.as_of : null);
    const page = await run.source.programs(run.id, { ...query, as_of }).catch((error) => error);
    if (turn !== requests || run.signal.aborted) return;
    restsUntil = performance.now() + Math.min(10000, IDLE_PER_LISTING * (performance.now() - began));
    if (page instanceof Error) return fail(page);
    const isEmpty = !query.offset && page.items.every((program) => !program.number); // It has nothing to hold still.
    anchor = isEmpty ? null : { key, as_of: page.as_of };
    show(page, query);
    if (listed !== progressOf(run.view)) listSoon();
  }

  function fail(error) {
    fill(note, withCodeSpans(`The programs cannot be listed. ${error.message}`));
    if (!error.status) timer = setTimeout(list, 3000);
  }

  function show(page, query) {
    const { account, outcomes, result } = run.view;
    const columns = [...new Set([...Object.keys(result.objectives), result.primary_metric, ...page.metrics])];
    const room = METRIC_COLUMNS - (isWholeProgram(result) ? 1 : 0); // Its stages have long names.
    const usual = page.items.some(hasScores) ? columns.slice(0, room) : [];
    const shown = [...new Set([...usual, query.sort].filter(Boolean))];
    const own = { run: account.run, name: isWholeProgram(result) ? "whole program" : "the plan" };
    showRows(page.items, shown, query, { own, outcomes, result: listedPartsOf(result) });
    filters.offerMetrics(columns.length > Math.max(1, usual.length) ? columns : [], query.sort);
    pager.show(page, query.offset);
    more.hidden = !page.new;
    fill(more, counted(page.new, "new program"));
    fill(note, withCodeSpans(describeList(page, run.view)));
  }

  // What changes when the list may have. Asking again for each change would slow a run on the same machine.
  const progressOf = ({ result, outcomes, account }) => JSON.stringify([result.counts, outcomes, account.state]);

  function listSoon() {
    if (restsUntil === Infinity) return;
    listed = progressOf(run.view);
    clearTimeout(timer);
    timer = setTimeout(list, restsUntil - performance.now());
  }

  const listIfAsked = whenChanged(() => {
    listed = progressOf(run.view);
    list();
  });

  function draw(view, address) {
    const query = readProgramQuery(address, view);
    filters.draw(query, view.result.stages ?? []);
    listIfAsked(query);
    if (listed !== progressOf(view)) listSoon();
  }

  run.signal.addEventListener("abort", () => clearTimeout(timer));
  return { node, draw };
});

const listedPartsOf = ({ objectives, stages = [] }) => ({
  objectives,
  stages: stages.map(({ name, runs }) => ({ name, runs })),
});

// Returns the parameters of `GET /api/runs/ID/programs` that the address stands for.
function readProgramQuery(address, { result }) {
  const [sort, order, status] = ["sort", "order", "status"].map((key) => address.get(key));
  const isDescending = order ? order === "desc" : startsDescending(sort, result);
  return {
    sort,
    [sort ? "highest_first" : "newest_first"]: isDescending,
    status: PROGRAM_STATUSES.includes(status) ? status : null,
    text: address.get("search") ?? "",
    cause: address.get("cause"),
    with_stages: result.stages?.length > 0,
    stage: address.get("stage"),
    as_of: /^\d{1,12}(\.\d+)?$/.test(address.get("as_of")) ? Number(address.get("as_of")) : null,
    offset: PAGE_OF_PROGRAMS * (readPageNumber(address) - 1),
    limit: PAGE_OF_PROGRAMS,
  };
}

const readPageNumber = (address) => (/^[1-9]\d{0,6}$/.test(address.get("page")) ? Number(address.get("page")) : 1);

// The newest or the best programs come first.
const startsDescending = (sort, { objectives }) => objectives[sort] !== "minimize";

function buildProgramFilters() {
  const option = (value, text = value) => el("option", { value }, text);
  const choice = (ariaLabel, key, more) =>
    el("select", { ariaLabel, onchange: ({ target }) => relist({ [key]: target.value, ...more }) });
  const [status, stage] = [choice("Status", "status", { cause: null }), choice("Stage", "stage")];
  const sort = choice("Sort by", "sort", { order: null });
  const search = el("input", { type: "search", ariaLabel: "Search ideas and errors", maxLength: 200 });
  const cause = el("button#cause-filter", { onclick: () => relist({ cause: null, status: null }) });
  const offer = (select, first) => whenChanged((values, word = "") => {
    select.hidden = !values.length;
    fill(select, option("", first), values.map((value) => option(value, word + value)));
  });
  const [offerStages, offerSorts] = [offer(stage, "All stages"), offer(sort, "By number")];
  const takeText = whenChanged((text) => (search.value = text));
  let timer;
  offer(status, "Any status")(PROGRAM_STATUSES);
  sort.hidden = true;
  search.placeholder = search.ariaLabel;
  search.oninput = () => {
    const apply = () => search.isConnected && relist({ search: search.value }, { replace: address().has("search") });
    clearTimeout(timer);
    timer = setTimeout(apply, 250);
  };

  function draw(query, stages) {
    offerStages(stages.map((each) => each.name));
    takeText(query.text);
    [status.value, stage.value] = [query.status ?? "", query.stage ?? ""];
    Object.assign(cause, { hidden: !query.cause, ariaLabel: `Remove the filter ${query.cause}` });
    cause.textContent = `✕ ${query.cause}`;
  }

  function offerMetrics(metrics, chosen) {
    offerSorts(metrics, "By ");
    sort.value = chosen ?? "";
  }

  return { node: el("div.program-filters", {}, search, status, stage, sort, cause), draw, offerMetrics };
}

function buildProgramPager() {
  const [previous, next] = ["Previous", "Next"].map((text) => el("button", {}, text));
  const place = el("span#programs-place.soft.gap", { role: "status" });
  const showPlace = whenChanged((text) => fill(place, text));

  function show({ items, total, as_of }, offset) {
    const last = Math.max(1, Math.ceil(total / PAGE_OF_PROGRAMS));
    for (const [button, step] of [[previous, -1], [next, 1]]) {
      // The address may be ahead of the rows.
      const wanted = () => Math.min(last + 1, readPageNumber(address())) + step;
      const exists = () => wanted() >= 1 && wanted() <= last;
      button.ariaDisabled = !exists(); // A disabled button would lose the keyboard focus.
      button.onclick = () => exists() && go({ page: wanted() > 1 ? wanted() : null, as_of: as_of || null });
    }
    const range = `${count(offset + 1)}–${count(offset + items.length)} of ${count(total)}`;
    showPlace(items.length ? range : total ? "This page is past the end of the list." : "No program matches.");
  }

  return { node: el("div.actions.program-pager", {}, place, previous, next), show };
}

function describeList({ items, left_out }, { account, result }) {
  const scores = isSpeedup(account) ? "Speed-ups" : "Scores";
  return [
    items.some(hasScores) && `${scores} are the search's, and not the verdict's.`,
    isWholeProgram(result) && "Those of a stage are for its function alone.",
    left_out > 0 && `This report leaves out ${count(left_out)} programs. \`evolve serve\` lists them all.`,
  ].filter(Boolean).join(" ");
}

function programTable(programs, metrics, query, view) {
  if (!programs.length) return null;
  const { stages } = view.result;
  const formats = metrics.map((name) => figuresFor(programs.map((program) => metricOf(program, name))));
  const row = (program) => {
    const run = runOf(program.id), isOwn = run === view.own.run;
    const stage = stageOf(run, stages)?.name;
    return el(
      "tr",
      {},
      el("td", {}, isOwn ? link(program.number) : linkToProgram(program.id)),
      stages.length > 0 && el("td.program-stage", { title: stage ?? "" }, stage ?? el("span.soft", {}, view.own.name)),
      el("td", {}, isOwn ? statusPill(view, program) : pill(program.status)),
      metrics.map((name, place) => el("td.right", {}, formats[place](metricOf(program, name)))),
      el("td.program-words", {}, summarizeProgram(program)),
    );
  };
  const plain = (text) => el("th", { scope: "col" }, text);
  const sorting = (metric) => sortingHeading(metric, query, view.result);
  const heads = [sorting(null), stages.length > 0 && plain("Stage"), plain("Status"), metrics.map(sorting)];
  const head = el("thead", {}, el("tr", {}, heads, plain("Idea or error")));
  return el("table", {}, head, el("tbody", {}, programs.map(row)));
}

// Without a metric, it sorts by number.
function sortingHeading(metric, query, result) {
  const isSorted = query.sort === metric, isDescending = query.highest_first ?? query.newest_first;
  const turnsBack = isSorted && isDescending === startsDescending(metric, result);
  const onclick = () => relist({ sort: metric, order: turnsBack ? (isDescending ? "asc" : "desc") : null });
  const ariaSort = isSorted ? (isDescending ? "descending" : "ascending") : null;
  return el(metric ? "th.right" : "th", { scope: "col", ariaSort }, el("button", { onclick }, metric ?? "Program"));
}

function summarizeProgram({ number, idea, cause }) {
  const text = idea.slice(0, 300) || (number ? "" : "The original");
  return [text && el("div", { title: text }, text), cause && el("div.soft", { title: cause }, cause)].filter(Boolean);
}

const runOf = (id) => id.slice(0, id.lastIndexOf("."));
const stageOf = (run, stages) => stages.find(({ runs }) => runs.includes(run));
const hasScores = ({ metrics }) => Object.keys(metrics).length > 0;
const metricOf = ({ metrics }, name) => ownValue(metrics, name) ?? null;
const linkToProgram = (id) => linkTo({ run: runOf(id), program: numberOf(id) }, `#${numberOf(id)}`, "a.link");
