// The city under everything else. It is kept as a picture, which is moved and scaled for as long
// as drawing it afresh would make the map stutter.

const TILE_M = 250;
const QUICK_MS = 12;
const REST_MS = 120;
const BUILDINGS_PX_PER_M = 0.35;

// Lines grouped by where they start, so that those out of sight cost nothing.
function tiled(lines) {
  const tiles = new Map();
  for (const line of lines) {
    const key = `${Math.floor(line[0][0] / TILE_M)},${Math.floor(line[0][1] / TILE_M)}`;
    if (!tiles.has(key)) tiles.set(key, { path: new Path2D(), low: [...line[0]], high: [...line[0]] });
    const { path, low, high } = tiles.get(key);
    line.forEach((place, index) => {
      index ? path.lineTo(...place) : path.moveTo(...place);
      for (const axis of [0, 1]) {
        low[axis] = Math.min(low[axis], place[axis]);
        high[axis] = Math.max(high[axis], place[axis]);
      }
    });
  }
  return [...tiles.values()];
}

export class Ground {
  #canvas = document.createElement("canvas");
  #drawn = null;
  #costMs = 0;

  constructor(chart, redraw) {
    this.redraw = redraw;
    this.waterWidthM = chart.water_width_m;
    [this.water, this.buildings, this.streets] = [chart.water_m, chart.buildings_m, chart.streets_m].map(tiled);
  }

  forget() {
    this.#drawn = null;
  }

  paint(context, view, colours) {
    const key = String([view.centreM, view.pxPerM]);
    if (key !== this.key) {
      this.key = key;
      clearTimeout(this.timer);
      if (this.#costMs < QUICK_MS) this.forget();
      else this.timer = setTimeout(() => (this.forget(), this.redraw()), REST_MS);
    }
    const startMs = performance.now();
    const isNew = !this.#drawn;
    if (isNew) this.#draw(context.canvas, view, colours);
    const drawn = this.#drawn;
    const sizePx = drawn.sizePx.map((px) => (px * view.pxPerM) / drawn.pxPerM);
    context.drawImage(this.#canvas, ...view.toPx(drawn.toM([0, 0])), ...sizePx);
    if (isNew) this.#costMs = performance.now() - startMs;
  }

  #draw({ width, height }, view, colours) {
    this.#drawn = view.copy();
    const context = Object.assign(this.#canvas, { width, height }).getContext("2d");
    const { pxPerM } = view;
    context.scale(width / view.sizePx[0], height / view.sizePx[1]);
    context.transform(pxPerM, 0, 0, -pxPerM, ...view.toPx([0, 0]));
    const [[west, north], [east, south]] = [view.toM([0, 0]), view.toM(view.sizePx)];
    const edgeM = this.waterWidthM;
    const seen = (tiles) => tiles.filter(({ low, high }) =>
      low[0] < east + edgeM && high[0] > west - edgeM && low[1] < north + edgeM && high[1] > south - edgeM);
    const stroke = (tiles, strokeStyle, lineWidth, lineCap = "round") => {
      Object.assign(context, { strokeStyle, lineWidth, lineCap });
      for (const { path } of seen(tiles)) context.stroke(path);
    };
    stroke(this.water, colours.water, this.waterWidthM);
    if (pxPerM < BUILDINGS_PX_PER_M) return stroke(this.streets, colours.faint, 1 / pxPerM, "butt");
    context.fillStyle = colours.building;
    for (const { path } of seen(this.buildings)) context.fill(path);
    stroke(this.streets, colours.kerb, 8 + 1.5 / pxPerM);
    stroke(this.streets, colours.street, 8);
  }
}
