// What to do next: take the program that is shown, and resume the run or go on from it.

addPart("side", 10, (run) => {
  const node = el("section#take.card", { hidden: true });
  let steps = null, program = null, wanted;

  const show = whenChanged((steps, program, standing) => {
    fill(node, steps && program?.number > 0 && program.hasCode && takeProgram(run, steps, program, standing));
    node.hidden = !node.firstChild;
  });

  function redraw() {
    const { result, outcomes, account } = run.view;
    const isWinner = result.improved && numberOf(result.best.id) === program?.number;
    const hasVerdict = !account.plan || Boolean(account.blueprint);
    show(steps, program, { outcome: outcomes[program?.number], isWinner, isLive: account.is_live, hasVerdict });
  }

  const updateSteps = followSteps(run, (latest) => {
    steps = latest;
    redraw();
  });

  const updateProgram = whenChanged(async (number) => {
    wanted = number;
    node.inert = program?.number !== number; // It must not go on offering the program that was shown before.
    const found = await run.source.program(run.id, number).catch(() => null);
    if (wanted !== number) return;
    program = found && { number, status: found.status, hasCode: Object.keys(found.highlighted).length > 0 };
    node.inert = false;
    redraw();
  });

  function draw({ result, account }, address) {
    const number = Number(address.get("program") ?? numberOf(account.best_program ?? result.best.id));
    updateSteps({ result, account });
    updateProgram(number, account.state, program?.status === "pending" && result.counts);
    redraw();
  }

  return { node, draw };
});

addPart("main", 25, (run) => {
  const node = el("section#go-on.card", { hidden: true });
  const draw = followSteps(run, (steps) => {
    fill(node, waysOn(steps.go_on, run.view.account));
    node.hidden = !node.firstChild;
  });
  return { node, draw };
});

// Returns a function that loads the run's next steps and passes them to `show`, if they may have changed.
function followSteps(run, show) {
  const load = loaderOf(run, "next-steps");
  const update = whenChanged(async () => {
    const steps = await load();
    if (steps) show(steps);
  });
  return ({ account, result }) => update(account.state, account.is_live, result.verdict, result.branch);
}

function takeProgram(run, steps, { number, status }, { outcome, isWinner, isLive, hasVerdict }) {
  const id = `${run.view.run}.${number}`, packed = run.view.offline?.patches[number];
  const getFile = () => getDownload(run, `patch?program=${number}`, packed);
  const isLeftOut = !run.source.isLive && packed === undefined;
  const button = !isLeftOut && downloadButton(run, "Download patch", `${id}.patch`, getFile, isWinner);
  const own = { ...steps.apply_program, command: steps.apply_program.command.replace(`${run.view.run}.N`, id) };
  const ways = isWinner && steps.apply_winner.length ? steps.apply_winner : status === "ok" ? [own] : [];
  const standing = explainStanding(status, outcome, isLive, hasVerdict);
  const title = isWinner ? "Use the winner," : status === "ok" ? "Use" : "The patch of";
  return [
    el("header", {}, el("h2", {}, `${title} #${number}`), button),
    !isWinner && el(`p.caution${outcome?.is_refused ? ".alert" : ""}`, {}, withCodeSpans(standing)),
    ways.map((way) => showStep(way, ways.length > 1)),
    isLeftOut && nothing(`This report leaves out its patch. \`evolve diff ${id}\` prints it.`),
  ];
}

function explainStanding(status, outcome, isLive, hasVerdict) {
  if (status !== "ok") return `Its status is "${status}", and only a program that is "ok" can be applied.`;
  if (outcome?.is_refused) return `The verdict refused it. ${outcome.reason}`;
  if (!hasVerdict) return "Its score is the search's. The plan's page says which program the verdict confirms.";
  return `Its score is the search's, which no verdict has confirmed${isLive ? " yet" : ""}.`;
}

// The steps are folded if there is a winner, which most users want first.
function waysOn(steps, { improved, state, plan, is_live }) {
  const toPlan = plan && linkTo({ run: plan }, "the run that this stage belongs to");
  if (toPlan && !is_live) return el("p.soft", {}, "To search further, open ", toPlan, ".");
  if (!steps.length) return null;
  const summary = el("summary", {}, el("h2", {}, "Go on with the search"));
  const open = !improved || state !== "completed";
  return el("details", { open }, summary, steps.map((step) => showStep(step, true)));
}

function showStep({ title, command, note }, hasTitle) {
  const text = el("code", {}, command);
  return el(
    "div.step",
    {},
    hasTitle && el("h3", {}, title),
    command && el("div.command", {}, text, copyButton(text, title)),
    nothing(note),
  );
}

// A page that is served without HTTPS to another machine has no `navigator.clipboard`.
function copyButton(text, title) {
  async function copy() {
    getSelection().selectAllChildren(text);
    const written = navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
    button.textContent = (await written) || document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  }

  const button = el("button", { title: `Copy the command: ${title}`, ariaLive: "polite", onclick: copy }, "Copy");
  return button;
}

// `packed` is the file as a report holds it, with one character for each byte.
async function getDownload(run, route, packed) {
  if (run.source.isLive) return (await run.source.request(`runs/${run.id}/${route}`)).blob();
  return new Blob([Uint8Array.from(packed, (character) => character.charCodeAt(0))]);
}

function downloadButton(run, label, name, getFile, isPrimary = false) {
  async function download() {
    try {
      const href = URL.createObjectURL(await getFile());
      el("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60000);
      run.problem("download", null);
    } catch (error) {
      run.problem("download", `${name} could not be downloaded. ${error.message}`);
    }
  }

  return el(isPrimary ? "button.primary" : "button", { type: "button", onclick: download }, label);
}
