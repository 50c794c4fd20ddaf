// The top of a run's page: its title, its state, its figures, its budget and its verdict. All come from its account.

const STATE_NAMES = { review: "waiting for review" };
const STATE_TONES = {
  starting: "running",
  running: "running",
  confirming: "running",
  paused: "paused",
  review: "paused",
  stopping: "paused",
  interrupted: "paused",
  completed: "completed",
  failed: "failed",
};
const BUDGET_FORMATS = {
  iterations: count,
  max_cost: (amount) => dollars(amount),
  max_total_tokens: (amount) => count(Math.round(amount)),
  max_evaluations: count,
  max_time: (amount) => (amount ? duration(amount) : "0 s"),
};
const BUDGET_UNITS = { iterations: " candidates", max_total_tokens: " tokens", max_evaluations: " evaluations" };
const MOST_TARGETS_SHOWN = 4, LONGEST_COMMAND = 200;
const NOTHING_CHECKED = "Nothing checked correctness";
const STAGE_GAIN = "This gain is the stage's own. The run of the whole program decides whether to keep it.";

addPart("bar-start", 10, () => {
  const node = el("span#stage.pill", { role: "status" });
  const update = whenChanged((className, textContent) => Object.assign(node, { className, textContent }));
  const draw = (view) => update(`pill ${STATE_TONES[view.account.state] ?? ""}`, describeState(view));
  return { node, draw, drawsTasks: true };
});

addPart("head", 10, (run) => {
  const nodes = {
    plan: el("p#plan.soft"),
    goal: el("h1#goal.scroll"),
    about: el("p#about.soft.facts"),
    taken: el("p#taken.soft"),
    figures: el("dl#figures.figures"),
    budget: el("div#budget.budget"),
    verdict: el("div#verdict.verdict"),
    warnings: el("div#warnings.verdict.alert.scroll.short"),
  };

  const update = whenChanged((view) => {
    const { account, result } = view;
    document.title = `${[account.stage_name, account.title].filter(Boolean).join(" · ").slice(0, 120)} · Evolve`;
    fill(nodes.plan, account.plan && describePlace(account, run.source));
    fill(nodes.goal, account.title);
    fill(nodes.about, listFacts(view).map((fact) => el("span", {}, fact)));
    fill(nodes.taken, view.report && describeReport(view, run.source.all.length));
    fill(nodes.figures, result && [scoreTiles(view), spendingTiles(account)]);
    fill(nodes.budget, result && describeBudget(view));
    showVerdict(nodes.verdict, view);
    fill(nodes.warnings, listWarnings(view).map(showWarning));
  });

  const draw = ({ account, result, report, command, workload }) =>
    update({ account, result, report, command, workload });
  return { node: el("section", {}, Object.values(nodes)), draw, drawsTasks: true };
});

const statePill = (account) => el(`span.pill.${STATE_TONES[account.state] ?? ""}`, {}, describeState({ account }));

// A report cannot know what became of a run that was live.
function describeState({ account, report }) {
  const name = STATE_NAMES[account.state] ?? account.state;
  if (report && account.is_live) return `was ${name}`;
  return account.state === "review" && !account.is_live ? `${name}, not running` : name;
}

function describeMoment(seconds) {
  return new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

function describePlace({ plan, stage_name }, source) {
  const name = source.holds(plan) ? linkTo({ run: plan }, `run ${plan}`) : `run ${plan}`;
  return ["Stage ", stage_name && [el("strong", {}, stage_name), " "], "of ", name];
}

function listFacts({ account, result, command, workload }) {
  const { targets, models, proposers, strategies } = account;
  const unnamed = targets.length - MOST_TARGETS_SHOWN;
  const modelless = proposers.filter((proposer) => !models.length || !asksTheModel(proposer));
  const names = modelless.map((proposer) => `${proposer.replace("builtin", "built-in")} proposer`);
  return [
    `${result ? "Run" : "Task"} ${account.run}`,
    describeMoment(account.started),
    targets.slice(0, MOST_TARGETS_SHOWN).join(", ") + (unnamed > 0 ? ` and ${count(unnamed)} more` : ""),
    command && ["command: ", el("code", {}, abridge(command))],
    workload && ["workload: ", el("code", {}, abridge(workload))],
    account.blueprint && account.goal !== account.title && account.goal.split("\n")[0].slice(0, 200),
    account.objectives.map(({ direction, metric }) => `${direction} ${metric}`).join(", then "),
    [...(modelless.length < proposers.length ? models : []), ...names].join(", "),
    strategies.length && `${strategies.length > 1 ? "strategies" : "strategy"}: ${strategies.join(", ")}`,
    result && `${result.executor} executor`,
    account.seed !== null && `seed ${account.seed}`,
  ].filter(Boolean);
}

const abridge = (text) => (text.length > LONGEST_COMMAND ? `${text.slice(0, LONGEST_COMMAND)}…` : text);

function describeReport({ account, report }, held) {
  const taken = `This report was taken on ${describeMoment(report.taken)}`;
  const part = `It holds ${count(held)} of the run's ${count(report.programs)} programs. `;
  const rest = [part, el("code", {}, "evolve serve"), " shows them all."];
  return [taken, account.is_live ? ", before the run had ended. " : ". ", held < report.programs && rest];
}

function headTile(name, value, note, tone = "") {
  return el(`div.${tone}`, {}, el("dt", {}, name), el("dd", {}, value), note ? el("dd.note", {}, note) : null);
}

function scoreTiles({ account, result }) {
  const source = account.best_source === "verdict" ? "the verdict's fresh runs" : "search mean";
  const { objectives } = account;
  const isTiming = isSpeedup(account) && objectives.length === 1;
  const scores = isTiming ? speedupTile(account, result, source)
    : objectives.length > 1 ? objectives.map((each) => objectiveTile(account, each, source))
    : singleObjectiveTiles(account, source);
  const heldOut = objectives.filter((each) => each.original_holdout !== null);
  return [scores, !isTiming && heldOut.map(holdoutTile)]; // One timing of the holdout would be a second speed-up.
}

function nameOfBest({ improved, plan, stop_reason }) {
  if (improved) return "Winner";
  return plan && stop_reason ? "Stage's best" : stop_reason ? "Best" : "Best so far";
}

function singleObjectiveTiles(account, source) {
  const { metric, original, best, improved } = account;
  const format = figuresFor([original, best]), change = describeChange(original, best);
  return [
    headTile(`${nameOfBest(account)}: ${metric}`, format(best), source, improved ? "good" : ""),
    headTile(`Original: ${metric}`, format(original), source),
    headTile(`Change in ${metric}`, change.share ?? change.size ?? "–", change.share && change.size),
  ];
}

function objectiveTile(account, { metric, direction, original, best }, source) {
  const format = figuresFor([original, best]), change = describeChange(original, best);
  const from = change.size ? `from ${format(original)} (${change.share ?? change.size})` : "as the original";
  const tone = account.improved && metric === account.gain_metric ? "good" : "";
  return headTile(`${nameOfBest(account)}: ${metric} (${direction})`, format(best), `${from}, ${source}`, tone);
}

// A timing is already a ratio to the original.
function speedupTile({ best, best_program, improved, stop_reason }, { baseline }, source) {
  if (best === null || best_program === baseline.id) {
    return headTile("Speed-up", "none", stop_reason ? "the original stands" : "so far");
  }
  return headTile(improved ? "Speed-up" : "Speed-up so far", timesFaster(best), source, improved ? "good" : "");
}

// The digits are those of the verdict's sentence.
function timesFaster(ratio) {
  const places = ratio < 1.5 ? 2 : ratio < 100 ? 1 : 0;
  return `${ratio.toLocaleString("en", { minimumFractionDigits: places, maximumFractionDigits: places })}×`;
}

function holdoutTile({ metric, original_holdout, best_holdout }) {
  const format = figuresFor([original_holdout, best_holdout]);
  return headTile(`Holdout: ${metric}`, format(best_holdout), `the original has ${format(original_holdout)}`);
}

function describeChange(before, after) {
  if (before === null || after === null || before === after) return {};
  const [sign, gap] = [after > before ? "+" : "−", Math.abs(after - before)];
  const percent = before ? Math.abs((100 * gap) / before) : 0;
  return { size: sign + figure(gap), share: percent >= 0.01 ? `${sign}${figure(percent, 3)}%` : null };
}

function spendingTiles({ candidates, failed, seconds, cost_usd, tokens, usage }) {
  return [
    headTile("Candidates", count(candidates), failed && `${count(failed)} failed`),
    headTile("Time", duration(seconds)),
    headTile("Cost", dollars(cost_usd, usage.estimated), tokens && `${count(tokens)} tokens`),
  ];
}

function describeBudget({ account, result, report }) {
  const { limits, used, is_live, verdict_progress: verdict } = account;
  const parts = Object.entries(limits).map(([name, limit]) => {
    const format = BUDGET_FORMATS[name];
    if (!format) return `${name} ${figure(limit, 12)}`;
    const whole = format(limit) + (BUDGET_UNITS[name] ?? "").replace(/s$/, limit === 1 ? "" : "s");
    return name in used ? `${format(Math.max(0, limit - used[name]))} of ${whole} left` : whole;
  });
  const ended = result.stages.filter((stage) => ["completed", "skipped"].includes(stage.status));
  if (result.stages.length && !account.blueprint) parts.push(`${ended.length} of ${result.stages.length} stages done`);
  const [value, max, ariaLabel] = verdict
    ? [verdict.done, Math.max(1, verdict.planned), "The verdict's runs"]
    : [account.progress, 100, "Budget used"];
  return [
    is_live && !report && el("progress#progress", { max, value, ariaLabel }),
    parts.length > 0 && el("p.soft", {}, `Budget: ${parts.join(" · ")}`),
  ];
}

function showVerdict(node, view) {
  const [tone, title, ...lines] = chooseVerdict(view);
  node.className = `verdict ${tone ?? ""}`;
  fill(node, el("strong", {}, title), " ", withCodeSpans(lines.filter(Boolean).join("\n")));
}

const showWarning = (text) => el("p", {}, el("strong", {}, "Warning: "), withCodeSpans(text));
const saysNothingChecked = (sentence) => sentence.startsWith(NOTHING_CHECKED);

// The warnings of the terminal's summary. While a run is live, they arrive in the conversation.
function listWarnings({ account, result }) {
  return result && !account.is_live ? [...result.checked.filter(saysNothingChecked), ...result.warnings] : [];
}

// Returns the tone, the title and the lines of the box under the figures.
function chooseVerdict({ account, result, report }) {
  const { state, why, error } = account, tone = STATE_TONES[state];
  const verdict = [result?.verdict, ...(result?.checked ?? []).filter((sentence) => !saysNothingChecked(sentence))];
  if (state === "queued") return [tone, "Queued.", why];
  if (state === "cancelled") return [tone, "Cancelled.", why];
  if (state === "failed") return [tone, result ? "The run failed." : "The task failed.", error, ...verdict];
  if (state === "review") return [tone, "Waiting for review.", why, account.improved && `So far: ${result.verdict}`];
  if (state === "confirming") return [tone, "Confirming.", why, describeVerdictProgress(account, report)];
  if (account.is_live) {
    const claim = result?.baseline.id !== account.best_program && result && "The best so far has yet to be confirmed.";
    return [tone, "No verdict yet.", [why, claim].filter(Boolean).join(" ")];
  }
  if (!result) return [tone, "Ended.", why];
  if (state === "interrupted" && (result.awaits_review || !account.stop_reason)) return [tone, "Interrupted.", why];
  if (account.improved && account.plan && account.blueprint) return ["good", "Improved.", ...verdict, why, STAGE_GAIN];
  // The verdict begins with the finalists that fell, if any did.
  if (account.improved) return ["good", "Improved.", !account.blueprint && nameWinner(result), ...verdict, why];
  if (state === "interrupted") return [tone, "Interrupted.", result.verdict];
  if (account.plan && !account.blueprint) return [null, "This stage has ended.", `${why} Its plan gives the verdict.`];
  return ["paused", "No gain.", result.verdict, why];
}

const nameWinner = ({ best }) => `The winner is #${numberOf(best.id)}.`;

function describeVerdictProgress({ verdict_progress: progress }, report) {
  if (!progress) return "";
  const left = progress.ends - Date.now() / 1000;
  const estimate = left >= 1 && !report ? `, with about ${duration(Math.round(left))} left` : "";
  return `It has made ${count(progress.done)} of ${count(progress.planned)} runs${estimate}.`;
}
