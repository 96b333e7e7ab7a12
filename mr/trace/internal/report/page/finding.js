// The line at the top that names the holder which grew, and leads to its blocks.

function showFinding(view, { holder, rank, growth, moreBlocks, steady }) {
  const { workload, moment, baseline } = view;
  const blocks = moreBlocks > 0 ? ` in ${plural(moreBlocks, "more block")}` : "";
  const made = element("button.card",
    element("span", element("span.link", "Show its blocks ›"),
      element("b", `${steady ? "Grew steadily" : "Grew most"}: ${formatChange(growth)}`),
      `${blocks}, from ${workload.briefMoment(baseline)} to ${workload.briefMoment(moment)}`),
    describeHolder(holder));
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
