// The buttons that pause, continue and stop the run.

addPart("bar-end", 10, (run) => {
  let stops = 0;

  async function send(action, body = {}) {
    if (action === "stop" && !stops && !confirm("End the search, and go to the verdict?")) return;
    stops += action === "stop";
    const reply = await run.source.json(`runs/${run.id}/${action}`, body).catch((error) => ({ note: error.message }));
    run.problem("steering", reply.note);
  }

  const pause = el("button#pause", { onclick: () => send("pause") }, "Pause");
  const resume = el("button#continue", { onclick: () => send("continue") }, "Continue");
  const fromShown = () => send("continue", { parents: [run.shown] });
  const choose = el("button#choose", { onclick: fromShown }, "Continue from the shown program");
  const stop = el("button#stop", { onclick: () => send("stop") });

  function draw({ stage, result }) {
    const isLive = result.status === "running";
    pause.hidden = !isLive || stage === "paused";
    resume.hidden = stage !== "paused";
    choose.hidden = !result.awaits_review;
    stop.hidden = !isLive && !result.awaits_review;
    stop.textContent = stops ? "Stop now" : "Stop";
  }

  return { node: el("span.actions", { hidden: !run.mayWrite }, pause, resume, choose, stop), draw };
});
