// Signing in, the theme, and which view the address leads to.

const session = { source: null, role: null, isArriving: false };
let starts = 0;
let current = { name: null, draw() {}, closer: new AbortController() };

// Closes the present view. `open` gets the session and a signal, and returns the function that draws the new one.
function openView(name, open) {
  current.closer.abort();
  for (const cause of [...problems.keys()]) setProblem(cause, null);
  for (const chart of Object.values(Chart.instances)) chart.destroy();
  for (const id of ["bar-start", "bar-end", "view"]) fill($(id));
  document.title = "Evolve";
  current = { name, draw() {}, closer: new AbortController() };
  current.draw = open({ ...session, signal: current.closer.signal }) ?? current.draw;
}

const showNotice = (title, ...more) => openView(null, () => fill($("view"), notice(title, ...more)));

function route() {
  const given = address();
  if (given.has("token") || given.has("code")) return start();
  if (!session.role) return;
  const [name, open] = findView(given);
  if (name !== current.name) {
    const isFirst = current.name === null;
    openView(name, open);
    session.isArriving = false;
    $("all-runs").hidden = name === "home" || !session.source.isLive;
    if (!isFirst) $("view").focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  current.draw();
}

function findView(given) {
  const source = session.source.byRun?.get(given.get("run")) ?? session.source;
  const run = source.isLive ? given.get("run") : source.view.run;
  const compared = idsIn(given.get("compare"));
  if (given.has("run") && !source.holds(given.get("run"))) return ["left out", showLeftOut];
  if (run) return [`run ${run}`, (context) => openRun({ ...context, source }, run)];
  if (compared.length) return [`compare ${compared}`, (context) => openComparison(context, compared)];
  return ["home", openHome];
}

function showLeftOut({ source }) {
  const back = linkTo({ run: source.view.run }, `Back to run ${source.view.run}`);
  fill($("view"), notice("This report leaves out that run", nothing("`evolve serve` shows it."), el("p", {}, back)));
}

function askForToken(reason) {
  const input = el("input", { type: "password", ariaLabel: "Token", placeholder: "Token", required: true });
  const code = (text) => el("code", {}, text), create = code("evolve token create");
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.token = input.value.replace(/[^!-~]/g, "");
    start();
  };
  session.role = null;
  $("all-runs").hidden = true;
  showNotice(
    "This page needs a token",
    el("p", {}, sessionStorage.token ? reason : ""),
    el("p", {}, "Open the link that ", code("evolve serve"), " printed,\nor paste a token from ", create, "."),
    el("form", { onsubmit, autocomplete: "off" }, input, " ", el("button.primary", {}, "Open")),
  );
  input.focus();
}

// Moves a token or a one-time code out of the address, and leaves the rest of it.
async function takeToken() {
  const given = address();
  if (!given.has("token") && !given.has("code")) return;
  sessionStorage.token = (given.get("token") ?? given.get("code")).replace(/[^!-~]/g, "");
  history.replaceState(null, "", href({ token: null, code: null }));
  session.isArriving = !address().size;
  if (given.has("code")) sessionStorage.token = (await session.source.json("session", {})).token;
}

// A link that is opened in a new tab has no token, so it asks this server's other tabs for theirs.
function shareTokenBetweenTabs() {
  const tabs = new BroadcastChannel("token");
  tabs.onmessage = ({ data }) => {
    if (data.wantsToken && session.role) tabs.postMessage({ token: sessionStorage.token });
    if (!data.token || sessionStorage.token) return;
    sessionStorage.token = data.token;
    start();
  };
  if (!sessionStorage.token && !location.hash.match(/\b(token|code)=/)) tabs.postMessage({ wantsToken: true });
}

async function start() {
  const packed = $("data").textContent, turn = ++starts;
  session.role = null;
  showNotice("Loading");
  try {
    const onRefusedToken = (reason) => turn === starts && askForToken(reason);
    session.source = packed ? await Report.unpack(packed) : new Server(onRefusedToken);
    await takeToken();
    const role = await session.source.role();
    if (turn === starts) session.role = role;
  } catch (error) {
    if (error.status === 401 || turn !== starts) return;
    showNotice("The page cannot be shown", nothing(error.message));
    if (!packed) setTimeout(() => turn === starts && start(), 3000);
  }
  route();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  $("theme").textContent = theme === "dark" ? "Light" : "Dark";
  $("theme").ariaLabel = `Use the ${$("theme").textContent.toLowerCase()} theme`;
  current.draw();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => setTheme(localStorage.theme ?? (prefersDark.matches ? "dark" : "light"));
prefersDark.onchange();
$("theme").onclick = () => {
  localStorage.theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  setTheme(localStorage.theme);
};
document.onvisibilitychange = () => document.hidden || current.draw();
window.onhashchange = route;
if (!$("data").textContent) shareTokenBetweenTabs();
start();
