// Why the result holds: the finalists with their fresh runs, what `optimize` checked, and the best solution.

// A program's status. For a finalist it is what the verdict made of it, which says more than "ok".
function statusPill(view, { number, status }) {
  const outcome = view.outcomes?.[number];
  return outcome ? outcomePill(outcome) : pill(status);
}

function outcomePill({ outcome, label, is_refused, reason }) {
  return el(`span.pill.${outcome === "winner" ? "good" : is_refused ? "rejected" : "other"}`, { title: reason }, label);
}
