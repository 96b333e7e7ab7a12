// The table of how each resource fared on the trace.

function showComparison({ data }) {
  const section = byId("comparison"), [recorded] = data.allocators;
  const rows = data.allocators.filter((a) => a !== recorded || a.peakReserved > 0);
  const widest = Math.max(1, data.peak, ...rows.map((a) => a.peakReserved));
  const counted = rows.some((a) => a.callsPerOp > 0);
  if (data.peakUnknown) byId("reserved-heading").textContent = "Reserved";
  const headings = [...section.querySelectorAll("th")].map((th) => th.textContent);
  const cell = (column, text) => {
    const made = element(text ? "td.number" : "td.number muted unknown", text || "–");
    made.dataset.heading = headings[column];
    return made;
  };
  section.hidden = data.allocators.length === 1;
  byId("replayed-on").append(data.replayedOn ? `replayed on ${data.replayedOn}` : "");
  byId("bar-key").append(swatch("--series-1"), "live", swatch("--series-0"), "above live");
  section.querySelector("tbody").append(...rows.map((a) => {
    const name = element("th", a.name, element("span.muted", a.about)), live = data.peak + a.unlisted;
    name.scope = "row";
    const smallest = cell(4, a.minCapacity && formatBytes(a.minCapacity));
    if (a.error) {
      const failure = Object.assign(element("td.failed", a.error), { colSpan: 3 });
      return element("tr", name, failure, smallest, cell(5), cell(6));
    }
    return element("tr", name,
      element("td.bars", a.peakReserved > 0 && bar(
        [Math.min(data.peak, a.peakReserved) / widest, "--series-1"],
        [a.unlisted / widest, "--unlisted"],
        [(a.peakReserved - live) / widest, "--series-0"])),
      cell(2, a.peakReserved > 0 ? formatBytes(a.peakReserved) : "unknown"),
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
