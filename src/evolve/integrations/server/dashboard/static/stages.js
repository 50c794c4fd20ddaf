// The stages of a plan, or of a whole-program run. Each opens as a run of its own.

addCard("stages", 10, ({ result, account }, { source }) => {
  const stages = result.stages.map((stage) => ({ ...stage, opens: stage.runs.every((run) => source.holds(run)) }));
  return [stages, account.metric, Boolean(account.blueprint)];
}, showStages);

function showStages(card, stages, metric, isOptimize) {
  card.hidden = !stages.length;
  const format = figuresFor(stages.map((stage) => stage.metrics[metric]));
  const score = (cell) => (isOptimize ? [] : [cell]); // One function's speed-up is not the program's.
  const spent = ({ failed, seconds, usage }) => [count(failed), duration(seconds), dollars(usage.cost_usd)];
  const rows = stages.map((stage) => [
    stageLinks(stage),
    pill(stage.status),
    ...score(format(stage.metrics[metric])),
    count(stage.candidates),
    ...(stage.proposer ? spent(stage) : ["–", "–", "–"]),
    [...stage.models, stage.strategy].filter(Boolean).join(", "),
  ]);
  const titles = ["Stage", "Status", ...score(`>Best ${metric}`), ">Candidates", ">Failed", ">Time", ">Cost", "With"];
  const list = table(titles, rows);
  const note = isOptimize ? "Each works on one hot spot" : "Scores are search means";
  const isPartial = stages.some((stage) => !stage.opens);
  fill(
    card,
    heading("Stages", note),
    el("div.scroll.stages", { tabIndex: 0, role: "group", ariaLabel: "The stages" }, list),
    isPartial && nothing("This report has no room for the stages that are not links."),
  );
}

// Reviews divide a stage into several runs.
function stageLinks({ name, runs, opens }) {
  if (!opens || !runs.length) return withBreaks(name);
  if (runs.length === 1) return linkTo({ run: runs[0] }, withBreaks(name));
  return el("span.actions", {}, name, runs.map((run, place) => linkTo({ run }, `part ${place + 1}`, "a.link")));
}
