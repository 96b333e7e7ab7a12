// Each block as a rectangle: across for as long as it lives, and up over the addresses that it takes.

const crowd = 50_000; // blocks in view, above which a gesture stretches the last picture until it pauses
const pauseMs = 120;

class BlockMap extends Chart {
  constructor(root, view) {
    super(root, view, true);
  }

  get span() { return this.view.y; }

  // boxes returns a function that puts a block's place, cut to the plot, in box; and says whether any is left.
  boxes(box) {
    const { start, end, size } = this.workload.blocks, { positions, x, y, allocator } = this.view;
    const { width, height } = this, { offsets } = allocator.map;
    const across = width / x.length, up = height / y.length, least = 0.05; // so that an instant leaves a mark
    return (block) => {
      const top = (y.to - offsets[block] - size[block]) * up, bottom = (y.to - offsets[block]) * up;
      if (bottom <= 0 || top >= height) return false;
      box.left = clamp((positions[start[block]] - x.from) * across, 0, width - least);
      box.right = clamp((positions[end[block]] - x.from) * across, box.left + least, width);
      box.top = clamp(top, 0, height - least);
      box.bottom = clamp(bottom, box.top + least, height);
      return true;
    };
  }

  // visit calls back with each block that shows between two pixel columns, and with its box.
  visit(left, right, callback) {
    const box = { left: 0.5, right: 0.5, top: 0.5, bottom: 0.5 }, place = this.boxes(box), { view, width } = this;
    const [first, last] = [left, right].map((x) => view.eventAt(x / width));
    return this.workload.visit(first, last, (block) => place(block) && callback(block, box));
  }

  paint(pen) {
    const { x, y, colouring } = this.view, last = this.picture;
    const scene = [x, y, colouring, this.width, this.height, devicePixelRatio, cssColour("--ink")];
    const sameScene = last?.scene.every((part, i) => part === scene[i]);
    const sameSpans = sameScene && [x.from, x.to, y.from, y.to].every((edge, i) => edge === last.edges[i]);
    const rough = sameScene && !sameSpans && last.looked > crowd && !this.paused;
    clearTimeout(this.timer);
    this.paused = false;
    if (rough) this.timer = setTimeout(() => this.refine(), pauseMs);
    else if (!sameSpans) this.picture = { scene, edges: [x.from, x.to, y.from, y.to], ...this.render() };

    const { canvas, edges, looked } = this.picture, top = this.yOf(edges[3]);
    const [left, right] = edges.slice(0, 2).map((edge) => x.partOf(edge) * this.width);
    pen.drawImage(canvas, left, top, right - left, this.yOf(edges[2]) - top);
    this.root.dataset.looked = looked;
    return !rough;
  }

  refine() {
    this.paused = true;
    this.invalidate();
  }

  render() {
    const { width, height } = this, { groups, groupOf } = this.view.colouring;
    const canvas = new OffscreenCanvas(Math.ceil(width * devicePixelRatio), Math.ceil(height * devicePixelRatio));
    const pen = canvas.getContext("2d"), shades = groups.map(({ colour }) => shadesOf(cssColour(colour)));
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = this.pen.font;
    pen.textBaseline = "middle";
    this.renderReserved(pen);
    if (this.coverage?.width !== width || this.coverage.height !== height) this.coverage = new Coverage(width, height);
    const looked = this.visit(0, width, (block, box) => {
      const shade = shades[groupOf[block]][block & 3];
      if (box.right - box.left >= 4 && box.bottom - box.top >= 4) this.renderBlock(pen, block, box, shade);
      else this.coverage.add(box.left, box.top, box.right, box.bottom, shade.rgb);
    });
    pen.imageSmoothingEnabled = false;
    pen.drawImage(this.coverage.take(), 0, 0);
    return { canvas, looked };
  }

  renderReserved(pen) {
    const colours = [cssColour("--card"), cssColour("--reserved")];
    pen.fillStyle = colours[0];
    pen.fillRect(0, 0, this.width, this.height);
    for (const { offset, size, until, reserved } of this.view.allocator.map.reservedRanges ?? []) {
      const [top, bottom] = [offset + size, offset].map((edge) => Math.round(clamp(this.yOf(edge), 0, this.height)));
      pen.fillStyle = colours[Number(reserved)];
      pen.fillRect(0, top, clamp(this.xOf(until), 0, this.width), bottom - top);
    }
  }

  renderBlock(pen, block, { left, top, right, bottom }, { rgb, css }) {
    const { blocks, data } = this.workload, width = right - left, height = bottom - top, seam = 0.6;
    pen.fillStyle = css;
    pen.fillRect(left, top + seam, width - seam, height - seam);
    if (width < 64 || height < 15) return;
    const size = formatBytes(blocks.size[block]), holder = data.holders[blocks.holder[block]];
    const named = holder.sized ? size : dotted(size, holder.title);
    pen.fillStyle = 0.3 * rgb[0] + 0.59 * rgb[1] + 0.11 * rgb[2] > 135 ? "#000c" : "#fff";
    pen.fillText(pen.measureText(named).width < width - 12 ? named : size, left + 6, top + height / 2 + 0.5);
  }

  // nearest returns the block at the pointer or within a few pixels of it, since most are thinner than one; or -1.
  nearest({ x, y }) {
    let best = -1, reach = 4;
    this.visit(Math.max(0, x - reach), Math.min(this.width, x + reach), (block, { left, top, right, bottom }) => {
      const distance = Math.max(left - x, x - right, top - y, y - bottom, 0);
      if (distance < reach) [best, reach] = [block, distance];
    });
    return best;
  }

  outline(pen, block) {
    const box = {}, { start, end } = this.workload.blocks;
    if (block < 0 || this.xOf(end[block]) < 0 || this.xOf(start[block]) > this.width || !this.boxes(box)(block)) return;
    pen.strokeStyle = cssColour("--ink");
    pen.lineWidth = 2;
    pen.strokeRect(box.left, box.top, box.right - box.left, box.bottom - box.top);
  }

  paintOverlay(pen) {
    this.markMoments(pen);
    this.outline(pen, this.view.picked);
  }

  describe(pen, pointer) {
    const block = this.nearest(pointer);
    this.outline(pen, block);
    const { view, workload: { data, blocks } } = this;
    return block >= 0 && element("div", blockTitle(view, block), blockFacts(view, block),
      stackSummary(framesOf(data, blocks.stack[block]), 6));
  }

  click(pointer) { this.view.set({ picked: this.nearest(pointer) }); }

  // step picks the next smaller block in view, or the next larger one. During a search it keeps to the matches.
  step(direction) {
    const { size } = this.workload.blocks, { picked, found } = this.view;
    const before = (a, b) => direction * (size[b] - size[a] || a - b) < 0;
    let next = -1;
    this.visit(0, this.width, (block) => {
      if (found && !found.matches[block]) return;
      if ((picked < 0 || before(picked, block)) && (next < 0 || before(block, next))) next = block;
    });
    if (next >= 0) this.view.set({ picked: next });
  }

  keys() {
    return {
      ...super.keys(),
      arrowleft: () => this.select(movedBy(-0.2), everything),
      arrowright: () => this.select(movedBy(0.2), everything),
      arrowup: () => this.select(everything, movedBy(0.2)),
      arrowdown: () => this.select(everything, movedBy(-0.2)),
      n: () => this.step(1),
      p: () => this.step(-1),
    };
  }
}
