// The buttons that steer the run. The server says which of them make sense, in the view's `steering`.

const CONTROLS = {
  pause: { label: "Pause", ofPlan: "Pause the plan", route: "pause" },
  continue: { label: "Continue", ofPlan: "Continue the plan", route: "continue" },
  choose: { label: "Continue from the shown program", route: "continue", body: (run) => ({ parents: [run.shown] }) },
  retry: { label: "Continue", ofPlan: "Continue the task", route: "continue" },
  stop: {
    label: "Stop",
    ofPlan: "Stop the plan",
    route: "stop",
    body: () => ({ at_once: false }),
    question: (name) => `End the search of run ${name}, and go to its verdict?`,
  },
  stop_now: {
    label: "Stop now",
    ofPlan: "Stop the plan now",
    route: "stop",
    body: () => ({ at_once: true }),
    question: (name) => `Drop the work that run ${name} has in flight, even replies that are paid for?`,
  },
  cancel: {
    label: "Cancel the task",
    route: "stop",
    body: () => ({ at_once: false }),
    question: (name) => `Cancel task ${name}? It cannot be continued afterwards.`,
  },
};
const PASSING_ERROR_MILLISECONDS = 15000;
const RETRY_ADVICE = "Fix the error and press Continue. Keys in `.env` and `evolve.json` are read again.";

addPart("bar-end", 10, (run) => {
  const node = el("span#controls.actions", { hidden: !run.mayWrite });
  const errors = followSteeringErrors(() => run.problem("steering", null));
  let isSending = false, expiry;

  async function press(name, label) {
    const { route, body, question } = CONTROLS[name];
    if (isSending) return;
    if (name === "choose" && run.shown === null) return fail(label, new Refusal(422, "Open a program first."));
    if (question && !confirm(question(run.view.steering.run))) return;
    run.problem("steering", null);
    node.ariaBusy = isSending = true;
    await run.source.json(`runs/${run.id}/${route}`, body?.(run) ?? {}).catch((error) => fail(label, error));
    node.ariaBusy = isSending = false;
  }

  function fail(label, error) {
    run.problem("steering", `"${label}" ${error.status ? "was refused" : "may not have arrived"}. ${whyNot(error)}`);
    errors.note(error);
    clearTimeout(expiry);
    if (error.status !== 409) expiry = setTimeout(() => run.problem("steering", null), PASSING_ERROR_MILLISECONDS);
  }

  function buildButton(name, isPlan) {
    const label = (isPlan && CONTROLS[name].ofPlan) || CONTROLS[name].label;
    return el(`button#${name}`, { type: "button", onclick: () => press(name, label) }, label);
  }

  const update = whenChanged((names, isPlan) => {
    const hadFocus = node.contains(document.activeElement);
    fill(node, names.map((name) => buildButton(name, isPlan)));
    // Pause and Continue take each other's place. Focus never moves to a button that stops the run.
    if (hadFocus && !node.contains(document.activeElement)) node.querySelector("#pause, #continue")?.focus();
  });

  function draw(view) {
    errors.draw(view);
    update(view.steering?.buttons ?? [], view.steering?.is_plan);
  }

  return { node, draw, drawsTasks: true };
});

// What the run has yet to act on. It comes from the server, so it survives a reload and goes when it no longer holds.
addPart("head", 1, (run) => {
  const node = el("p#noted.noted", { role: "status" });
  const update = whenChanged((sentence) => fill(node, withCodeSpans(sentence)));
  const mayRetry = (steering) => run.mayWrite && steering?.buttons.includes("retry");
  const draw = ({ steering }) => update(mayRetry(steering) ? RETRY_ADVICE : steering?.notice ?? "");
  return { node, draw, drawsTasks: true };
});

const whyNot = (error) => (error.status ? error.message : "The server did not answer.");

// Calls `clear` once the run has moved on from the state in which something was sent.
// A refusal often arrives before the view that explains it, so that one change keeps it.
function followSteeringErrors(clear) {
  let state, refusal, isAheadOfView = false;
  return {
    note: (error) => (isAheadOfView = error.status === 409 && !refusal),
    draw({ account, steering }) {
      if (state === account.state && refusal === steering?.refusal) return;
      [state, refusal] = [account.state, steering?.refusal];
      if (!(isAheadOfView && refusal)) clear();
      isAheadOfView = false;
    },
  };
}
