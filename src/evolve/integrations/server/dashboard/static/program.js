// One program, beside the one that it is compared with.

const CONTEXT_LINES = 4;
const MOST_LINES = 3000;
const PICTURE = /^data:image\/(png|jpeg|gif|svg\+xml);base64,/;
const opened = new Set();

function diffOf(before = [], after = []) {
  const text = (line) => line.map(([, piece]) => piece).join("");
  const whole = [{ removed: true, count: before.length }, { added: true, count: after.length }];
  const parts = Diff.diffArrays(before.map(text), after.map(text), { timeout: 500 }) ?? whole;
  const isSame = parts.every((part) => !part.added && !part.removed);
  const [older, newer] = [[...before], [...after]];
  const rows = parts.flatMap(({ added, removed, count: length }) => {
    const [gone, come] = [older.splice(0, added ? 0 : length), newer.splice(0, removed ? 0 : length)];
    if (added || removed) return (added ? come : gone).map((line) => [added ? "added" : "removed", line]);
    const kept = come.map((line) => ["", line]);
    const skipped = ["skipped", [["", `… ${length - 2 * CONTEXT_LINES} unchanged lines`]]];
    return !isSame && length > 3 * CONTEXT_LINES ? [...kept.slice(0, CONTEXT_LINES), skipped, ...kept.slice(-CONTEXT_LINES)] : kept;
  });
  if (rows.length > MOST_LINES) rows.splice(MOST_LINES, Infinity, ["skipped", [["", "… `evolve diff` prints the rest"]]]);
  return el("div.diff", { tabIndex: 0 }, rows.map(([kind, line]) => el(`div.${kind}`, {}, line.map(([tone, piece]) => el(`span.${tone}`, {}, piece)))));
}

function folded(title, content) {
  const ontoggle = ({ target }) => (target.open ? opened.add(title) : opened.delete(title));
  const body = typeof content === "string" ? el("pre", { tabIndex: 0 }, content) : content;
  return content ? el("details", { open: opened.has(title), ontoggle }, el("summary", {}, title), body) : null;
}

function showProgram(program, other) {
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
  fill($("program-title"), program.number ? `Program ${program.number}` : "The original");
  fill($("program-status"), pill(program.status));
  fill(
    $("program"),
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
