// The map: its viewport, its buttons, and the menu at a chosen place.

import { send } from "./commands.js";
import { listen } from "./gestures.js";
import { Ground } from "./ground.js";
import { apartM, between, nearestSegment } from "./lines.js";
import { paintMarks } from "./marks.js";
import { $ } from "./panel.js";
import { askName } from "./places.js";
import { Viewport } from "./viewport.js";
import { length, NOTABLE_M } from "./words.js";

const COLOURS = "panel ink faint building water street kerb blue green red trail".split(" ");
const ROBOT_PX_PER_M = 1.2;
const NEAR_PX = 16;
const NEAR_M = 50;
const ZOOM_STEP = 1.6;

export class CityMap {
  #scene = { state: null, layers: null, choice: null };
  #isFollowing = false;
  #isUntouched = true;

  constructor(chart) {
    this.streetsM = chart.streets_m;
    this.hasPaths = chart.has_paths;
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
    listen($("map"), { pan, zoom, choose: (px) => this.#choose(this.#scene.choice ? null : this.view.toM(px)) });
    $("zoom-in").onclick = () => zoom(ZOOM_STEP);
    $("zoom-out").onclick = () => zoom(1 / ZOOM_STEP);
    $("fit").onclick = moving(() => (this.follow(false), this.view.fit()));
    $("follow").onclick = moving(() => this.follow(!this.#isFollowing));
    addEventListener("keydown", ({ key, ctrlKey, metaKey, altKey, target }) => {
      if (ctrlKey || metaKey || altKey || target === $("new-name")) return;
      if (key === "Escape") this.#choose(null);
      $({ "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", f: "follow" }[key])?.click();
    });
    $("name").onclick = () => {
      askName(this.#scene.choice.goalM);
      this.#choose(null);
    };
    for (const name of ["goal", "close", "open"]) {
      $(name).onclick = () => {
        const { goalM, streetM } = this.#scene.choice;
        send(name, { xy_m: name === "goal" ? goalM : streetM });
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

  // The menu acts on the nearest street, and the map shows where before anything is sent.
  #choose(placeM) {
    const { state, layers } = this.#scene;
    const isOffered = (name) => state.controls.includes(name);
    this.#scene.choice = null;
    $("menu").hidden = !(placeM && state && ["goal", "close", "open"].some(isOffered));
    this.redraw();
    if ($("menu").hidden) return;
    const { endsM, share, awayM } = nearestSegment(this.streetsM, placeM);
    const reachM = Math.max(NEAR_M, NEAR_PX / this.view.pxPerM);
    const isNear = awayM <= reachM;
    const streetM = isNear && between(...endsM, 0.5); // the middle, for a junction belongs to other streets too
    const change = isNear && nearestSegment(layers.closed_m, streetM).awayM < 0.5 ? "open" : "close";
    const offered = isNear ? ["goal", "name", change].filter(isOffered) : [];
    // On a taught path a goal may lie anywhere, and otherwise at a node.
    const goalM = offered.includes("goal") ? between(...endsM, this.hasPaths ? share : Math.round(share)) : null;
    this.#scene.choice = { placeM, goalM, streetM };

    for (const button of $("menu").querySelectorAll("button")) button.hidden = !offered.includes(button.id);
    const movedM = goalM ? apartM(goalM, placeM) : 0;
    $("goal").textContent = movedM > NOTABLE_M ? `Go to the pin (moved ${length(movedM)})` : "Go here";
    $("no-street").textContent = `No street within ${length(reachM)}.`;
    $("no-street").hidden = isNear;
    this.#placeMenu();
  }

  // Below the chosen place and its pin, or else above them.
  #placeMenu() {
    const { placeM, goalM } = this.#scene.choice;
    const [[x, y], [, pinY], [width, height]] = [this.view.toPx(placeM), this.view.toPx(goalM ?? placeM), this.view.sizePx];
    const { offsetWidth, offsetHeight, style } = $("menu");
    const [below, above] = [Math.max(y, pinY) + 16, Math.min(y - 16, pinY - 38) - offsetHeight];
    style.left = `${Math.max(6, Math.min(x - offsetWidth / 2, width - offsetWidth - 6))}px`;
    style.top = `${below + offsetHeight < height ? below : Math.max(0, above)}px`;
  }

  #paint() {
    const { view, colours } = this;
    const { state, choice } = this.#scene;
    // The map holds still under an open menu.
    if (this.#isFollowing && state?.position && !choice) {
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
