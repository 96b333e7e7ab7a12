// What both charts share: a plot with axes, a layer over it for what follows the pointer, and the gestures.
// The page's scripts are joined in the order of their names, so this one comes before those that extend it.

const gutter = { left: 68, right: 8, top: 8, bottom: 24 };
const clamp = (n, low, high) => Math.min(high, Math.max(low, n));

// ticks returns about so many round values in a span, and their step. Round bytes are powers of two.
function ticks({ from, to }, count, binary) {
  const rough = Math.max(1, (to - from) / Math.max(1, count)), power = 10 ** Math.floor(Math.log10(rough));
  const step = binary ? 2 ** Math.ceil(Math.log2(rough)) : power * [1, 2, 5, 10].find((n) => n * power >= rough);
  const first = Math.max(0, Math.ceil(from / step));
  return [Array.from({ length: Math.floor(to / step) - first + 1 }, (_, i) => (first + i) * step), step];
}

// A Chart's subclass has paint, paintOverlay, describe, click and the span that its y axis shows.
class Chart {
  constructor(root, view, zoomsUp) {
    Object.assign(this, { root, view, zoomsUp, workload: view.workload, pointer: null, drag: null });
    [this.pen, this.overlay] = [...root.children].map((canvas) => canvas.getContext("2d"));
    view.addEventListener("change", () => this.invalidate());
    new ResizeObserver(() => this.invalidate()).observe(root);
    for (const type of ["pointerdown", "pointermove", "pointerup", "pointerleave", "wheel", "keydown"]) {
      root.addEventListener(type, (event) => this[type](event), { passive: false });
    }
    root.addEventListener("pointercancel", () => this.pointerleave());
    root.addEventListener("dblclick", () => view.reset());
  }

  invalidate() {
    this.root.ariaBusy = "true";
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      this.width = this.root.clientWidth - gutter.left - gutter.right;
      this.height = this.root.clientHeight - gutter.top - gutter.bottom;
      const finished = this.width <= 0 || this.draw();
      this.root.ariaBusy = String(!finished);
    });
  }

  // draw returns false if it has left a rough picture, for a later frame to refine.
  draw() {
    this.begin(this.pen);
    this.drawAxes();
    this.clip(this.pen);
    const finished = this.paint(this.pen);
    this.hover();
    return finished;
  }

  // begin clears a layer, and puts its origin at the top left of the plot.
  begin(pen) {
    pen.canvas.width = Math.round(this.root.clientWidth * devicePixelRatio);
    pen.canvas.height = Math.round(this.root.clientHeight * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.translate(gutter.left, gutter.top);
    pen.font = `11px ${getComputedStyle(this.root).fontFamily}`;
    pen.textBaseline = "middle";
  }

  clip(pen) {
    pen.beginPath();
    pen.rect(0, 0, this.width, this.height);
    pen.clip();
  }

  xOf(moment) { return this.view.x.partOf(this.view.positionOf(moment)) * this.width; }
  yOf(bytes) { return (1 - this.span.partOf(bytes)) * this.height; }

  drawAxes() {
    const { pen, view } = this, grid = cssColour("--line"), ink = cssColour("--muted");
    const [levels, rise] = ticks(this.span, this.height / 40, true);
    pen.textAlign = "right";
    for (const bytes of levels) {
      const y = Math.round(this.yOf(bytes));
      pen.fillStyle = grid;
      pen.fillRect(-4, y, this.width + 4, 1);
      pen.fillStyle = ink;
      pen.fillText(formatBytes(bytes, rise), -8, y, gutter.left - 8);
    }
    const [moments, run] = ticks(view.x, this.width / (this.width < 500 ? 70 : 100));
    pen.textAlign = "center";
    for (const moment of this.workload.history ? moments : []) {
      const x = Math.round(view.x.partOf(moment) * this.width);
      const text = view.byTime && moment ? formatTime(moment, run) : formatCount(moment);
      pen.fillRect(x, this.height, 1, 4);
      pen.fillText(text, Math.min(x, this.width + gutter.right - pen.measureText(text).width / 2), this.height + 14);
    }
    pen.textAlign = "left";
  }

  rule(pen, x, colour, dashes = []) {
    pen.strokeStyle = cssColour(colour);
    pen.lineWidth = 1;
    pen.setLineDash(dashes);
    pen.stroke(new Path2D(`M${Math.round(x) + 0.5} 0V${this.height}`));
    pen.setLineDash([]);
  }

  // markMoments draws the moment as a line, and the baseline as a dashed one.
  markMoments(pen) {
    if (!this.workload.history) return;
    const inside = (x) => (x >= 0 && x <= this.width ? clamp(x, 1, this.width - 2) : x);
    this.rule(pen, inside(this.xOf(this.view.baseline)), "--ink", [4, 3]);
    this.rule(pen, inside(this.xOf(this.view.moment)), "--ink");
  }

  // hover redraws all that depends on the pointer.
  hover() {
    const { overlay, drag, pointer } = this;
    if (!(this.width > 0)) return; // nothing is drawn yet
    this.begin(overlay);
    this.clip(overlay);
    this.paintOverlay(overlay);
    if (!pointer) return;
    showTip(!drag?.moved && this.describe(overlay, pointer), pointer.event);
    if (!drag?.moved || drag.moves) return;
    const [[left, right], [low, high]] = this.selection();
    const box = [left * this.width, (1 - high) * this.height, (right - left) * this.width, (high - low) * this.height];
    overlay.strokeStyle = cssColour("--ink");
    overlay.fillStyle = `${cssColour("--ink")}22`;
    overlay.fillRect(...box);
    overlay.strokeRect(...box);
  }

  // selection returns the dragged parts of both axes. A drag along one axis leaves the other whole.
  selection() {
    const { drag: { from }, pointer: to } = this;
    const between = (a, b, pixels) => (Math.abs(a - b) * pixels < 8 ? everything : [Math.min(a, b), Math.max(a, b)]);
    return [between(from.across, to.across, this.width), between(from.up, to.up, this.zoomsUp ? this.height : 0)];
  }

  locate(event) {
    const { left, top } = this.root.getBoundingClientRect();
    const x = clamp(event.clientX - left - gutter.left, 0, this.width);
    const y = clamp(event.clientY - top - gutter.top, 0, this.height);
    return { event, x, y, across: x / this.width, up: 1 - y / this.height };
  }

  select(across, up) { this.view.select(across, this.zoomsUp ? up : everything); }

  pointerdown(event) {
    if (event.button > 1) return;
    this.pointer = this.locate(event);
    this.drag = { from: this.pointer, moves: event.shiftKey || event.button === 1, moved: false };
    this.root.setPointerCapture(event.pointerId);
  }

  pointermove(event) {
    const { drag, pointer: last } = this, now = (this.pointer = this.locate(event));
    if (drag) drag.moved ||= Math.hypot(now.x - drag.from.x, now.y - drag.from.y) > 4;
    if (drag?.moves && drag.moved) this.select(movedBy(last.across - now.across), movedBy(last.up - now.up));
    this.hover();
  }

  pointerup() {
    const { drag } = this;
    if (drag && !drag.moved) this.click(this.pointer);
    else if (drag && !drag.moves) this.select(...this.selection());
    this.drag = null;
  }

  pointerleave() {
    this.pointer = this.drag = null;
    showTip(null);
    this.hover();
  }

  // A plain wheel is left to scroll the page.
  wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { across, up } = this.locate(event), pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    const factor = 2 ** clamp(-pixels / 150, -1, 1);
    this.select(zoomedAbout(across, factor), zoomedAbout(up, factor));
  }

  zoom(factor) { this.select(zoomedAbout(0.5, factor), zoomedAbout(0.5, factor)); }

  keys() {
    return {
      "+": () => this.zoom(2),
      "=": () => this.zoom(2),
      "-": () => this.zoom(1 / 2),
      0: () => this.view.reset(),
    };
  }

  keydown(event) {
    const action = this.keys()[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action(event);
  }
}

function showTip(content, pointer) {
  const tip = byId("tip"), { clientWidth, clientHeight } = document.documentElement, gap = 14;
  tip.hidden = !content;
  if (!content) return;
  tip.replaceChildren(content);
  const beside = (at, size, room) => (at + gap + size < room ? at + gap : Math.max(4, at - gap - size));
  const x = beside(pointer.clientX, tip.offsetWidth, clientWidth);
  tip.style.translate = `${x}px ${beside(pointer.clientY, tip.offsetHeight, clientHeight)}px`;
}
