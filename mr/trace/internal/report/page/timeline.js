// Live bytes, stacked by colour, under the reserved ones. It is also where the reader chooses moments.

class Timeline extends Chart {
  constructor(root, view) {
    super(root, view, false);
    const { peak, allocators } = this.workload.data;
    // One scale serves every allocator, so that a switch between them can be judged by eye.
    const tops = allocators.filter((a) => a.map).map((a) => Math.max(a.peakReserved, peak + a.unlisted));
    this.span = new Span(0, 1.2 * Math.max(1, ...tops), 1);
  }

  // fullest returns the event with most live bytes in the pixel column at x, so that no spike is lost; or -1.
  fullest(x) {
    const { live } = this.workload, last = this.view.eventAt((x + 1) / this.width);
    let best = this.view.eventAt(x / this.width);
    for (let event = best + 1; event <= last; event++) if (best < 0 || live[event] > live[best]) best = event;
    return best;
  }

  // sample returns the live bytes of each colour in each pixel column.
  sample() {
    const { change, blockAt } = this.workload, { groups, groupOf } = this.view.colouring;
    const sums = new Float64Array(groups.length), columns = [];
    for (let x = 0, next = 0; x < this.width; x++) {
      const event = this.fullest(x);
      for (; next <= event; next++) sums[groupOf[blockAt[next]]] += change[next];
      columns.push(sums.slice());
    }
    return columns;
  }

  paint(pen) {
    const { allocator, colouring } = this.view, { data: { peak, peakEvent, peakUnknown }, failures } = this.workload;
    const outline = this.reservedOutline();
    pen.fillStyle = cssColour("--reserved");
    pen.fill(outline);

    pen.fillStyle = cssColour("--unlisted");
    pen.fillRect(0, this.yOf(allocator.unlisted), this.width, this.height);
    const colours = colouring.groups.map(({ colour }) => cssColour(colour));
    const snap = (y) => Math.round(y * devicePixelRatio) / devicePixelRatio;
    this.sample().forEach((sums, x) => {
      let below = allocator.unlisted;
      sums.forEach((bytes, group) => {
        const bottom = snap(this.yOf(below)), top = snap(this.yOf((below += bytes)));
        if (top === bottom) return;
        pen.fillStyle = colours[group];
        pen.fillRect(snap(x), top, snap(x + 1) - snap(x), bottom - top);
      });
    });
    pen.strokeStyle = cssColour("--ink");
    pen.lineWidth = 1.5;
    pen.stroke(outline);

    for (const x of new Set(failures.event.map((event) => Math.round(this.xOf(event))))) this.markFailure(pen, x);
    if (!peakUnknown) this.markPeak(pen, this.xOf(peakEvent), this.yOf(peak + allocator.unlisted));
    return true;
  }

  // reservedOutline closes below and beside the plot, so that only its top shows as a line. Where the level is
  // unknown, the line drops out of sight.
  reservedOutline() {
    const path = new Path2D(), floor = this.height + 9;
    let y = floor;
    path.moveTo(-9, y);
    for (const { event, bytes } of this.view.allocator.reserved ?? []) {
      const x = event ? clamp(this.xOf(event) - (event === this.workload.end ? 6 : 0), -9, this.width + 9) : -9;
      path.lineTo(x, y);
      path.lineTo(x, (y = bytes < 0 ? floor : this.yOf(bytes)));
    }
    path.lineTo(this.width + 9, y);
    path.lineTo(this.width + 9, floor);
    return path;
  }

  markPeak(pen, x, y) {
    const dot = new Path2D();
    dot.arc(x, y, 3.5, 0, 2 * Math.PI);
    pen.fillStyle = cssColour("--ink");
    pen.fill(dot);
  }

  markFailure(pen, x) {
    this.rule(pen, x, "--danger");
    pen.fillStyle = cssColour("--danger");
    pen.fill(new Path2D(`M${x - 4.5} 0h10l-5 9z`));
  }

  paintOverlay(pen) {
    const [baseline, moment] = [this.view.baseline, this.view.moment].map((each) => this.xOf(each));
    this.markMoments(pen);
    // The names lie between the lines where there is room, and otherwise point away from each other.
    const outwards = Math.abs(moment - baseline) < 130, towardsMoment = moment >= baseline ? 1 : -1;
    const side = outwards ? -towardsMoment : towardsMoment;
    pen.fillStyle = cssColour("--ink");
    for (const [text, x, direction] of [["baseline", baseline, side], ["moment", moment, -side]]) {
      const width = pen.measureText(text).width, left = direction > 0 ? x + 8 : x - 8 - width;
      if (x >= 0 && x <= this.width && left >= 0 && left + width <= this.width) pen.fillText(text, left, 6);
    }
  }

  // momentAt returns a failure within a few pixels of x, or else the fullest moment of that column.
  momentAt(x) {
    const reach = 3, { failures: { event }, start } = this.workload;
    const near = event[search(event.length, (i) => this.xOf(event[i]) >= x - reach)];
    if (near !== undefined && this.xOf(near) <= x + reach) return near;
    return Math.max(start, this.fullest(Math.min(Math.floor(x), this.width - 1)));
  }

  describe(pen, pointer) {
    const { view, workload } = this, moment = this.momentAt(pointer.x), { groups, groupOf } = view.colouring;
    const failure = workload.failures.event.indexOf(moment), sums = groups.map(() => 0);
    workload.visitLive(moment, (block) => (sums[groupOf[block]] += workload.blocks.size[block]));
    this.rule(pen, pointer.x, "--muted");
    const parts = groups.map(({ name, colour }, i) =>
      sums[i] > 0 && element("li", swatch(colour), element("span", name), element("b", formatBytes(sums[i]))));
    return element("div",
      element("h3", `${formatBytes(workload.liveAt(moment))} live`),
      factList({
        At: workload.moment(moment),
        Reserved: formatKnownBytes(reservedAt(view.allocator, Math.max(0, moment))),
        Failed: failure >= 0 && `a request for ${formatBytes(workload.data.failedBytes[failure].size)}`,
      }),
      element("ul.parts", ...parts.reverse()));
  }

  click({ x, event }) {
    if (event.shiftKey) this.view.setBaseline(this.momentAt(x));
    else this.view.setMoment(this.momentAt(x));
  }

  // step moves the moment by a fiftieth of the events in view or, if fine, by one event.
  step(direction, fine) {
    const { view, workload: { start, end } } = this;
    const events = fine ? 1 : Math.max(1, Math.round((view.eventAt(1) - view.eventAt(0)) / 50));
    view.setMoment(clamp(view.moment + direction * events, start, end));
  }

  // The keys zoom about the moment, where that is in view.
  zoom(factor) {
    const part = this.xOf(this.view.moment) / this.width;
    this.select(zoomedAbout(part >= 0 && part <= 1 ? part : 0.5, factor), everything);
  }

  keys() {
    const { view, workload } = this;
    return {
      ...super.keys(),
      arrowleft: (event) => this.step(-1, event.shiftKey),
      arrowright: (event) => this.step(1, event.shiftKey),
      home: () => view.setMoment(workload.start),
      end: () => view.setMoment(workload.end),
      b: () => view.setBaseline(view.moment),
    };
  }
}
