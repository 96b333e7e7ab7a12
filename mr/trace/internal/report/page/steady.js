// Which holders grew as a leak does between two moments.
//
// That time is cut into parts. A holder's floor in a part is the least that it had there, and a leak's floor rises
// several times and never falls. The time is cut in two ways, since a leak may be slow or may begin late.

const evenParts = 8, lateSteps = 16, leastRises = 3;

// steadyGrowers returns a boolean for each holder.
function steadyGrowers(workload, from, to) {
  const last = Math.min(to, workload.events - 1), even = cutByFrees(workload, from, last);
  // A failure is a part of its own, so that a short rise counts if it ended in one. Otherwise such a rise is more
  // likely to be a first step's optimizer state.
  const ending = workload.failures.event.includes(to) ? [last, last] : [last];
  const overall = countRises(workload, [from, ...even, ...ending]);
  const lately = countRises(workload, [...[from, ...cutBySteps(workload, from, last)].slice(-lateSteps), ...ending]);

  // Activations rise in the same way within one forward pass, so a holder must also keep half of its growth. The last
  // tenth of the history is left out, since a program may free even a leak when it shuts down.
  const before = tally(workload, from).bytes, after = tally(workload, to).bytes;
  const [kept] = floorsBetween(workload, [last, workload.start + 0.9 * workload.history]);
  return Array.from(overall, (rises, i) =>
    Math.max(rises, lately[i]) >= leastRises && after[i] > before[i] && kept[i] >= (before[i] + after[i]) / 2);
}

// cutByFrees returns the moments that divide the frees evenly. What is allocated in one burst, as weights are, thus
// falls into one part, however many events it takes.
function cutByFrees({ steps }, from, to) {
  const frees = [];
  for (let event = from + 1; event <= to; event++) if (steps[event] < 0) frees.push(event);
  const count = Math.min(evenParts - 1, frees.length);
  return Array.from({ length: count }, (_, i) => frees[Math.floor((frees.length * (i + 1)) / (count + 1))]);
}

// cutBySteps returns a moment in each step of a loop: where the live bytes have dropped by more than half of their
// deepest drop. A temporary block is too small for that, and the release of a step's activations is not.
function cutBySteps(workload, from, to) {
  const { live } = workload, cuts = [];
  let deepest = 0;
  for (let event = from + 1, high = workload.liveAt(from); event <= to; event++) {
    high = Math.max(high, live[event]);
    deepest = Math.max(deepest, high - live[event]);
  }
  for (let event = from + 1, high = workload.liveAt(from); event <= to; event++) {
    high = Math.max(high, live[event]);
    if (high - live[event] <= deepest / 2) continue;
    cuts.push(event);
    high = live[event];
  }
  return cuts;
}

// countRises returns how often each holder's floor rose from one part to the next, or -Infinity if it ever fell.
function countRises(workload, bounds) {
  const rises = new Float64Array(workload.data.holders.length), [first, ...later] = floorsBetween(workload, bounds);
  let before = first;
  for (const floors of later) {
    before.forEach((floor, i) => (rises[i] += floors[i] < floor ? -Infinity : floors[i] > floor));
    before = floors;
  }
  return rises;
}

// floorsBetween returns the holders' floors for each part. A part lies between two neighbouring bounds.
function floorsBetween(workload, [from, ...ends]) {
  const { change, blockAt, blocks: { holder } } = workload, { bytes } = tally(workload, from);
  let event = from + 1;
  return ends.map((end) => {
    const floors = bytes.slice();
    for (; event <= end; event++) {
      const i = holder[blockAt[event]];
      floors[i] = Math.min(floors[i], (bytes[i] += change[event]));
    }
    return floors;
  });
}
