// The line at the top that names the holder which grew, and leads to its blocks.

// findGrower returns the row of the holder that best explains the growth, with its moment and baseline; or undefined.
// A steady grower goes before a larger one, which may only have had a large batch, unless it is tiny beside that one.
// Growth that is not steady is worth a line only if it led to a failure.
function findGrower(workload) {
  const failure = workload.failures.event.at(-1);
  let largestAtFailure;
  for (const moment of [failure, workload.peak, workload.end].filter((each) => each !== undefined)) {
    const baseline = similarMoment(workload, moment);
    const rows = holdings(workload, moment, baseline).filter((row) => row.growth > 0)
      .map((row) => ({ ...row, moment, baseline })).sort((a, b) => b.growth - a.growth);
    const steady = rows.find((row) => row.steady && row.growth >= rows[0].growth / 20);
    if (steady) return steady;
    if (moment === failure) largestAtFailure = rows[0];
  }
  return largestAtFailure;
}

function showFinding(view, { holder, rank, growth, moreBlocks, steady, moment, baseline }) {
  const { workload } = view;
  const blocks = moreBlocks > 0 ? ` in ${plural(moreBlocks, "more block")}` : "";
  const made = element("button.card",
    element("span", element("span.link", "Show its blocks ›"),
      element("b", `${steady ? "Grew steadily" : "Grew most"}: ${formatChange(growth)}`),
      `${blocks}, from ${workload.briefMoment(baseline)} to ${workload.briefMoment(moment)}`),
    describeHolder(holder),
    element("span.muted caveat", steady ?
      "A leak grows like this, but so do a cache that is filling and the activations of one forward pass." :
      "The trace does not show it piling up from step to step. It may be a large batch or model, or a leak."));
  made.onclick = () => {
    byId("search").value = "";
    view.set({ found: null, order: "growth", autoBaseline: true });
    view.setMoment(moment);
    view.openHolder(rank);
    const row = byId("holders").querySelector("[aria-expanded=true]");
    row.focus({ preventScroll: true });
    row.parentElement.scrollIntoView({ block: "nearest" });
  };
  byId("finding").append(made);
  byId("finding").hidden = false;
}
