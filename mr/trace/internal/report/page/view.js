// What the page shows. Each change is announced with a "change" event.

// A Span is the visible part of an axis.
class Span {
  constructor(min, max, shortest) {
    Object.assign(this, { min, max, shortest: Math.min(shortest, max - min), from: min, to: max });
  }

  get length() { return this.to - this.from; }
  get whole() { return this.from === this.min && this.to === this.max; }
  at(part) { return this.from + part * this.length; }
  partOf(value) { return (value - this.from) / this.length; }

  includes(value) { return this.from <= value && value <= this.to; }
  centre(value) { this.select(this.partOf(value) - 0.5, this.partOf(value) + 0.5); }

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
    Object.assign(this, {
      workload,
      failure: workload.failures.event.length - 1, // the one shown; the last is the one that the run did not survive
      autoBaseline: true, // the baseline follows the moment
      found: null, // what the search gave
      opened: -1, // the rank of the holder whose blocks are listed
      picked: -1, // the block whose stack is shown
    });
  }

  // colouring is the palette that the reader chose, unless a search marks its blocks.
  get colouring() { return this.found ? (this.found.colouring ??= colourMatches(this)) : this.palette; }

  set(changes) {
    Object.assign(this, changes);
    this.dispatchEvent(new Event("change"));
  }

  // watch calls back now, and whenever one of the named properties has changed.
  watch(names, callback) {
    let seen = null;
    const check = () => {
      const values = names.map((name) => this[name]), changed = values.some((value, i) => !seen || value !== seen[i]);
      seen = values;
      if (changed) callback();
    };
    this.addEventListener("change", check);
    check();
  }

  setMoment(moment) {
    const { workload } = this, failure = workload.failures.event.indexOf(moment);
    if (this.x && !this.x.includes(this.positionOf(moment))) this.x.centre(this.positionOf(moment));
    this.set({
      moment, failure: failure < 0 ? this.failure : failure,
      baseline: this.autoBaseline ? similarMoment(workload, moment) : this.baseline,
    });
  }

  // setBaseline fixes the baseline or, given null, lets it follow the moment again.
  setBaseline(baseline) {
    this.set({ autoBaseline: baseline === null, baseline: baseline ?? similarMoment(this.workload, this.moment) });
  }

  setFailure(failure) {
    if (this.workload.count > 0) this.setMoment(this.workload.failures.event[failure]);
    else this.set({ failure });
  }

  blocksOf(rank) { return blocksOf(this.workload, rank, this.moment, this.baseline, this.found?.matches); }

  openHolder(rank) {
    this.set({ opened: rank });
    this.set({ picked: this.blocksOf(rank).list[0] });
  }

  positionOf(moment) { return this.positions[moment] ?? this.x.min; }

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
    this.set();
  }

  // eventAt returns the last event at or before a part of the width, or -1.
  eventAt(part) {
    const position = this.x.at(part);
    return search(this.workload.events, (i) => this.positions[i] > position) - 1;
  }
}
