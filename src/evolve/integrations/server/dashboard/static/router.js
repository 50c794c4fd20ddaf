// The address, which is in the fragment. Views draw from it, so Back, reload and a shared link work.

const VIEW_KEYS = ["run", "compare"];
const address = () => new URLSearchParams(location.hash.slice(1));

// The present address with some keys changed. A null or empty value removes its key.
// A change to `run` or `compare` leads to another view, so all other keys are dropped.
function href(changes) {
  const now = address();
  const leavesView = VIEW_KEYS.some((key) => key in changes && changes[key] !== now.get(key));
  const next = leavesView ? new URLSearchParams() : now;
  for (const [key, value] of Object.entries(changes)) {
    if (value === null || value === undefined || value === "") next.delete(key);
    else next.set(key, value);
  }
  return `#${String(next).replaceAll("%2C", ",")}`;
}

// Changes the address and draws it at once. With `replace`, Back skips the present address.
function go(changes, { replace = false } = {}) {
  const next = href(changes);
  if (next !== (location.hash || "#")) history[replace ? "replaceState" : "pushState"](null, "", next);
  route();
}

// A real link that makes `changes` to the address, even if other keys have changed since it was drawn.
function linkTo(changes, content, tag = "a") {
  const node = el(tag, { href: href(changes) }, content);
  node.onpointerenter = node.onfocus = () => (node.href = href(changes));
  node.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    go(changes);
  };
  return node;
}
