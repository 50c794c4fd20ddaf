// Where the page gets its data: a server, or the report that it is part of.

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const explainFailure = (error) => error.status ? error.message : "The server does not answer. The page keeps trying.";
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// A list gives its key several times, and a key without a value is left out.
function queryOf(values) {
  const pairs = Object.entries(values).flatMap(([key, value]) => [value ?? []].flat().map((each) => [key, each]));
  return new URLSearchParams(pairs);
}

// Returns a function that calls `load` now, and again after each pause until `signal` aborts. A failure is shown until
// a load succeeds. `load` is given a function that says whether its answer is still wanted.
function keepLoading(load, signal, pause) {
  let loads = 0, timer;
  return async function refresh() {
    clearTimeout(timer);
    const turn = ++loads, isCurrent = () => turn === loads && !signal.aborted;
    if (signal.aborted) return;
    const isUnwatched = document.hidden && turn > 1;
    const error = isUnwatched ? null : await load(isCurrent).then(() => null, (error) => error);
    if (!isCurrent()) return;
    const isBug = error && !(error instanceof Refusal);
    if (isBug) reportError(error);
    setProblem("connection", isBug ? "The page could not be brought up to date." : error && explainFailure(error));
    timer = setTimeout(refresh, pause);
  };
}

class Server {
  isLive = true;

  constructor(onRefusedToken) {
    this.onRefusedToken = onRefusedToken;
  }

  async request(path, body, signal) {
    const headers = { Authorization: `Bearer ${sessionStorage.token ?? ""}`, "Content-Type": "application/json" };
    const method = body ? "POST" : "GET";
    const response = await fetch(`api/${path}`, { method, headers, signal, body: JSON.stringify(body) }).catch(() => {
      throw new Refusal(0, "The server does not answer. Is `evolve serve` still running?");
    });
    if (response.ok) return response;
    const said = await response.json().catch(() => ({}));
    if (response.status === 401) this.onRefusedToken(said.detail);
    throw new Refusal(response.status, said.detail ?? `The server answered ${response.status}.`);
  }

  json = async (path, body) => (await this.request(path, body)).json();
  holds = () => true;
  role = async () => (await this.json("me")).role;
  runs = (query) => this.json(`runs?${queryOf(query)}`);
  comparison = (run) => this.json(`comparison?${queryOf({ run })}`);
  program = (run, number) => this.json(`runs/${run}/programs/${number}`);
  programs = (run, query) => this.json(`runs/${run}/programs?${queryOf(query)}`);

  // EventSource cannot send a token, so the stream is read by hand.
  async watch(run, show, signal) {
    const response = await this.request(`runs/${run}/watch`, undefined, signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
      const events = (rest + chunk.value).split("\n\n");
      rest = events.pop();
      const latest = events.findLast((event) => event.startsWith("data: "));
      if (latest) show(JSON.parse(latest.slice(6)));
    }
  }
}

class Report {
  isLive = false;

  // A plan's report holds its stages too, each as a report of its own.
  static async unpack(text) {
    const reports = await Promise.all(text.split(" ").map(Report.unpackRun));
    const byRun = new Map(reports.map((report) => [report.view.run, report]));
    for (const report of reports) report.byRun = byRun;
    return reports[0];
  }

  static async unpackRun(text) {
    const bytes = (base64) => new Blob([Uint8Array.from(atob(base64), (character) => character.charCodeAt(0))]);
    const lines = await new Response(bytes(text).stream().pipeThrough(new DecompressionStream("gzip"))).text();
    const [{ view }, ...programs] = lines.trimEnd().split("\n").map((line) => JSON.parse(line));
    const paragraphs = [];
    for (const exchange of programs.flatMap((program) => program.exchanges)) {
      const whole = (part) => (typeof part === "number" ? paragraphs[part] : paragraphs[paragraphs.push(part) - 1]);
      exchange.prompt = exchange.prompt.map(whole).join("\n\n");
    }
    programs.sort((one, other) => other.number - one.number);
    return Object.assign(new Report(), { view, all: programs });
  }

  role = async () => "viewer";
  holds = (run) => this.byRun.has(run);
  programs = async (run, query) => queryReport(this, query);

  async program(run, number) {
    const found = this.all.find((program) => program.number === number);
    if (found) return found;
    const isWhole = this.all.length === this.view.report.programs;
    const leftOut = `This report leaves out program ${number}. \`evolve serve\` shows them all.`;
    throw new Refusal(404, isWhole ? `There is no program ${number}.` : leftOut);
  }

  watch(run, show) {
    show(this.view);
    return new Promise(() => {});
  }
}
