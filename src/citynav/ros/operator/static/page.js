// Keeps the page up to date, and sends its commands.

import { getJson, getPicture, post, startId } from "./link.js";
import { CityMap } from "./map.js";
import { $, showNotices, showPanel, showPicture, showStatus } from "./panel.js";
import { notices } from "./words.js";

const POLL_MS = 100;
const RETRY_MS = 500;
const FAILURE_MS = 10000;

let chart, map, pictureCount;
let layers = { revision: null, route_m: [], closed_m: [] };
let failure = { untilMs: 0 };

const failures = () => (performance.now() < failure.untilMs ? [["error", failure.text]] : []);

async function command(name, placeM) {
  try {
    await post(name, placeM);
    if (failure.name === name) failure = { untilMs: 0 };
  } catch (error) {
    const text = `“${name.toUpperCase()}” may not have been sent: ${error.message}.`;
    failure = { name, text, untilMs: performance.now() + FAILURE_MS };
    showNotices(failures());
  }
}

function showOnline(isOnline) {
  $("offline").hidden = isOnline;
  document.body.classList.toggle("offline", !isOnline);
  if (isOnline) return;
  showStatus(["error", "No connection", "Trying again."]);
  showNotices(failures());
}

async function update() {
  const state = await getJson("state");
  // A viewer that has started anew has another token, and perhaps another city.
  if (state.start_id !== startId) return location.reload();
  showOnline(true);
  showPanel(state, chart?.name);
  showNotices([...failures(), ...notices(state)]);
  if (chart === undefined) await loadChart();
  if (state.revision !== layers.revision) layers = await getJson("layers");
  map?.show(state, layers);
  if (state.camera && state.camera.count !== pictureCount) {
    pictureCount = state.camera.count;
    await getPicture().then(showPicture, () => (pictureCount = null));
  }
}

async function loadChart() {
  chart = await getJson("chart", 20000);
  document.body.classList.toggle("mapless", !chart);
  if (chart) map = new CityMap(chart, command);
  else $("stage").append($("camera"));
}

function stop() {
  $("confirm").close();
  command("stop");
}

// On the press, since a hurried finger may slide off before it lifts. Enter gives only a click.
$("stop").onpointerdown = stop;
$("stop").onclick = (event) => event.detail || stop();
$("cancel").onclick = () => command("cancel");
// Not modal, which would put the stop out of reach.
$("release").onclick = () => $("confirm").show();
addEventListener("keydown", ({ key }) => key === "Escape" && $("confirm").close());
$("keep").onclick = () => $("confirm").close();
$("confirm-release").onclick = () => {
  $("confirm").close();
  command("release");
};
// Space must never press the button that has the focus, which may be the release.
for (const kind of ["keydown", "keyup"]) {
  addEventListener(kind, (event) => {
    if (event.key !== " " || $("safety").hidden) return;
    event.preventDefault();
    if (kind === "keydown" && !event.repeat) stop();
  }, { capture: true });
}

for (;;) {
  const waitMs = await update().then(() => POLL_MS, (error) => {
    console.warn(error);
    showOnline(false);
    return RETRY_MS;
  });
  await new Promise((resolve) => setTimeout(resolve, waitMs));
}
