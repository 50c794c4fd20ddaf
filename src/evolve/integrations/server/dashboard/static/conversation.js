// Guidance, questions and their answers, and the run's alerts, in order of time.

const SAID = { guide: "Guidance", pause: "Paused", continue: "Continued", stop: "Told to stop", alert: "Alert" };

function showConversation(messages, answers, mayWrite) {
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
  fill($("messages"), said.length ? said.map(([, node]) => node) : nothing(hint));
  $("messages").scrollTop = $("messages").scrollHeight;
}

$("say").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("words").value, isQuestion = event.submitter.value === "ask";
  if ($("words").readOnly) return;
  $("words").readOnly = true;
  fill($("say-note"), isQuestion ? "The model is answering…" : "Sending…");
  try {
    const programs = [state.shown, state.compared].filter((number) => number !== null);
    const path = `runs/${state.run}/${isQuestion ? "questions" : "guidance"}`;
    const { note = "" } = await state.source.json(path, isQuestion ? { text, programs } : { text });
    $("words").value = "";
    fill($("say-note"), note);
  } catch (error) {
    fill($("say-note"), el("span.pill.failed", {}, "Not sent"), ` ${error.message}`);
  }
  $("words").readOnly = false;
};

$("words").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("say").requestSubmit($(/[?？]\s*$/.test($("words").value) || $("guide").disabled ? "ask" : "guide"));
};
