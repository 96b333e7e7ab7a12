// Joins the parts, once every script of the page has run.

// showCharts draws both charts. The holder of the given rank, if any, gets the first colour.
function showCharts(view, favouredRank) {
  const { workload } = view, { data, blocks } = workload;
  const mapped = data.allocators.filter((a) => a.map), [recorded] = mapped;
  // A made-up map with nothing reserved says less than any replay.
  const allocators = recorded.map.madeUp && !recorded.peakReserved && mapped.length > 1 ? mapped.slice(1) : mapped;
  offer("allocator", allocators.map((a) => [a.name, () => view.setAllocator(a)]))(allocators[0].name);
  view.setAllocator(allocators[0]);
  const timeAxis = workload.duration > 0 && ["time", () => view.setAxis(true)];
  offer("axis", [["events", () => view.setAxis(false)], timeAxis])("events");
  view.setAxis(false);

  const palettes = { holder: () => colourByHolder(workload, favouredRank), size: () => colourBySize(workload) };
  if (blocks.stream.some((stream) => stream !== blocks.stream[0])) palettes.stream = () => colourByStream(workload);
  const paint = (name) => view.set({ palette: palettes[name]() });
  // Ten colours for so many sizes would leave the charts grey.
  const first = favouredRank === undefined && data.holders[0].sized && data.holders.length > 40 ? "size" : "holder";
  offer("colouring", Object.keys(palettes).map((name) => [name, () => paint(name)]))(first);
  paint(first);

  const map = new BlockMap(byId("map"), view);
  if (workload.history) new Timeline(byId("timeline"), view);
  byId("history").hidden = !workload.history;
  byId("addresses").hidden = false;
  byId("zoom-in").onclick = () => map.zoom(2);
  byId("zoom-out").onclick = () => map.zoom(1 / 2);
  byId("reset").onclick = byId("whole-history").onclick = () => view.reset();
  matchMedia("(prefers-color-scheme: dark)").onchange = () => view.set();
  view.watch(["allocator", "colouring"], () => showLegend(view));
  view.addEventListener("change", () => {
    for (const id of ["zoom-out", "reset", "whole-history"]) disable(byId(id), view.x.whole && view.y.whole);
  });
}

function showBlocks(view) {
  const { workload } = view, finding = findGrower(workload);
  nameHolders(workload.data);
  view.setMoment(finding?.moment ?? workload.failures.event.at(-1) ?? workload.peak);
  if (finding) showFinding(view, finding);
  view.set({ order: finding ? "growth" : "size" });
  showCharts(view, finding?.rank);
  showMoments(view);
  showSearch(view);
  new HolderList(view);
  showInspector(view);
  // Beside the page there is room for a stack from the start. Over the page it would be in the way.
  if (inspectorIsBeside()) view.set({ picked: view.blocksOf(finding?.rank ?? 0).list[0] });
  view.set();
}

async function main() {
  try {
    const workload = await Workload.load(JSON.parse(byId("data").textContent)), view = new View(workload);
    showFigures(workload);
    showFailures(view);
    showComparison(workload);
    if (workload.count > 0) showBlocks(view);
    byId("status").textContent = workload.count > 0 ? "" : "The trace has no blocks.";
  } catch (error) {
    byId("status").textContent = `This browser could not show the report: ${error}`;
    throw error;
  } finally {
    document.body.ariaBusy = "false";
  }
}

queueMicrotask(main);
