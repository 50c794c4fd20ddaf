// The table of runs on the home page. Its rows keep their places while the pointer or the keyboard is in it.

// Each column has the field that sorts it, its heading, and whether its first sort is descending.
const RUN_COLUMNS = [
  ["title", "Run", false],
  ["state", "State", false],
  ["started", "Started", true],
  ["original", "Original", true],
  ["best", "Best", true],
  ["candidates", "Candidates", true],
  ["cost_usd", "Cost", true],
  ["why", "Why it stopped or waits", false],
];

function runOrder(now) {
  const given = now.get("sort") ?? "", sort = given.replace(/^-/, "");
  const isKnown = RUN_COLUMNS.some(([field]) => field === sort);
  return isKnown ? { sort, descending: given.startsWith("-") } : { sort: "started", descending: true };
}

function buildRunTable() {
  const heads = RUN_COLUMNS.map(buildRunHeading), body = el("tbody");
  const head = el("thead", {}, el("tr", {}, el("th.of-pick", {}, el("span.unseen", {}, "Compare")), heads));
  const node = el("table#runs.run-table", { ariaLabel: "Runs" }, head, body);
  let rows = new Map();
  const ids = () => [...rows.keys()];
  const isSame = (accounts) => accounts.map(({ run }) => run).join() === ids().join();

  function show(accounts) {
    if (!isSame(accounts)) {
      rows = new Map(accounts.map(({ run }) => [run, rows.get(run) ?? buildRunRow(run)]));
      body.replaceChildren(...[...rows.values()].map((row) => row.node));
    }
    keep(accounts);
  }

  function keep(accounts) {
    for (const [id, row] of rows) {
      const account = accounts.find(({ run }) => run === id);
      row.show(account, account && scoresBeside(account, accounts));
    }
  }

  function draw(now) {
    const { sort, descending } = runOrder(now), picked = idsIn(now.get("pick"));
    const order = descending ? "descending" : "ascending";
    heads.forEach((cell, place) => (cell.ariaSort = RUN_COLUMNS[place][0] === sort ? order : null));
    for (const [id, { box }] of rows) {
      box.checked = picked.includes(id);
      box.disabled = !box.checked && picked.length >= MOST_COMPARED;
    }
  }

  const wouldMove = (accounts) => !isSame(accounts) && body.matches(":hover, :has(:focus-visible)");
  return { node, ids, show, keep, draw, wouldMove };
}

function buildRunHeading([field, name, startsDescending]) {
  const onclick = () => {
    const now = runOrder(address()), descending = now.sort === field ? !now.descending : startsDescending;
    go({ sort: `${descending ? "-" : ""}${field}`, page: null });
  };
  return el(`th.of-${field}`, { scope: "col" }, el("button", { onclick }, name));
}

function buildRunRow(id) {
  const box = el("input", { type: "checkbox", ariaLabel: `Compare run ${id}` });
  box.onchange = () => {
    const others = idsIn(address().get("pick")).filter((each) => each !== id);
    go({ pick: (box.checked ? [...others, id] : others).join() }, { replace: true });
  };
  const cells = Object.fromEntries(RUN_COLUMNS.map((column) => [column[0], runCell(column)]));
  const title = linkTo({ run: id }, "", "a.line"), about = el("small.line");
  cells.title.append(title, about);

  const show = whenChanged((account, scores) => {
    if (!account) return fill(cells.state, pill("deleted"));
    title.textContent = title.title = account.title || account.script;
    about.textContent = about.title = `${id} · ${account.targets.join(", ") || account.script}`;
    for (const [field, content] of Object.entries(describeRun(account, scores))) fill(cells[field], content);
  });
  return { node: el("tr", {}, el("td.of-pick", {}, box), Object.values(cells)), box, show };
}

// On a narrow screen a row is stacked, and a cell then shows its column's name.
function runCell([field, name], content) {
  const cell = el(`td.of-${field}`, {}, content);
  cell.dataset.name = name;
  return cell;
}

// The cells that the home page and the comparison show of a run. `together` has the scores to tell apart.
function describeRun(account, together) {
  const { metric, direction, original, best } = account;
  const format = figuresFor(together), isRatio = isSpeedup(account) && original !== null && best !== null;
  const [before, after] = isRatio ? ["1×", best === original ? "1×" : timesFaster(best)] : [original, best].map(format);
  const under = (text) => el("small.line", { title: text }, text);
  const why = account.error?.split("\n")[0] || account.why;
  const score = (text, tone = "") => el(`span.line.${tone}`, { title: text }, text);
  return {
    state: statePill(account),
    started: [startOf(account), under(tookOf(account))],
    original: [score(before), under(metric && `${metric} ${direction === "minimize" ? "↓" : "↑"}`)],
    best: [score(after, account.improved ? "won" : ""), under(originOfBest(account))],
    candidates: [count(account.candidates), under(account.failed ? `${count(account.failed)} failed` : "")],
    cost_usd: [dollars(account.cost_usd), under(account.tokens ? `${count(account.tokens)} tokens` : "")],
    why: el("span.two-lines", { title: why }, withCodeSpans(why)),
  };
}

const scoresBeside = ({ metric }, accounts) =>
  accounts.filter((each) => each.metric === metric).flatMap(({ original, best }) => [original, best]);
const tookOf = ({ seconds, is_live }) => (!seconds ? "" : is_live ? `${duration(seconds)} so far` : duration(seconds));

function originOfBest({ improved, metric, gain_metric, objectives, original, best }) {
  if (!improved) return best === null ? "" : best === original ? "the original" : "not confirmed";
  const further = gain_metric !== metric && objectives.find((each) => each.metric === gain_metric);
  if (!further) return "confirmed";
  const scores = [further.original, further.best];
  return `${gain_metric} ${scores.map(figuresFor(scores)).join(" → ")}`;
}

const [DAY_AND_TIME, DAY_AND_YEAR] = [{ hour: "numeric", minute: "2-digit" }, { year: "numeric" }].map(
  (rest) => new Intl.DateTimeFormat([], { month: "short", day: "numeric", ...rest }),
);

function startOf(account) {
  const date = new Date(1000 * account.started), isThisYear = date.getFullYear() === new Date().getFullYear();
  return (isThisYear ? DAY_AND_TIME : DAY_AND_YEAR).format(date);
}
