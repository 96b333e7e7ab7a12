// Joins the parts, once every script of the page has run.

// offer fills a fieldset with a radio button for each [name, action], and returns a function that takes one by index.
function offer(id, choices) {
  const inputs = choices.map(([name, action]) => {
    const input = Object.assign(element("input"), { type: "radio", name: id, value: name, onchange: action });
    byId(id).append(element("label", input, element("span", name)));
    return input;
  });
  byId(id).hidden = choices.length < 2;
  return (index) => {
    inputs.forEach((input, i) => (input.checked = i === index));
    choices[index]?.[1]();
  };
}

function showCaptions(view) {
  const { workload, allocator: { map, name, reserved, unlisted }, colouring, picked } = view;
  const key = (colour, text) => element("li", swatch(colour), element("span", text));
  byId("legend").replaceChildren(...[
    ...colouring.groups.map((group) => key(group.colour, group.name)),
    unlisted > 0 && key("--unlisted", "live, but not listed"),
    (reserved?.length > 0 || map.reservedRanges) && key("--reserved", "reserved, not live"),
    workload.data.failures && key("--danger", "failed allocation"),
  ].filter(Boolean));
  const who = view.allocator === workload.data.allocators[0] ? "the program" : `“${name}”`;
  byId("reading").textContent = reserved?.length ? `the line is what ${who} had reserved` :
    dotted(`what ${who} reserved is not known`, !byId("allocator").hidden && "try another allocator");
  byId("map-about").textContent = map.madeUp ? "the trace has no usable addresses, so these are by first fit" :
    dotted(`as ${who} had them`, map.bands.length > 1 && "unused ranges left out");
  byId("picked").replaceChildren(picked < 0 ? "" : describeBlock(view, picked));
}

function showCharts(workload) {
  const { data, blocks } = workload, view = new View(workload);
  const paint = (colour) => () => view.set({ colouring: colour(workload) });
  const mapped = data.allocators.filter((a) => a.map), [recorded] = mapped;
  // A made-up map with nothing reserved says less than any replay.
  const allocators = recorded.map.madeUp && !recorded.peakReserved && mapped.length > 1 ? mapped.slice(1) : mapped;
  offer("allocator", allocators.map((a) => [a.name, () => view.setAllocator(a)]))(0);
  offer("axis", [
    ["events", () => view.setAxis(false)],
    ...(workload.duration > 0 ? [["time", () => view.setAxis(true)]] : []),
  ])(0);
  const colour = offer("colouring", [
    ["holder", paint(colourByHolder)],
    ["size", paint(colourBySize)],
    ...(blocks.stream.some((stream) => stream !== blocks.stream[0]) ? [["stream", paint(colourByStream)]] : []),
  ]);
  colour(data.holders[0].sized && data.holders.length > 40 ? 1 : 0); // ten of so many sizes would leave it grey

  const map = new BlockMap(byId("map"), view);
  if (workload.history) new Timeline(byId("timeline"), view);
  byId("history").hidden = byId("go-peak").hidden = !workload.history;
  byId("zoom-in").onclick = () => map.zoom(2);
  byId("zoom-out").onclick = () => map.zoom(1 / 2);
  byId("go-peak").onclick = () => view.showPeak();
  byId("reset").onclick = () => view.reset();
  matchMedia("(prefers-color-scheme: dark)").onchange = () => view.set();
  let shown = [];
  view.addEventListener("change", () => {
    const captioned = [view.allocator, view.colouring, view.picked];
    if (captioned.some((part, i) => part !== shown[i])) showCaptions(view);
    shown = captioned;
    byId("zoom-out").ariaDisabled = String(view.x.whole && view.y.whole);
  });
  view.set();

  showHolders(workload, (rank) => {
    colour(-1);
    view.set({ colouring: colourOneHolder(workload, rank) });
    byId("charts").scrollIntoView();
  });
}

async function main() {
  try {
    const workload = await Workload.load(JSON.parse(byId("data").textContent));
    showFigures(workload);
    showComparison(workload);
    if (workload.count > 0) showCharts(workload);
    byId("charts").hidden = workload.count === 0;
    byId("status").textContent = workload.count > 0 ? "" : "The trace has no blocks.";
  } catch (error) {
    byId("status").textContent = `This browser could not show the report: ${error}`;
    throw error;
  } finally {
    document.querySelector("main").ariaBusy = "false";
  }
}

queueMicrotask(main);
