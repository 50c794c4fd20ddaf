// Guidance, questions and their answers, and the run's alerts, in order of time.

const MESSAGE_LABELS = { guide: "Guidance", pause: "Pause", continue: "Continue", stop: "Stop", alert: "Alert" };
const LONGEST_MESSAGE = 4000, LONGEST_UNFOLDED = 400, FOLDED_START = 120;

addPart("side", 30, (run) => {
  const log = el("div#messages.messages", { role: "log", tabIndex: 0, ariaLabel: "Messages" });
  const update = whenChanged((...data) => showConversation(log, ...data));
  const form = buildMessageForm(run);
  const node = el("section#conversation.card", {}, heading("Conversation"), log, form.node);

  function draw(view) {
    const warnings = listWarnings(view);
    const isInHead = ({ kind, text }) => kind === "alert" && warnings.some((warning) => warning.startsWith(text));
    update(listMessages(view).filter((message) => !isInHead(message)), view.conversation ?? []);
    form.draw(view);
    node.hidden = form.node.hidden && log.hidden;
  }

  return { node, draw, drawsTasks: true };
});

// A report has no `steering`, and shows what the run recorded.
function listMessages({ overview, steering }) {
  const recorded = overview?.messages ?? [];
  const messages = steering ? [...steering.messages, ...recorded.filter(({ kind }) => kind === "alert")] : recorded;
  return messages.filter((message, place) => !isSameStop(message, messages[place - 1]));
}

// Cancelling a task, or stopping at once, is stored as two stops.
const isSameStop = (one, before) => one.kind === "stop" && before?.kind === "stop" && one.time - before.time < 1;

function showConversation(log, messages, answers) {
  const entries = [
    ...messages.map((message) => [message.time, buildMessage(message)]),
    ...answers.map((answer) => [answer.time, buildAnswer(answer)]),
  ];
  log.hidden = !entries.length;
  fill(log, entries.sort(([one], [other]) => one - other).map(([, node]) => node));
  requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
}

function buildMessage({ time, kind, text, by, fate }) {
  const labels = [MESSAGE_LABELS[kind], by, fate], tone = kind === "alert" || fate ? "alert" : "";
  if (!text) return buildBubble(time, labels, null, `${tone}.brief`);
  if (kind === "alert") return buildBubble(time, labels, withCodeSpans(text), tone);
  return buildBubble(time, labels, kind === "continue" ? `From ${text.replaceAll(" ", ", ")}` : fold(text), tone);
}

function fold(text) {
  if (text.length <= LONGEST_UNFOLDED) return text;
  return el("details", {}, el("summary", {}, `${text.slice(0, FOLDED_START)}…`), text);
}

function buildAnswer({ time, by, question, answer, model, usage }) {
  const cost = `cost ${dollars(usage.cost_usd, usage.estimated)}`;
  const asked = buildBubble(time, ["Question", by], fold(question));
  return [asked, buildBubble(time, [`Answer by ${model}`, cost], answer, "good")];
}

function buildBubble(time, labels, text, tone = "") {
  const label = [...labels, new Date(1000 * time).toLocaleTimeString()].filter(Boolean).join(" · ");
  return el(`div.message.${tone}`, {}, el("small", {}, label), text);
}

// A draft is kept for its own run, through a visit to another run and through a reload.
function keepDraft(run, words) {
  const key = `draft ${run.view.account.run}`;
  words.value = sessionStorage.getItem(key) ?? "";
  words.addEventListener("input", () => sessionStorage.setItem(key, words.value));
  return function discard() {
    if (sessionStorage.getItem(key) === words.value) sessionStorage.removeItem(key);
    words.value = "";
  };
}

// Enter only ever sends guidance. A question costs money, so it is sent by its own button alone.
function buildMessageForm(run) {
  const words = el("textarea#words", { rows: 2, ariaLabel: "Guidance or a question" });
  const status = el("p#say-note.soft", { role: "status" });
  const ask = el("button#ask", { type: "button", onclick: sendQuestion }, "Ask (costs a request)");
  const guide = el("button#guide.primary", { type: "button", onclick: sendGuidance }, "Guide");
  const node = el("div#say", { hidden: !run.mayWrite }, words, el("div.actions", {}, ask, guide), status);
  const discardDraft = run.mayWrite && keepDraft(run, words);
  const errors = followSteeringErrors(() => words.readOnly || fill(status));

  function sendGuidance() {
    const { refusal } = run.view.steering;
    return refusal ? fail(new Refusal(409, refusal)) : send("guidance", {}, "Sending…");
  }

  function sendQuestion() {
    const programs = [run.shown, run.compared].filter((number) => number !== null);
    return send("questions", { programs }, "The model is answering…");
  }

  async function send(route, body, meanwhile) {
    if (words.readOnly) return;
    if (!words.value.trim()) return fill(status, "Type something first.");
    words.readOnly = true;
    fill(status, meanwhile);
    try {
      const { note = "" } = await run.source.json(`runs/${run.id}/${route}`, { text: words.value, ...body });
      discardDraft();
      fill(status, withCodeSpans(note));
    } catch (error) {
      fail(error, route === "questions" ? "Not answered" : undefined);
    }
    words.readOnly = false;
  }

  function fail(error, outcome = "Not sent") {
    fill(status, el("span.pill.failed", {}, outcome), " ", withCodeSpans(whyNot(error)));
    errors.note(error);
  }

  words.oninput = () => {
    const excess = [...words.value.trim()].length - LONGEST_MESSAGE;
    fill(status, excess > 0 && `A message may have ${count(LONGEST_MESSAGE)} characters. Remove ${count(excess)}.`);
  };
  words.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!words.readOnly) sendGuidance();
  };

  function draw(view) {
    errors.draw(view);
    guide.disabled = Boolean(view.steering?.refusal);
    ask.disabled = !view.result;
    const guided = view.steering?.is_plan ? "the plan's" : "the";
    words.placeholder = guide.disabled
      ? "Ask about this run: why is this program better?"
      : `Guide ${guided} next prompts with Enter, or write a question and press Ask.`;
    node.hidden = !run.mayWrite || (guide.disabled && ask.disabled && !words.value);
  }

  return { node, draw };
}
