// The stages of a plan.

addCard("stages", 10, ({ result }, run) => [result.stages ?? [], result.primary_metric, run.source.isLive], showStages);

function showStages(card, stages, metric, isLive) {
  card.hidden = !stages.length;
  const open = (run, at, runs) => (isLive ? linkTo({ run }, runs.length > 1 ? `${at + 1}` : run, "a.link") : run);
  const rows = stages.map((each) => [each.name, pill(each.status), count(each.candidates), figure(each.metrics[metric]), el("span.actions", {}, each.runs.map(open))]);
  const list = el("div.scroll.short", {}, table(["Stage", "Status", ">Candidates", `>${metric}`, "Runs"], rows));
  fill(card, heading("Stages", "The programs below are the best that each handed in"), list);
}
