// The difference between two versions of highlighted code.

const CONTEXT_LINES = 4;
const MOST_LINES = 3000;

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
    const isLong = !isSame && length > 3 * CONTEXT_LINES;
    return isLong ? [...kept.slice(0, CONTEXT_LINES), skipped, ...kept.slice(-CONTEXT_LINES)] : kept;
  });
  const rest = ["skipped", [["", "… `evolve diff` prints the rest"]]];
  if (rows.length > MOST_LINES) rows.splice(MOST_LINES, Infinity, rest);
  const row = ([kind, line]) => el(`div.${kind}`, {}, line.map(([tone, piece]) => el(`span.${tone}`, {}, piece)));
  return el("div.diff", { tabIndex: 0 }, rows.map(row));
}
