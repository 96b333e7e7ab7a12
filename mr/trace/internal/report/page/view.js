// What the charts show. Each change is announced with a "change" event.

// A Span is the visible part of an axis.
class Span {
  constructor(min, max, shortest) {
    Object.assign(this, { min, max, shortest: Math.min(shortest, max - min), from: min, to: max });
  }

  get length() { return this.to - this.from; }
  get whole() { return this.from === this.min && this.to === this.max; }
  at(part) { return this.from + part * this.length; }
  partOf(value) { return (value - this.from) / this.length; }

  // select shows what now lies between two parts of the span; those outside 0 to 1 zoom out or move.
  select(low, high) {
    const length = Math.max(this.shortest, (high - low) * this.length), middle = this.at((low + high) / 2);
    this.from = Math.max(this.min, Math.min(middle - length / 2, this.max - length));
    this.to = Math.min(this.max, this.from + length);
  }
}

const everything = [0, 1];
const zoomedAbout = (part, factor) => [part - part / factor, part + (1 - part) / factor];
const movedBy = (part) => [part, 1 + part];

class View extends EventTarget {
  constructor(workload) {
    super();
    this.workload = workload;
    this.picked = -1;
  }

  set(changes) {
    Object.assign(this, changes);
    this.dispatchEvent(new Event("change"));
  }

  setAllocator(allocator) {
    this.set({ allocator, y: new Span(0, Math.max(1, allocator.map.height), 64) });
  }

  setAxis(byTime) {
    const { positions, from, to } = this.workload.positions(byTime);
    this.set({ byTime, positions, x: new Span(from, to, byTime ? 100 : 4) });
  }

  select(across, up) {
    if (across !== everything && this.workload.history) this.x.select(...across);
    if (up !== everything) this.y.select(...up);
    this.set();
  }

  reset() {
    for (const span of [this.x, this.y]) Object.assign(span, { from: span.min, to: span.max });
    this.set({ picked: -1 });
  }

  // showPeak centres the peak, with a few hundred events around it.
  showPeak() {
    const { events, data: { peakEvent } } = this.workload, reach = Math.min(200, Math.ceil(events / 16));
    const around = [Math.max(0, peakEvent - reach), Math.min(events, peakEvent + reach)];
    this.select(around.map((event) => this.x.partOf(this.positions[event])), everything);
  }

  // eventAt returns the last event at or before a part of the width, or -1.
  eventAt(part) {
    const position = this.x.at(part);
    return search(this.workload.events, (i) => this.positions[i] > position) - 1;
  }
}
