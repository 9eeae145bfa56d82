// The map: its viewport, its buttons, and the menu at a chosen place.

import { listen } from "./gestures.js";
import { Ground } from "./ground.js";
import { paintMarks } from "./marks.js";
import { $ } from "./panel.js";
import { Viewport } from "./viewport.js";
import { length } from "./words.js";

const COLOURS = "panel ink faint building water street kerb blue green red trail".split(" ");
const ROBOT_PX_PER_M = 1.2;
const NEAR_PX = 16;
const ZOOM_STEP = 1.6;

// The place on some lines that is nearest to another, and how far that is.
function nearestOn(lines, [east, north]) {
  let best = { awayM: Infinity };
  for (const line of lines) {
    for (let end = 1; end < line.length; end++) {
      const [x, y] = line[end - 1];
      const [dx, dy] = [line[end][0] - x, line[end][1] - y];
      // Short of the ends, for a junction belongs to other streets too.
      const share = Math.min(Math.max(((east - x) * dx + (north - y) * dy) / (dx * dx + dy * dy || 1), 0.3), 0.7);
      const placeM = [x + share * dx, y + share * dy];
      const awayM = Math.max(0, Math.hypot(placeM[0] - east, placeM[1] - north) - 0.3 * Math.hypot(dx, dy));
      if (awayM < best.awayM) best = { placeM, awayM };
    }
  }
  return best;
}

export class CityMap {
  #scene = { state: null, layers: null, chosenM: null };
  #isFollowing = false;
  #isUntouched = true;

  constructor(chart, command) {
    this.view = new Viewport(chart.bounds_m);
    this.ground = new Ground(chart, () => this.redraw());
    $("credit").textContent = chart.credit;
    $("credit").hidden = !chart.credit;
    this.#measure();
    this.follow(false);
    new ResizeObserver(() => this.#measure()).observe($("map"));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#measure());

    const moving = (move) => (...values) => {
      this.#isUntouched = false;
      move(...values);
      this.#choose(null);
    };
    const pan = moving((px) => (this.follow(false), this.view.pan(px)));
    const zoom = moving((factor, aboutPx) => this.view.zoom(factor, this.#isFollowing ? undefined : aboutPx));
    listen($("map"), { pan, zoom, choose: (px) => this.#choose(this.#scene.chosenM ? null : this.view.toM(px)) });
    $("zoom-in").onclick = () => zoom(ZOOM_STEP);
    $("zoom-out").onclick = () => zoom(1 / ZOOM_STEP);
    $("fit").onclick = moving(() => (this.follow(false), this.view.fit()));
    $("follow").onclick = moving(() => this.follow(!this.#isFollowing));
    addEventListener("keydown", ({ key, ctrlKey, metaKey, altKey }) => {
      if (ctrlKey || metaKey || altKey) return;
      if (key === "Escape") this.#choose(null);
      $({ "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", f: "follow" }[key])?.click();
    });
    for (const name of ["goal", "close", "open"]) {
      $(name).onclick = () => {
        command(name, name === "open" ? this.closedM : this.#scene.chosenM);
        this.#choose(null);
      };
    }
  }

  show(state, layers) {
    Object.assign(this.#scene, { state, layers });
    if (this.#isUntouched && state.is_robot && state.position) {
      this.#isUntouched = false;
      this.view.pxPerM = Math.max(this.view.pxPerM, ROBOT_PX_PER_M);
      this.follow(true);
    }
    this.redraw();
  }

  follow(isFollowing) {
    this.#isFollowing = isFollowing;
    $("follow").setAttribute("aria-pressed", isFollowing);
  }

  redraw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.#paint();
    });
  }

  #measure() {
    const style = getComputedStyle(document.body);
    this.colours = Object.fromEntries(COLOURS.map((name) => [name, style.getPropertyValue(`--${name}`)]));
    this.view.sizePx = [Math.max($("map").clientWidth, 1), Math.max($("map").clientHeight, 1)];
    [$("map").width, $("map").height] = this.view.sizePx.map((px) => Math.ceil(px * devicePixelRatio));
    if (this.#isUntouched) this.view.fit();
    this.ground.forget();
    this.#paint();
  }

  #choose(placeM) {
    const { state, layers } = this.#scene;
    let offered = [];
    if (placeM && state) {
      const closed = nearestOn(layers.closed_m, placeM);
      this.closedM = closed.placeM;
      const street = closed.awayM * this.view.pxPerM < NEAR_PX ? "open" : "close";
      offered = ["goal", street].filter((name) => state.controls.includes(name));
    }
    for (const button of $("menu").children) button.hidden = !offered.includes(button.id);
    $("menu").hidden = !offered.length;
    this.#scene.chosenM = offered.length ? placeM : null;
    if (offered.length) this.#placeMenu();
    this.redraw();
  }

  #placeMenu() {
    const [[x, y], [width, height]] = [this.view.toPx(this.#scene.chosenM), this.view.sizePx];
    const { offsetWidth, offsetHeight, style } = $("menu");
    style.left = `${Math.max(6, Math.min(x - offsetWidth / 2, width - offsetWidth - 6))}px`;
    style.top = `${y + 16 + offsetHeight < height ? y + 16 : Math.max(0, y - 16 - offsetHeight)}px`;
  }

  #paint() {
    const { view, colours } = this;
    const { state, chosenM } = this.#scene;
    // The map holds still under an open menu.
    if (this.#isFollowing && state?.position && !chosenM) {
      const [x, y] = view.toPx(state.position.xy_m);
      if (Math.hypot(x - view.middlePx[0], y - view.middlePx[1]) >= 1) view.centreM = state.position.xy_m;
    }
    const context = $("map").getContext("2d");
    context.setTransform($("map").width / view.sizePx[0], 0, 0, $("map").height / view.sizePx[1], 0, 0);
    context.clearRect(0, 0, ...view.sizePx);
    this.ground.paint(context, view, colours);
    if (state) paintMarks(context, view, colours, this.#scene);
    const barM = view.scaleBarM(130);
    $("scale").style.width = `${barM * view.pxPerM}px`;
    $("scale").textContent = length(barM);
  }
}
