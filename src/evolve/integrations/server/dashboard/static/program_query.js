// Sorts, filters and pages the programs in a report, as `GET /api/runs/ID/programs` does for a served run.

// A copy of the pattern in database/failures.py.
const VARYING_DETAILS = /\b[a-f][\da-f]{7}\.\d+|0x[\da-f]+|-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?|'[^']*'|`[^`]*`|…/g;
const stripDetails = (cause) => cause?.replace(VARYING_DETAILS, "…");

// `programs` are oldest first, and `failures` are the run's groups.
function queryPrograms(programs, failures, query) {
  const text = query.text.toLowerCase();
  const found = programs.filter((program) =>
    (!query.status || program.status === query.status) &&
    `${program.idea}\n${program.error ?? ""}`.toLowerCase().includes(text) &&
    (!query.cause || hasCause(program, query.cause, failures)));
  if (query.sort) found.sort(compareByMetric(query.sort, query.highest_first ? -1 : 1));
  else if (query.newest_first) found.reverse();
  const metrics = [...new Set(programs.flatMap((program) => Object.keys(program.metrics)))];
  return { items: found.slice(query.offset, query.offset + query.limit), total: found.length, new: 0, metrics };
}

function hasCause(program, cause, failures) {
  const own = stripDetails(program.cause);
  if (cause !== "Other causes") return own === stripDetails(cause);
  const isIn = (group) => group.status === program.status && stripDetails(group.cause) === own;
  return own !== undefined && !failures.some(isIn);
}

// Programs that lack the metric come last.
function compareByMetric(name, sign) {
  const key = (program) => (metricOf(program, name) === null ? Infinity : sign * metricOf(program, name));
  return (one, other) => key(one) - key(other) || 0;
}

// Answers a query from a report, and from the reports of its stages.
function queryReport(report, query) {
  const { result, overview } = report.view;
  const stages = (result.stages ?? []).filter(({ name }) => (query.stage ?? name) === name);
  const held = stages.flatMap(({ runs }) => runs.flatMap((run) => report.byRun.get(run) ?? []));
  const reports = query.stage ? held : [report, ...held];
  const left_out = reports.reduce((sum, { view, all }) => sum + view.report.programs - all.length, 0);
  return { ...queryPrograms(reports.flatMap(({ all }) => all.toReversed()), overview.failures, query), left_out };
}
