// Signing in, the theme, and which view the address leads to.

const session = { source: null, role: null };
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
  const source = session.source.byRun?.get(given.get("run")) ?? session.source;
  const run = source.isLive ? given.get("run") : source.view.run;
  const [name, open] = run ? [`run ${run}`, (context) => openRun({ ...context, source }, run)] : ["home", openHome];
  if (name !== current.name) openView(name, open);
  current.draw();
}

function askForToken(reason) {
  const input = el("input", { type: "password", ariaLabel: "Token", placeholder: "Token", required: true });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.token = input.value.replace(/[^!-~]/g, "");
    start();
  };
  session.role = null;
  showNotice(
    "This page needs a token",
    el("p", {}, sessionStorage.token ? reason : ""),
    el("p", {}, "Open the link that `evolve serve` printed, or paste one from `evolve token create`."),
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
  if (given.has("code")) sessionStorage.token = (await session.source.json("session", {})).token;
}

async function start() {
  const packed = $("data").textContent;
  session.role = null;
  showNotice("Loading");
  try {
    session.source = packed ? await Report.unpack(packed) : new Server(askForToken);
    await takeToken();
    session.role = await session.source.role();
  } catch (error) {
    if (error.status !== 401) showNotice("The page cannot be shown", el("p", {}, error.message));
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
start();
