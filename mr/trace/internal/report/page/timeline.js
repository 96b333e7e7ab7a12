// Live bytes, stacked by colour, under the reserved ones.

class Timeline extends Chart {
  constructor(root, view) {
    super(root, view, false);
    const { peak, allocators } = this.workload.data;
    // One scale serves every allocator, so that a switch between them can be judged by eye.
    const tops = allocators.filter((a) => a.map).map((a) => Math.max(a.peakReserved, peak + a.unlisted));
    this.span = new Span(0, 1.12 * Math.max(1, ...tops), 1);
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
      columns.push({ event, sums: sums.slice() });
    }
    return columns;
  }

  paint(pen) {
    const { allocator, colouring } = this.view, { peak, peakEvent, failures } = this.workload.data;
    this.columns = this.sample();
    const outline = this.reservedOutline();
    pen.fillStyle = cssColour("--reserved");
    pen.fill(outline);

    pen.fillStyle = cssColour("--unlisted");
    pen.fillRect(0, this.yOf(allocator.unlisted), this.width, this.height);
    const colours = colouring.groups.map(({ colour }) => cssColour(colour));
    const snap = (y) => Math.round(y * devicePixelRatio) / devicePixelRatio;
    this.columns.forEach(({ sums }, x) => {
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

    for (const x of new Set(failures?.map(({ event }) => Math.round(this.xOf(event))))) this.rule(pen, x, "--danger");
    this.markPeak(pen, this.xOf(peakEvent), this.yOf(peak + allocator.unlisted));
    return true;
  }

  // reservedOutline closes below and beside the plot, so that only its top shows as a line.
  reservedOutline() {
    const path = new Path2D(), floor = this.height + 9;
    let y = floor;
    path.moveTo(-9, y);
    for (const { event, bytes } of this.view.allocator.reserved ?? []) {
      const x = event ? clamp(this.xOf(event) - (event === this.workload.events ? 6 : 0), -9, this.width + 9) : -9;
      path.lineTo(x, y);
      path.lineTo(x, (y = this.yOf(bytes)));
    }
    path.lineTo(this.width + 9, y);
    path.lineTo(this.width + 9, floor);
    return path;
  }

  markPeak(pen, x, y) {
    if (x < 0 || x > this.width) return;
    const text = `peak ${formatBytes(this.workload.data.peak)}`, dot = new Path2D();
    this.rule(pen, x, "--ink", [3, 3]);
    dot.arc(x, y, 3.5, 0, 2 * Math.PI);
    pen.fillStyle = cssColour("--ink");
    pen.fill(dot);
    pen.textAlign = x > this.width / 2 ? "right" : "left";
    pen.fillText(text, x + (x > this.width / 2 ? -6 : 7), 6);
  }

  paintOverlay() {}

  describe(pen, pointer) {
    const { view, workload } = this, column = this.columns[Math.min(Math.floor(pointer.x), this.columns.length - 1)];
    if (column.event < 0) return null;
    this.rule(pen, pointer.x, "--ink");
    const reserved = reservedAt(view.allocator, column.event);
    const failure = workload.data.failures?.find(({ event }) => Math.abs(this.xOf(event) - pointer.x) < 4);
    const parts = view.colouring.groups.map((group, i) => ({ ...group, bytes: column.sums[i] })).reverse();
    return element("div",
      element("h3", `${formatBytes(workload.live[column.event])} live`),
      factList({
        At: workload.moment(column.event),
        Reserved: reserved !== undefined && formatBytes(reserved),
        Failed: failure && `an allocation of ${formatBytes(failure.bytes)}`,
      }),
      element("ul.parts", ...parts.map(({ name, colour, bytes }) =>
        bytes > 0 && element("li", swatch(colour), element("span", name), element("b", formatBytes(bytes))))));
  }
}
