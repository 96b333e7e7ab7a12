// Finds blocks by their label or by any frame of their stack.

const searchable = (text) => text.toLowerCase().replaceAll("\\", "/");

function frameMatches(frame, query) {
  frame.searchable ??= searchable(`${frame.function} ${frame.place}\n${frameName(frame)}`);
  return frame.searchable.includes(query);
}

// findBlocks returns { query, matches: 1 or 0 for each block, count, most: { bytes, event } }, or null for no query.
// The last is the most that those blocks hold at once.
function findBlocks(workload, text) {
  const { data, blocks, change, blockAt } = workload, query = searchable(text.trim());
  if (!query) return null;
  const frames = (data.frames ?? []).map((frame) => frameMatches(frame, query));
  const stacks = (data.stacks ?? []).map((stack) => stack?.some((frame) => frames[frame]));
  const labels = (data.labels ?? []).map((label) => searchable(label).includes(query));
  const holders = data.holders.map((holder) => searchable(holder.name).includes(query));

  const matches = new Uint8Array(workload.count), most = { bytes: 0, event: workload.start };
  let count = 0;
  for (let block = 0; block < matches.length; block++) {
    if (!stacks[blocks.stack[block]] && !labels[blocks.label[block]] && !holders[blocks.holder[block]]) continue;
    matches[block] = 1;
    count++;
  }
  for (let event = 0, bytes = 0; event < workload.events; event++) {
    if (matches[blockAt[event]]) bytes += change[event];
    if (bytes > most.bytes) [most.bytes, most.event] = [bytes, Math.max(event, workload.start)];
  }
  return { query, matches, count, most };
}

function showSearch(view) {
  const { workload } = view;
  byId("search").oninput = () => {
    view.set({ found: findBlocks(workload, byId("search").value) });
    byId("holding").scrollIntoView({ block: "nearest" }); // the results may be below the window
  };
  view.watch(["found"], () => {
    const { found } = view;
    if (!found?.count) return byId("matches").replaceChildren(found ? "No block matches." : "");
    const verb = found.count === 1 ? "matches" : "match", { bytes, event } = found.most;
    byId("matches").replaceChildren(...(workload.history ? [
      `${plural(found.count, "block")} of the whole trace ${verb}, with at most ${formatBytes(bytes)} live at once. `,
      button("Go to that moment", () => view.setMoment(event)),
    ] : []));
  });
}
