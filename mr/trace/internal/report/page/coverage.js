// Coverage draws any number of rectangles that are too thin to draw singly. Each pixel gets the mean colour of what
// covers it. A rectangle costs the same whatever its size: only its corners are noted, and one sum fills them all in.
class Coverage {
  constructor(width, height) {
    Object.assign(this, { width, height, stride: 4 * (width + 2) });
    this.cells = new Float64Array(this.stride * (height + 2)); // red, green, blue and area
    this.canvas = new OffscreenCanvas(width, height);
    this.image = new ImageData(width, height);
  }

  add(left, top, right, bottom, rgb) {
    this.corner(left, top, 1, rgb);
    this.corner(right, top, -1, rgb);
    this.corner(left, bottom, -1, rgb);
    this.corner(right, bottom, 1, rgb);
  }

  corner(x, y, sign, rgb) {
    const column = x | 0, row = y | 0, right = x - column, below = sign * (y - row), above = sign - below;
    const at = row * this.stride + 4 * column;
    this.note(at, (1 - right) * above, rgb);
    this.note(at + 4, right * above, rgb);
    this.note(at + this.stride, (1 - right) * below, rgb);
    this.note(at + this.stride + 4, right * below, rgb);
  }

  note(at, area, rgb) {
    const { cells } = this;
    cells[at] += area * rgb[0];
    cells[at + 1] += area * rgb[1];
    cells[at + 2] += area * rgb[2];
    cells[at + 3] += area;
  }

  // take returns the picture, and starts a new one.
  take() {
    const { cells, stride, width, height } = this, pixels = this.image.data, faintest = 0.3;
    for (let i = 4; i < cells.length; i++) if (i % stride >= 4) cells[i] += cells[i - 4];
    for (let i = stride; i < cells.length; i++) cells[i] += cells[i - stride];
    for (let row = 0, out = 0; row < height; row++) {
      for (let at = row * stride, end = at + 4 * width; at < end; at += 4, out += 4) {
        const area = cells[at + 3];
        for (let channel = 0; channel < 3; channel++) pixels[out + channel] = cells[at + channel] / area;
        pixels[out + 3] = area < 1e-6 ? 0 : 255 * (faintest + (1 - faintest) * area);
      }
    }
    cells.fill(0);
    this.canvas.getContext("2d").putImageData(this.image, 0, 0);
    return this.canvas;
  }
}
