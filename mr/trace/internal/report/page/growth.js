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
