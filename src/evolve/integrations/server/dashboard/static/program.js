// One program, beside the one that it is compared with.

const PICTURE = /^data:image\/(png|jpeg|gif|svg\+xml);base64,/;
const opened = new Set();

addPart("side", 20, (run) => {
  const nodes = { title: el("h2#program-title", {}, "Program"), status: el("span"), body: el("div#program") };
  const shown = el("input#shown", { type: "number", min: 0, required: true });
  const against = el("input#against", { type: "number", min: 0, placeholder: "parent" });
  const onsubmit = (event) => {
    event.preventDefault();
    inspect(shown.value, against.value);
  };
  const toBest = el("button#to-best", { type: "button", onclick: () => inspect(null) }, "Best");
  const inputs = [el("label", {}, "Show ", shown), el("label", {}, "against ", against)];
  const pick = el("form#pick.pick", { onsubmit }, inputs, el("button", {}, "Compare"), toBest);
  const header = el("header", {}, nodes.title, nodes.status);
  const node = el("section#inspector.card", { tabIndex: -1, ariaLabel: "Program" }, header, pick, nodes.body);
  let loads = 0, lastChosen;

  // Without `other`, the comparison is with the parent.
  async function load(number, other) {
    const turn = ++loads, get = (each) => run.source.program(run.id, Number(each));
    [shown.value, against.value] = [number, other ?? ""];
    try {
      const program = await get(number);
      const [parent] = program.parents;
      const base = other !== null ? await get(other) : parent >= 0 ? await get(parent).catch(() => null) : null;
      if (turn !== loads) return;
      Object.assign(run, { shown: program.number, compared: base?.number ?? null });
      showProgram(nodes, program, base);
    } catch (error) {
      if (turn !== loads) return;
      run.shown = run.compared = null;
      fill(nodes.title, "Program");
      fill(nodes.status);
      fill(nodes.body, nothing(error.message));
    }
  }

  const update = whenChanged(load);

  function draw({ result, stage }, address) {
    const chosen = address.get("program"), best = numberOf(result.best.id);
    const isTyping = [shown, against].includes(document.activeElement);
    if (chosen !== null) update(chosen, address.get("against"));
    else if (!isTyping) update(best, best ? 0 : null, stage === "initializing", result.status);
    if (lastChosen !== undefined && chosen !== lastChosen && !pick.contains(document.activeElement)) {
      node.focus({ preventScroll: true });
      node.scrollIntoView({ block: "nearest" });
    }
    lastChosen = chosen;
  }

  return { node, draw };
});

function folded(title, content) {
  const ontoggle = ({ target }) => (target.open ? opened.add(title) : opened.delete(title));
  const body = typeof content === "string" ? el("pre", { tabIndex: 0 }, content) : content;
  return content ? el("details", { open: opened.has(title), ontoggle }, el("summary", {}, title), body) : null;
}

function showProgram(nodes, program, other) {
  const sides = other ? [other, program] : [program];
  const union = (field) => [...new Set([...sides].reverse().flatMap((side) => Object.keys(side[field])))];
  const own = (record, name) => (Object.hasOwn(record, name) ? record[name] : undefined);
  const metrics = union("metrics").map((name) => [name, ...sides.map((side) => figure(own(side.metrics, name)))]);
  const hasCode = (side) => Object.keys(side.highlighted).length > 0;
  const base = other && hasCode(other) ? other : program;
  const picture = (side, name) => PICTURE.test(own(side.images, name)) &&
    el("figure", {}, el("img", { src: side.images[name], alt: `${name} of program ${side.number}` }), el("figcaption.soft", {}, `#${side.number}`));
  const began = program.timeline[0]?.start;
  const spans = program.timeline.map((span) => [span.name, span.facts.context ?? span.facts.model ?? "", duration(span.start - began), duration(span.end - span.start)]);
  fill(nodes.title, program.number ? `Program ${program.number}` : "The original");
  fill(nodes.status, pill(program.status));
  fill(
    nodes.body,
    program.parents.length > 0 && el("p.actions.soft", {}, "Child of", program.parents.map(link), [program.step, program.model].filter(Boolean).join(" by ")),
    el("p.idea", {}, program.idea),
    program.error && el("pre", { tabIndex: 0 }, program.error),
    metrics.length > 0 && el("div.scroll.short", {}, table(["Metric", ...sides.map((side) => `>#${side.number}`)], metrics)),
    Object.entries(program.notes).map(([name, text]) => el("p.idea", {}, el("span.soft", {}, `${name}: `), text)),
    union("images").map((name) => [el("h3", {}, name), el("div.pictures", {}, sides.map((side) => picture(side, name)))]),
    hasCode(program) && union("highlighted").map((name) => [
      el("h3", {}, base === program ? name : `${name}, against #${base.number}`),
      diffOf(own(base.highlighted, name), own(program.highlighted, name)),
    ]),
    folded("Output", program.output),
    program.exchanges.map(({ kind, prompt, reply }) => [folded(`Prompt (${kind})`, prompt), folded(`Reply (${kind})`, reply)]),
    spans.length > 0 && folded("Timeline", table(["Part", "For", ">After", ">Took"], spans)),
    program.abridged && nothing("To stay small, this report leaves out this program's prompt, reply, output and images."),
  );
}
