// Guidance, questions and their answers, and the run's alerts, in order of time.

const SAID = { guide: "Guidance", pause: "Paused", continue: "Continued", stop: "Told to stop", alert: "Alert" };

addPart("side", 30, (run) => {
  const log = el("div#messages.messages", { role: "log", tabIndex: 0, ariaLabel: "Messages" });
  const placeholder = "Guide the search, or end with ? to ask: why is this one better?";
  const ariaLabel = "Guidance or a question";
  const words = el("textarea#words", { rows: 2, maxLength: 4000, required: true, ariaLabel, placeholder });
  const status = el("span#say-note.soft.gap", { role: "status" });
  const ask = el("button#ask", {}, "Ask"), guide = el("button#guide.primary", {}, "Guide");
  const form = el("form#say", { hidden: !run.mayWrite }, words, el("span.actions", {}, status, ask, guide));

  form.onsubmit = async (event) => {
    event.preventDefault();
    const text = words.value, isQuestion = event.submitter === ask;
    if (words.readOnly) return;
    words.readOnly = true;
    fill(status, isQuestion ? "The model is answering…" : "Sending…");
    try {
      const programs = [run.shown, run.compared].filter((number) => number !== null);
      const path = `runs/${run.id}/${isQuestion ? "questions" : "guidance"}`;
      const { note = "" } = await run.source.json(path, isQuestion ? { text, programs } : { text });
      words.value = "";
      fill(status, note);
    } catch (error) {
      fill(status, el("span.pill.failed", {}, "Not sent"), ` ${error.message}`);
    }
    words.readOnly = false;
  };

  words.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit(/[?？]\s*$/.test(words.value) || guide.disabled ? ask : guide);
  };

  const update = whenChanged((...data) => showConversation(log, ...data));

  function draw({ result, overview, conversation }) {
    guide.disabled = result.status !== "running" && !result.awaits_review;
    update(overview.messages, conversation, run.mayWrite);
  }

  return { node: el("section#conversation.card", {}, heading("Conversation"), log, form), draw };
});

function showConversation(log, messages, answers, mayWrite) {
  const bubble = (time, label, text, tone = "") =>
    el(`div.message.${tone}`, {}, el("small", {}, [...label, new Date(1000 * time).toLocaleTimeString()].filter(Boolean).join(" · ")), text);
  const said = [
    ...messages.map(({ time, kind, text, by }) => [time, bubble(time, [SAID[kind], by], text, kind === "alert" ? kind : "")]),
    ...answers.map(({ time, by, question, answer, model, usage }) => [
      time,
      [bubble(time, ["Question", by], question), bubble(time, [`Answer by ${model}`, `cost ${dollars(usage.cost_usd, usage.estimated)}`], answer, "good")],
    ]),
  ].sort(([one], [other]) => one - other);
  const hint = mayWrite ? "Guidance goes into the run's next prompts. Questions are answered by the model, from its records." : "Nothing has been said.";
  fill(log, said.length ? said.map(([, node]) => node) : nothing(hint));
  log.scrollTop = log.scrollHeight;
}
