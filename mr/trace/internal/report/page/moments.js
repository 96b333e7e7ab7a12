// The controls that choose the moment, the baseline and the order of the holders.

// offerMoments offers [name, function that gives the moment] pairs, and checks the one that gives the current value.
function offerMoments(view, id, choices, choose, current) {
  const check = offer(id, choices.map(([name, moment]) => [name, () => choose(moment())]));
  view.watch(["moment", "baseline", "autoBaseline", "failure"], () => {
    // Two names can stand for one moment. The one that the reader chose stays checked.
    const names = choices.filter(([, moment]) => moment() === current()).map(([name]) => name);
    check(names.find((name) => name === byId(id).querySelector(":checked")?.value) ?? names[0]);
  });
}

function showMoments(view) {
  const { failures, start, end, peak, history, data } = view.workload;
  const peakChoice = !data.peakUnknown && ["peak", () => peak];
  byId("moments").hidden = !history;
  offerMoments(view, "moment", [
    view.failure >= 0 && ["failure", () => failures.event[view.failure]],
    peakChoice, ["start", () => start], ["end", () => end],
  ].filter(Boolean), (moment) => view.setMoment(moment), () => view.moment);
  offerMoments(view, "baseline", [
    ["auto", () => null], ["start", () => start], peakChoice, ["this moment", () => view.moment],
  ].filter(Boolean), (baseline) => view.setBaseline(baseline), () => (view.autoBaseline ? null : view.baseline));
  byId("baseline").querySelector("label").title = "An early moment like this one, such as the same point of a step";

  const checkOrder = offer("order", ["growth", "size"].map((order) => [order, () => view.set({ order })]));
  view.watch(["order"], () => checkOrder(view.order));
}
