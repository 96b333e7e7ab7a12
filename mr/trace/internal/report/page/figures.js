// What the page says of the whole trace.

const aboveLive = (data, { peakReserved, unlisted }) => peakReserved / Math.max(1, data.peak + unlisted) - 1;

function showFigures(workload) {
  const { data, history, count, events, blocks } = workload, [recorded] = data.allocators;
  const figure = (name, value, note) => element("div.card", element("dt", name), element("dd", value),
    note && element("dd.muted", note));
  const kept = blocks.end.reduce((sum, end) => sum + (end === events), 0), lastReserved = reservedAt(recorded, events);
  const figures = history && !data.peakUnknown ? [
    figure("Peak live", formatBytes(data.peak), `at ${workload.moment(workload.peak)}`),
    recorded.peakReserved > 0 ?
      figure("Peak reserved", formatBytes(recorded.peakReserved),
        `${formatPercent(aboveLive(data, recorded))} above live, as recorded`) :
      figure("Peak reserved", "unknown", lastReserved > 0 && `${formatBytes(lastReserved)} at the end`),
    figure("Live at the end", formatBytes(workload.liveAt(events)), `in ${plural(kept, "block")}`),
    figure("Allocations", formatCount(count), `on ${plural(new Set(blocks.stream).size, "stream")}`),
  ] : [
    data.peakUnknown && figure("Peak live", "unknown", `the trace has ${history ? "too little" : "no"} history`),
    count > 0 && figure("Live", formatBytes(workload.liveAt(events)), `in ${plural(kept, "block")}`),
    (count > 0 || lastReserved > 0) && figure("Reserved", formatKnownBytes(lastReserved)),
  ];
  byId("figures").append(...figures.filter(Boolean));

  const span = workload.duration ? ` in ${formatTime(workload.duration)}` : "";
  byId("about").append(dotted(...(data.about ?? []), history ? plural(history, "event") + span : "no history"));
  const [verdict, ...reasons] = data.advice ?? [];
  if (verdict) byId("advice").append(element("b", verdict), " ", reasons.join(" "));
  byId("notes").append(...(data.notes ?? []).map((note) => element("li", note)));
}
