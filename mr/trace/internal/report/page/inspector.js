// The picked block and its stack: beside the page in a wide window, and over its foot in a narrow one.

const inspectorIsBeside = () => getComputedStyle(byId("inspector")).position === "sticky";

function blockTitle({ workload, colouring }, block) {
  const size = workload.blocks.size[block];
  return element("h3", swatch(colouring.groups[colouring.groupOf[block]].colour), formatBytes(size),
    size >= 1024 && element("span.muted", plural(size, "byte")));
}

function blockFacts({ workload, allocator }, block) {
  const { blocks, data } = workload;
  return factList({
    Label: data.labels?.[blocks.label[block]],
    On: data.streams[blocks.stream[block]],
    Address: !allocator.map.madeUp && addressOf(allocator.map, block),
    Allocated: workload.history > 0 && workload.allocationTime(block),
    Lives: workload.history > 0 && workload.lifetime(block),
  });
}

function showInspector(view) {
  const { data, blocks } = view.workload, inspector = byId("inspector");
  let opener = null; // what had the focus when the block was picked
  const close = () => {
    const next = inspector.contains(document.activeElement) && (opener?.isConnected ? opener : byId("search"));
    view.set({ picked: -1 });
    if (next) next.focus();
  };
  inspector.hidden = false;
  byId("unpick").onclick = close;
  addEventListener("keydown", (event) => event.key === "Escape" && event.target !== byId("search") && close());

  view.watch(["picked", "allocator", "colouring"], () => {
    const { picked, found } = view;
    document.documentElement.classList.toggle("has-picked", picked >= 0);
    if (picked < 0) return byId("picked").replaceChildren();
    const frames = framesOf(data, blocks.stack[picked]);
    byId("picked").replaceChildren(blockTitle(view, picked), blockFacts(view, picked), ...(frames.length ? [
      element("div.heading", element("h3", "Stack", element("span.muted", "innermost first")), copyStackButton(frames)),
      stackList(frames, found?.query),
    ] : [element("p.muted", "The trace has no stack for it.")]));
  });
  view.watch(["picked"], () => {
    opener = document.activeElement.closest("main *");
    inspector.scrollTop = 0;
    if (view.picked >= 0 && !inspectorIsBeside()) opener?.scrollIntoView({ block: "nearest" }); // it may be covered
  });
}
