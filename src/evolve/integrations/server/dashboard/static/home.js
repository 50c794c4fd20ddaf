// The home page: the project's runs.

function openHome({ source, signal }) {
  (async () => {
    while (!signal.aborted) {
      const runs = await source.runs().catch(() => null);
      if (signal.aborted) return;
      if (runs?.length) return go({ run: runs[0].run }, { replace: true });
      if (runs) fill($("view"), notice("No runs yet", el("p", {}, "Start one with: python main.py --evolve")));
      await sleep(1000);
    }
  })();
  return () => {};
}
