// Which part of the map is shown. Places are metres east and north; pixels run right and down.

const MAX_PX_PER_M = 20;

export class Viewport {
  centreM = [0, 0];
  pxPerM = 1;
  sizePx = [1, 1];

  constructor(boundsM) {
    this.boundsM = boundsM;
  }

  get wholePxPerM() {
    const [low, high] = this.boundsM;
    return 0.88 * Math.min(...this.sizePx.map((px, axis) => px / Math.max(high[axis] - low[axis], 50)));
  }

  toPx([east, north]) {
    const { centreM, pxPerM, sizePx } = this;
    return [sizePx[0] / 2 + (east - centreM[0]) * pxPerM, sizePx[1] / 2 - (north - centreM[1]) * pxPerM];
  }

  toM([x, y]) {
    const { centreM, pxPerM, sizePx } = this;
    return [centreM[0] + (x - sizePx[0] / 2) / pxPerM, centreM[1] - (y - sizePx[1] / 2) / pxPerM];
  }

  get middlePx() {
    return this.sizePx.map((px) => px / 2);
  }

  fit() {
    const [low, high] = this.boundsM;
    this.centreM = [(low[0] + high[0]) / 2, (low[1] + high[1]) / 2];
    this.pxPerM = this.wholePxPerM;
  }

  pan([rightPx, downPx]) {
    this.centreM = [this.centreM[0] - rightPx / this.pxPerM, this.centreM[1] + downPx / this.pxPerM];
  }

  zoom(factor, aboutPx = this.middlePx) {
    const heldM = this.toM(aboutPx);
    this.pxPerM = Math.min(Math.max(this.pxPerM * factor, Math.min(this.wholePxPerM / 3, 0.5)), MAX_PX_PER_M);
    const [x, y] = this.toPx(heldM);
    this.pan([aboutPx[0] - x, aboutPx[1] - y]);
  }

  // The longest round length that fits.
  scaleBarM(maxPx) {
    const maxM = maxPx / this.pxPerM;
    const decade = 10 ** Math.floor(Math.log10(maxM));
    return decade * [5, 2, 1].find((step) => step === 1 || step * decade <= maxM);
  }

  copy() {
    return Object.assign(new Viewport(), this);
  }
}
