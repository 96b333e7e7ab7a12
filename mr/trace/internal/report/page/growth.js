// What each holder has at a moment, and how that differs from a baseline.

// tally returns the live bytes and blocks of each holder. Given matches, it counts only those blocks.
function tally(workload, moment, matches) {
  const { size, holder } = workload.blocks, holders = workload.data.holders.length;
  const bytes = new Float64Array(holders), blocks = new Int32Array(holders);
  workload.visitLive(moment, (block) => {
    if (matches && !matches[block]) return;
    bytes[holder[block]] += size[block];
    blocks[holder[block]]++;
  });
  return { bytes, blocks };
}

// similarMoment returns the default baseline for a moment: the earliest one at which the fewest holders have another
// number of blocks. In a loop, that is the same point of the first step after the warm-up. Weights, optimizer state and
// a step's activations then cancel out, and what piles up is left.
//
// It looks only at the part of the history that has the first half of the frees, since the moments just before this
// one are similar too. Counting frees and not events keeps a long start-up from using up that part.
function similarMoment(workload, moment) {
  const { start, steps, blockAt, blocks: { holder } } = workload, last = Math.min(moment, workload.events - 1);
  let frees = 0;
  for (let event = start + 1; event <= last; event++) if (steps[event] < 0) frees++;

  const wanted = tally(workload, moment).blocks;
  const surplus = tally(workload, start).blocks.map((count, i) => count - wanted[i]);
  let differing = surplus.reduce((sum, count) => sum + (count !== 0), 0), fewest = differing, best = start;
  for (let event = start + 1, left = Math.floor(frees / 2); left > 0; event++) {
    const i = holder[blockAt[event]];
    if (surplus[i] !== 0) differing--;
    if ((surplus[i] += steps[event]) !== 0) differing++;
    if (steps[event] < 0) left--;
    if (differing < fewest) [fewest, best] = [differing, event];
  }
  return best;
}

// steadyGrowers says of each holder whether it grew as a leak does between two moments. It cuts that time into parts,
// and takes the least that the holder had in each: that must never fall, and must rise several times. Activations do
// the same within one forward pass, so the holder must also keep half of its growth until late in the history.
function steadyGrowers(workload, from, to) {
  const parts = 8, leastRises = 3, { change, blockAt, blocks: { holder } } = workload;
  const first = tally(workload, from).bytes, bytes = first.slice(), rises = new Float64Array(bytes.length);
  let event = from + 1;
  const floorsUntil = (moment) => {
    const floors = bytes.slice();
    for (; event <= moment; event++) {
      const i = holder[blockAt[event]];
      floors[i] = Math.min(floors[i], (bytes[i] += change[event]));
    }
    return floors;
  };

  const length = Math.min(to, workload.events - 1) - from;
  // A failure is a part of its own, so that a short rise counts if it ended in one. Otherwise such a rise is more
  // likely to be a first step's optimizer state.
  const lastPart = workload.failures.event.includes(to) ? parts + 1 : parts;
  for (let part = 1, before = null; part <= lastPart; part++) {
    const floors = floorsUntil(from + (length * Math.min(part, parts)) / parts);
    before?.forEach((floor, i) => (rises[i] += floors[i] < floor ? -Infinity : floors[i] > floor));
    before = floors;
  }
  // The last tenth is left out, since a program may free even a leak when it shuts down.
  const last = bytes.slice(), kept = floorsUntil(workload.start + 0.9 * workload.history);
  return Array.from(rises, (count, i) =>
    count >= leastRises && last[i] > first[i] && kept[i] >= (first[i] + last[i]) / 2);
}

// holdings returns a row for each holder, in the order of their ranks.
function holdings(workload, moment, baseline, matches) {
  const now = tally(workload, moment, matches), before = tally(workload, baseline, matches);
  const steady = steadyGrowers(workload, baseline, moment);
  return workload.data.holders.map((holder, rank) => ({
    holder, rank, bytes: now.bytes[rank], blocks: now.blocks[rank],
    growth: now.bytes[rank] - before.bytes[rank], moreBlocks: now.blocks[rank] - before.blocks[rank],
    steady: steady[rank] && now.bytes[rank] > before.bytes[rank],
  }));
}

// blocksOf lists a holder's blocks that are live at a moment, or all its blocks if none is. Those that are newer than
// the baseline come first, and among them the largest.
function blocksOf(workload, rank, moment, baseline, matches) {
  const { holder, size, start } = workload.blocks, list = [];
  const collect = (block) => holder[block] === rank && (!matches || matches[block]) && list.push(block);
  workload.visitLive(moment, collect);
  const live = list.length > 0;
  if (!live) workload.visit(0, workload.events, collect);
  list.sort((a, b) => (start[b] > baseline) - (start[a] > baseline) || size[b] - size[a] || b - a);
  return { live, list };
}
