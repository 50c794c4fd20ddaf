// One program, beside the one that it is compared with. Both are in the address, as `program` and `against`.

const PICTURE = /^data:image\/(png|jpeg|gif|svg\+xml);base64,/;
const openFolds = new Set();

addPart("side", 20, (run) => {
  const [title, status, body] = [el("h2#program-title", {}, "Program"), el("span#program-status"), el("div#program")];
  const picker = buildProgramPicker();
  const header = el("header", {}, title, status);
  const node = el("section#inspector.card", { tabIndex: -1, ariaLabel: "Program" }, header, picker.node, body);
  let loads = 0, isSettled = true, lastChoice, afterLoad;

  const show = whenChanged((program, other, problem, verdict, stageRuns) => {
    fill(title, !program ? "Program" : program.number ? `Program ${program.number}` : "The original");
    fill(status, program && statusPill(verdict, program));
    fill(body, problem && nothing(problem), program && describeProgram(program, other, verdict, stageRuns));
  });

  async function load(number, against) {
    const turn = ++loads;
    const { program, other, problem } = await fetchPrograms(run, number, against);
    if (turn !== loads || run.signal.aborted) return;
    isSettled = !problem && program.status !== "pending";
    Object.assign(run, { shown: program?.number ?? null, compared: other?.number ?? null });
    const stageRuns = run.view.result.stages.flatMap(({ runs }) => runs).filter((id) => run.source.holds(id));
    show(program, other, problem, verdictOf(run.view), stageRuns);
    afterLoad?.();
    afterLoad = null;
  }

  const [update, setFields] = [whenChanged(load), whenChanged(picker.set)];

  function draw(view, address) {
    const { account, result } = view, chosen = address.get("program");
    const best = numberOf(account.best_program ?? result.best.id);
    const shown = [chosen ?? best, address.get("against") ?? (chosen === null && best ? 0 : null)];
    const choice = `${chosen} ${address.get("against")}`;
    if (choice === lastChoice && chosen === null && picker.isInUse()) return;
    if (choice !== lastChoice) afterLoad = revealer(chosen !== null, lastChoice !== undefined);
    lastChoice = choice;
    setFields(...shown);
    update(...shown, choice, account.state, verdictOf(view), isSettled || result.counts);
  }

  // The first drawing and Back must not take the focus from where the user is.
  function revealer(isChosen, isChange) {
    return () => {
      if (isChosen || isChange) node.parentNode.scrollTop = 0;
      if (!isChosen) return;
      const { top } = node.getBoundingClientRect();
      if (top < 0 || top > innerHeight - 200) node.scrollIntoView({ block: "start" });
      if (isChange && !picker.node.contains(document.activeElement)) node.focus({ preventScroll: true });
    };
  }

  // A link to the program that is already open changes nothing in the address.
  function revealAgain({ target }) {
    const opensIt = target.closest?.("a.link")?.text === `#${address().get("program")}`;
    if (opensIt && !afterLoad) revealer(true, true)();
  }

  document.addEventListener("click", revealAgain, { signal: run.signal });
  return { node, draw };
});

function buildProgramPicker() {
  const shown = el("input#shown", { type: "number", min: 0, required: true });
  const against = el("input#against", { type: "number", min: 0, placeholder: "parent" });
  const onsubmit = (event) => {
    event.preventDefault();
    inspect(shown.valueAsNumber, against.value && against.valueAsNumber);
  };
  const toBest = el("button#to-best", { type: "button", onclick: () => inspect(null) }, "Best");
  const inputs = [el("label", {}, "Show ", shown), el("label", {}, "against ", against)];
  return {
    node: el("form#pick.pick", { onsubmit }, inputs, el("button", {}, "Compare"), toBest),
    set: (number, other) => ([shown.value, against.value] = [number, other ?? ""]),
    isInUse: () => [shown, against].includes(document.activeElement),
  };
}

// Without `against`, the comparison is with the parent. A program is still shown if the other one cannot be.
async function fetchPrograms(run, number, against) {
  const get = async (each) => {
    if (!/^\d{1,9}$/.test(each)) throw new Error(`There is no program ${each}.`);
    return run.source.program(run.id, Number(each));
  };
  let program = null;
  try {
    program = await get(number);
    const [parent] = program.parents;
    const other = against !== null ? await get(against) : parent >= 0 ? await get(parent).catch(() => null) : null;
    return { program, other };
  } catch (error) {
    return { program, problem: error.message };
  }
}

// What the verdict says of single programs. It has fresh figures only for a winner and the original.
function verdictOf({ account, result, outcomes }) {
  const measured = account.best_source === "verdict" ? [result.baseline, result.best] : [];
  return { outcomes, fresh: measured.map(({ id, metrics }) => ({ number: numberOf(id), metrics })) };
}

function describeProgram(program, other, { outcomes, fresh }, stageRuns) {
  const sides = other ? [other, program] : [program];
  const origin = [program.step, program.model].filter(Boolean).join(" by ");
  return [
    program.error && el("pre#program-error", { tabIndex: 0 }, program.error),
    outcomes[program.number]?.reason && el("p#program-outcome", {}, withCodeSpans(outcomes[program.number].reason)),
    program.parents.length > 0 && el("p.actions.soft", {}, "Child of", program.parents.map(link), origin),
    proseOf(program.idea, withProgramLinks(program.idea, stageRuns)),
    metricsOf(program, sides, fresh),
    Object.entries(program.notes).map(([name, text]) => noteOf(name, text)),
    namesIn(sides, "images").map((name) => [
      el("h3", {}, name),
      el("div.pictures", {}, sides.map((side) => pictureOf(side, name))),
    ]),
    codeOf(program, other),
    folded("Output", program.output),
    program.exchanges.map(({ kind, prompt, reply }) => [
      folded(`Prompt (${kind})`, prompt),
      folded(`Reply (${kind})`, reply),
    ]),
    program.timeline.length > 0 && folded("Timeline", timelineOf(program)),
    program.abridged && nothing("To stay small, this report leaves out its prompt, reply, output and images."),
  ];
}

// A plan's program names the stage's program that it came from, which has the prompt and the reply.
function withProgramLinks(text, runs) {
  const open = (id) => linkTo({ run: runOf(id), program: numberOf(id) }, id);
  const parts = text.split(/\b(\w+\.\d+)\b/);
  return parts.map((part, place) => (place % 2 && runs.includes(runOf(part)) ? open(part) : part));
}

// A long text may scroll, and the keyboard must then reach it.
function proseOf(text, content) {
  return el(text.length > 150 || text.includes("\n") ? "p.idea.scroll" : "p.idea", {}, content);
}

// A note of several lines, such as a profile, keeps its columns.
function noteOf(name, text) {
  if (!text.includes("\n")) return proseOf(text, [el("span.soft", {}, `${name}: `), text]);
  return el("div.program-note", {}, el("h3", {}, name), el("pre", { tabIndex: 0 }, text));
}

const namesIn = (sides, field) => [...new Set(sides.toReversed().flatMap((side) => Object.keys(side[field])))];

// `fresh` has the verdict's figures. If they are the same as the search's, one table stands for both.
function metricsOf(program, sides, fresh) {
  const searched = program.runs > 1 ? `In the search, the mean of ${program.runs} runs` : "In the search";
  const own = fresh.find(({ number }) => number === program.number);
  if (!own) return metricsTable("search", searched, sides);
  const isAsSearched = ({ number, metrics }) =>
    JSON.stringify(metrics) === JSON.stringify(fresh.find((each) => each.number === number)?.metrics);
  if (sides.every(isAsSearched)) return metricsTable("verdict", "In the search and the verdict alike", sides);
  const measured = program.number ? fresh : [own];
  return [metricsTable("verdict", "In the verdict's fresh runs", measured), metricsTable("search", searched, sides)];
}

function metricsTable(source, title, sides) {
  const rows = namesIn(sides, "metrics").map((name) => {
    const values = sides.map((side) => metricOf(side, name));
    return [withBreaks(name), ...values.map(figuresFor(values))];
  });
  const headings = [title, ...sides.map((side) => `>#${side.number}`)];
  return rows.length > 0 && el(`div#${source}-metrics.scroll.short.metrics`, {}, table(headings, rows));
}

function pictureOf(side, name) {
  if (!PICTURE.test(ownValue(side.images, name))) return null;
  const image = el("img", { src: side.images[name], alt: `${name} of program ${side.number}` });
  return el("figure", {}, image, el("figcaption.soft", {}, `#${side.number}`));
}

function codeOf(program, other) {
  const hasCode = (side) => Object.keys(side.highlighted).length > 0;
  const base = other && hasCode(other) ? other : program;
  if (!hasCode(program)) return null;
  const versions = (name) => [base, program].map((side) => ownValue(side.highlighted, name));
  const show = (name) => [
    el("h3", {}, base === program ? name : `${name}, against #${base.number}`),
    diffOf(...versions(name)),
  ];
  const names = namesIn([base, program], "highlighted");
  const changed = names.filter((name) => new Set(versions(name).map((lines) => JSON.stringify(lines))).size > 1);
  const same = names.filter((name) => !changed.includes(name));
  if (!changed.length || !same.length) return names.map(show);
  return [changed.map(show), folded(counted(same.length, "unchanged target"), same.map(show))];
}

function timelineOf({ timeline }) {
  const rows = timeline.map(({ name, facts, start, end }) => [
    name,
    facts.context ?? facts.model ?? "",
    duration(start - timeline[0].start),
    duration(end - start),
  ]);
  return table(["Part", "For", ">After", ">Took"], rows);
}

function folded(title, content) {
  const ontoggle = ({ target }) => (target.open ? openFolds.add(title) : openFolds.delete(title));
  const body = typeof content === "string" ? el("pre", { tabIndex: 0 }, content) : content;
  return content ? el("details", { open: openFolds.has(title), ontoggle }, el("summary", {}, title), body) : null;
}
