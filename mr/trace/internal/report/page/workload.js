// The trace, in typed arrays, and the ways to search it.
//
// A moment is the index of an event, and stands for the state just after it. The start is the moment before the
// history's first event, which is -1 if no block is older. The end is one past the last event.

// unpack reverses Column.MarshalJSON. It avoids bit operators, which keep only 32 bits.
async function unpack({ length, packed }) {
  const text = atob(packed), zipped = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) zipped[i] = text.charCodeAt(i);
  const stream = new Response(zipped).body.pipeThrough(new DecompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const column = new Float64Array(length);
  for (let i = 0, at = 0, last = 0; i < length; i++) {
    const negative = bytes[at] & 1;
    let delta = (bytes[at] & 127) >> 1;
    for (let weight = 64; bytes[at++] > 127; weight *= 128) delta += (bytes[at] & 127) * weight;
    column[i] = last += negative ? -delta - 1 : delta;
  }
  return column;
}

async function unpackAll(columns) {
  const unpacked = {};
  for (const [name, column] of Object.entries(columns)) unpacked[name] = await unpack(column);
  return unpacked;
}

// search returns the first index below length that passes a test, which all later ones pass too; or length.
function search(length, test) {
  let low = 0;
  while (low < length) {
    const middle = (low + length) >>> 1;
    if (test(middle)) length = middle;
    else low = middle + 1;
  }
  return low;
}

class Workload {
  static async load(data) {
    for (const { map } of data.allocators) if (map) map.offsets = await unpack(map.offsets);
    return new Workload(data, await unpack(data.times), await unpackAll(data.blocks), await unpackAll(data.failures));
  }

  constructor(data, times, blocks, failures) {
    Object.assign(this, { data, times, blocks, failures, events: times.length, count: blocks.start.length });
    this.start = data.preexisting - 1;
    this.peak = Math.max(this.start, data.peakEvent);
    this.end = this.events;
    this.history = this.events - data.preexisting;
    this.duration = times.at(-1) ?? 0;
    this.blockAt = new Int32Array(this.events); // which each event allocates or frees
    this.change = new Float64Array(this.events); // in live bytes; none for a failure
    this.steps = new Int8Array(this.events); // likewise in live blocks

    // A tier has blocks of about one lifetime, oldest first, so that those live at a moment are neighbours.
    this.tiers = Array.from({ length: 33 }, (_, bits) => ({ longest: 2 ** bits, blocks: [] }));
    for (let block = 0; block < this.count; block++) {
      const start = blocks.start[block], end = blocks.end[block], size = blocks.size[block];
      this.tiers[32 - Math.clz32(end - start)].blocks.push(block);
      this.blockAt[start] = block;
      this.change[start] = size;
      this.steps[start] = 1;
      if (end === this.events) continue;
      this.blockAt[end] = block;
      this.change[end] = -size;
      this.steps[end] = -1;
    }
    let live = 0;
    this.live = this.change.map((change) => (live += change));
  }

  // visit calls back for each block that is live after any event from first to last, and says how many it looked at.
  visit(first, last, callback) {
    const { start, end } = this.blocks;
    let looked = 0;
    for (const { longest, blocks } of this.tiers) {
      let i = search(blocks.length, (i) => start[blocks[i]] > first - longest);
      for (; i < blocks.length && start[blocks[i]] <= last; i++, looked++) {
        if (end[blocks[i]] > first) callback(blocks[i]);
      }
    }
    return looked;
  }

  visitLive(moment, callback) {
    const event = Math.min(moment, this.events - 1);
    this.visit(event, event, callback);
  }

  liveAt(moment) { return this.live[Math.min(moment, this.events - 1)] ?? 0; }

  // positions places each event on an axis, and then the end. Margins show what is live before and after the history.
  positions(byTime) {
    const { preexisting } = this.data, length = byTime ? this.duration : this.history;
    const margin = Math.max(1, length / 100), positions = new Float64Array(this.events + 1);
    for (let i = preexisting; i < this.events; i++) positions[i] = byTime ? this.times[i] : i - preexisting + 1;
    positions[this.events] = length + margin;
    const from = (byTime ? 0 : 1) - margin;
    return { positions: positions.fill(from, 0, preexisting), from, to: length + margin };
  }

  // briefMoment names a moment by its time or, if the trace has no times, by its event.
  briefMoment(moment) {
    if (moment <= this.start) return "the start";
    if (moment >= this.end) return "the end";
    return this.duration ? formatTime(this.times[moment], this.duration / 1000) : this.eventName(moment);
  }

  moment(moment) {
    const timed = this.duration && moment > this.start && moment < this.end;
    return this.briefMoment(moment) + (timed ? ` (${this.eventName(moment)})` : "");
  }

  eventName(event) { return `event ${formatCount(event - this.start)}`; }

  allocationTime(block) {
    const event = this.blocks.start[block];
    return event > this.start ? this.moment(event) : "before the history";
  }

  lifetime(block) {
    const start = this.blocks.start[block], end = this.blocks.end[block];
    if (end === this.events) return "to the end";
    if (start < this.data.preexisting) return `until ${this.moment(end)}`;
    return dotted(this.duration && formatTime(this.times[end] - this.times[start]), plural(end - start, "event"));
  }
}

// reservedAt returns what an allocator had reserved at an event, if that is known.
function reservedAt({ reserved }, event) {
  const bytes = reserved?.[search(reserved.length, (i) => reserved[i].event > event) - 1]?.bytes;
  return bytes >= 0 ? bytes : undefined;
}

function addressOf({ bands, offsets }, block) {
  const band = bands[search(bands.length, (i) => bands[i].offset > offsets[block]) - 1];
  return `0x${(BigInt(band.addr) + BigInt(offsets[block] - band.offset)).toString(16)}`;
}
