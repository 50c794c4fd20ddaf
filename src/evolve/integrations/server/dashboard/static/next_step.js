// What to do with a run's result.

addPart("bar-end", 20, (run) => {
  async function download() {
    const { id } = run.view.result.best;
    try {
      const patch = await run.source.patch(run.id, numberOf(id));
      el("a", { href: URL.createObjectURL(patch), download: `${id}.patch` }).click();
      run.problem("download", null);
    } catch (error) {
      run.problem("download", error.message);
    }
  }

  const node = el("button#download.primary", { onclick: download });

  function draw({ result }) {
    node.hidden = numberOf(result.best.id) === 0;
    node.textContent = result.improved ? "Download patch" : "Download best so far";
  }

  return { node, draw };
});
