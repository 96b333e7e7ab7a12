// The requests that failed, one at a time.

function showFailures(view) {
  const { data, failures } = view.workload, count = failures.event.length, [recorded] = data.allocators;
  if (count === 0) return;
  byId("failure").hidden = false;
  byId("failure-steps").hidden = count === 1;
  byId("failure").classList.toggle("several", count > 1);
  byId("earlier-failure").onclick = () => view.setFailure(Math.max(0, view.failure - 1));
  byId("later-failure").onclick = () => view.setFailure(Math.min(count - 1, view.failure + 1));

  view.watch(["failure"], () => {
    const { workload, failure } = view, event = failures.event[failure];
    const { size, live } = data.failedBytes[failure], reserved = reservedAt(recorded, event);
    const unlisted = live - workload.liveAt(event), frames = framesOf(data, failures.stack[failure]);
    byId("failure-title").textContent = `A request for ${formatBytes(size)} failed`;
    byId("failure-number").textContent = `failure ${formatCount(failure + 1)} of ${formatCount(count)}`;
    disable(byId("earlier-failure"), failure === 0);
    disable(byId("later-failure"), failure === count - 1);
    const facts = factList({
      At: workload.moment(event),
      Live: formatBytes(live) + (unlisted > 0 ? `, with ${formatBytes(unlisted)} that is not listed` : ""),
      Reserved: reserved >= live ? formatBytes(reserved) : "unknown",
      On: data.streams[failures.stream[failure]],
      Label: data.labels?.[failures.label[failure]],
    });
    const stack = frames.length ? stackList(frames) : element("p.muted", "The trace has no stack for it.");
    byId("failure-details").replaceChildren(facts, stack, copyStackButton(frames) || "");
  });
}
