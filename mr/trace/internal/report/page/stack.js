// Call stacks as lists and as text.

const mostFramesShown = 500, mostPathParts = 100;

const framesOf = (data, stack) => (data.stacks?.[stack] ?? []).map((i) => data.frames[i]);
const functionOf = (frame) => frame.short || frame.function;
const frameName = (frame) => `${functionOf(frame)} ${formatPlace(frame.place, 1)}`.trim();

const stackText = (frames) => frames.map((frame) => `${`${frame.function} ${frame.place}`.trim()}\n`).join("");

function frameRow(frame, brief, query) {
  const name = brief || !frame.library ? functionOf(frame) : frame.function;
  // A long path may wrap after each of its folders.
  const place = brief ? [formatPlace(frame.place)] :
    frame.place.split(/(?<=[\\/])/, mostPathParts).flatMap((part) => [part, element("wbr")]);
  return element(frame.library ? "li.library" : "li",
    element(query && frameMatches(frame, query) ? "mark" : "b", name), " ", element("span", ...place));
}

const moreFramesRow = (count) => count > 0 && element("li.library", `and ${plural(count, "more frame")}`);

// stackList shows a stack, innermost frame first. Each run of library frames is folded, so that the program's own
// frames fit on the screen. A run that matches the query is open.
function stackList(frames, query) {
  const shown = frames.slice(0, mostFramesShown), folds = frames.some((frame) => !frame.library), runs = [];
  for (const frame of shown) {
    if (folds && frame.library && runs.at(-1)?.[0].library) runs.at(-1).push(frame);
    else runs.push([frame]);
  }
  const rows = runs.map((run) => {
    if (!folds || !run[0].library) return frameRow(run[0], false, query);
    const fold = element("details", element("summary", plural(run.length, "library frame")),
      element("ol", ...run.map((frame) => frameRow(frame, false, query))));
    fold.open = Boolean(query) && run.some((frame) => frameMatches(frame, query));
    return element("li.fold", fold);
  });
  return element("ol.stack", ...rows, moreFramesRow(frames.length - shown.length));
}

// stackSummary shows the first few of the program's own frames or, if it has none, of all frames.
function stackSummary(frames, most) {
  const own = frames.filter((frame) => !frame.library), shown = (own.length ? own : frames).slice(0, most);
  return frames.length > 0 && element("ol.stack brief", ...shown.map((frame) => frameRow(frame, true)),
    moreFramesRow(frames.length - shown.length));
}

const copyStackButton = (frames) => frames.length > 0 && copyButton("Copy stack", () => stackText(frames));
