// The parts of the page that are text: the figures, the holders and the comparison.

// bar draws parts of a whole from the left, each as [part, colour].
function bar(...parts) {
  return element("span.bar", ...parts.map(([part, colour]) => {
    const piece = swatch(colour);
    piece.style.width = `${100 * Math.max(0, part)}%`;
    return piece;
  }));
}

const aboveLive = (data, { peakReserved, unlisted }) => peakReserved / Math.max(1, data.peak + unlisted) - 1;

function showFigures(workload) {
  const { data, history, count, events, blocks } = workload, [recorded] = data.allocators;
  const figure = (name, value, note) => element("div.card", element("dt", name), element("dd", value),
    note && element("dd.muted", note));
  const kept = blocks.end.reduce((sum, end) => sum + (end === events), 0), failures = data.failures?.length ?? 0;
  const streams = new Set(blocks.stream).size;
  const failed = failures > 0 &&
    figure("Failed allocations", formatCount(failures), `the first of ${formatBytes(data.failures[0].bytes)}`);
  if (failed) failed.classList.add("danger");
  byId("figures").append(...[
    figure(history ? "Peak live" : "Live", formatBytes(data.peak),
      history > 0 && (data.peakEvent < data.preexisting ? "from the start" : `at ${workload.moment(data.peakEvent)}`)),
    recorded.peakReserved > 0 && figure(history ? "Peak reserved" : "Reserved", formatBytes(recorded.peakReserved),
      `${formatPercent(aboveLive(data, recorded))} above live, as recorded`),
    history > 0 && figure("Live at the end", formatBytes(workload.live.at(-1)), `in ${plural(kept, "block")}`),
    figure(history ? "Allocations" : "Blocks", formatCount(count), `on ${plural(streams, "stream")}`),
    failed,
  ].filter(Boolean));

  const span = workload.duration ? ` in ${formatTime(workload.duration)}` : "";
  byId("about").append(dotted(...(data.about ?? []), history ? plural(history, "event") + span : "no history"));
  byId("notes").append(...(data.notes ?? []).map((note) => element("li", note)));
}

// showHolders lists the holders a page at a time. It calls back with the rank of one that the reader wants mapped.
function showHolders(workload, showOnMap) {
  const { data } = workload, holders = (data.holders ?? []).filter((holder) => holder.blocks > 0);
  const list = byId("holders"), more = byId("more");
  byId("peak").hidden = holders.length === 0;
  byId("peak-about").append(dotted(
    `${formatBytes(data.peak)} in ${plural(holders.reduce((sum, holder) => sum + holder.blocks, 0), "block")}`,
    holders.some((holder) => holder.sized) && "by size, where there is no stack or label"));

  function row(holder, rank) {
    const button = element("button", "Show on the map");
    button.onclick = () => showOnMap(rank);
    return element("details",
      element("summary",
        element("span.name", element("b", holder.name), " ", element("span.muted", formatPlace(holder.place))),
        bar([holder.bytes / Math.max(1, holders[0].bytes), seriesColour(rank)]),
        element("b.number", formatBytes(holder.bytes)),
        element("span.number muted", formatPercent(holder.bytes / Math.max(1, data.peak))),
        element("span.number muted", plural(holder.blocks, "block"))),
      element("div", stackList(data, holder.stack), button));
  }

  function extend(count) {
    const from = list.children.length;
    list.append(...holders.slice(from, from + count).map((holder, i) => row(holder, from + i)));
    const rest = holders.slice(from + count), bytes = rest.reduce((sum, holder) => sum + holder.bytes, 0);
    more.textContent = `${formatCount(rest.length)} more, with ${formatBytes(bytes)}`;
    more.hidden = rest.length === 0;
  }
  more.onclick = () => extend(50);
  extend(seriesColours);
}

function showComparison({ data }) {
  const section = byId("comparison"), [recorded] = data.allocators;
  const rows = data.allocators.filter((a) => a !== recorded || a.peakReserved > 0);
  const widest = Math.max(1, data.peak, ...rows.map((a) => a.peakReserved));
  const counted = rows.some((a) => a.callsPerOp > 0);
  const headings = [...section.querySelectorAll("th")].map((th) => th.textContent);
  const cell = (column, text) => {
    const made = element(text ? "td.number" : "td.number muted unknown", text || "–");
    made.dataset.heading = headings[column];
    return made;
  };
  section.hidden = data.allocators.length === 1;
  byId("replayed-on").append(data.replayedOn ? `replayed on ${data.replayedOn}` : "");
  byId("bar-key").append(swatch("--series-0"), "live", swatch("--series-1"), "above live");
  byId("verdict").append(verdict(data));
  section.querySelector("tbody").append(...rows.map((a) => {
    const name = element("th", a.name, element("span.muted", a.about)), live = data.peak + a.unlisted;
    name.scope = "row";
    const smallest = cell(4, a.minCapacity && formatCapacity(a.minCapacity));
    if (a.error) {
      const failure = Object.assign(element("td.failed", a.error), { colSpan: 3 });
      return element("tr", name, failure, smallest, cell(5), cell(6));
    }
    return element("tr", name,
      element("td.bars", a.peakReserved > 0 && bar(
        [Math.min(data.peak, a.peakReserved) / widest, "--series-0"],
        [a.unlisted / widest, "--unlisted"],
        [(a.peakReserved - live) / widest, "--series-1"])),
      cell(2, a.peakReserved && formatBytes(a.peakReserved)),
      cell(3, a.peakReserved && formatPercent(aboveLive(data, a))),
      smallest,
      cell(5, a.nsPerOp && formatTime(Math.round(a.nsPerOp))),
      cell(6, counted && a.nsPerOp > 0 && a.callsPerOp.toFixed(2)));
  }));
  // An error spans the first figures, so the last three columns are counted from the end.
  for (const fromEnd of [1, 2, 3]) {
    const [heading, ...cells] = section.querySelectorAll(`tr > :nth-last-child(${fromEnd})`);
    if (cells.every((cell) => cell.matches(".unknown"))) for (const empty of [heading, ...cells]) empty.hidden = true;
  }
}

// verdict names the best of the resources whose placement is known, by the smallest device if that was searched for.
function verdict(data) {
  const replayed = data.allocators.slice(1), sized = replayed.filter((a) => a.minCapacity > 0);
  const placed = replayed.filter((a) => a.map && a.peakReserved > 0);
  const least = (list, key) => list.reduce((a, b) => (b[key] < a[key] ? b : a));
  if (sized.length > 0) {
    const { name, minCapacity } = least(sized, "minCapacity");
    const besides = data.allocators[0].unlisted > 0 ? ", besides the memory that the file does not list" : "";
    return `With “${name}”, these blocks fit a device of ${formatCapacity(minCapacity)}${besides}.`;
  }
  if (placed.length === 0) return "";
  const { name, peakReserved } = least(placed, "peakReserved");
  return `With “${name}”, these blocks take ${formatBytes(peakReserved)} at most.`;
}
