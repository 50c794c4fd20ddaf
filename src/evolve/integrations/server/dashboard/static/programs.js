// The table of a run's programs.

const PAGE_OF_PROGRAMS = 12;

addPart("main", 110, (run) => {
  let offset = 0;
  const turn = (step) => () => list((offset = Math.max(0, offset + step)));
  const newer = el("button#newer", { onclick: turn(-PAGE_OF_PROGRAMS) }, "Newer");
  const older = el("button#older", { onclick: turn(PAGE_OF_PROGRAMS) }, "Older");
  const rows = el("div#programs.scroll");

  async function list(wanted) {
    const page = await run.source.programs(run.id, wanted, PAGE_OF_PROGRAMS).catch(() => null);
    if (!page || wanted !== offset) return;
    const metric = run.view.result.primary_metric;
    const idea = (each) => each.idea.slice(0, 160) || (each.number ? "" : "The original");
    const cells = (each) => [link(each.number), pill(each.status), figure(each.metrics[metric]), idea(each)];
    fill(rows, table(["Program", "Status", `>${metric}`, "Idea"], page.items.map(cells)));
    newer.disabled = offset === 0;
    older.disabled = offset + page.items.length >= page.total;
  }

  const update = whenChanged(() => list(0));
  const header = el("header", {}, el("h2", {}, "Programs"), el("span.actions", {}, newer, older));
  return { node: el("section.card", {}, header, rows), draw: (view) => offset || update(view.result.counts) };
});
