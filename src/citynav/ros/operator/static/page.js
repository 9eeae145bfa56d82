// Keeps the page up to date.

import { showButtons } from "./buttons.js";
import { failureText, pending, repeatPending } from "./commands.js";
import { getJson, getPicture, getState, namespace } from "./link.js";
import { CityMap } from "./map.js";
import { $, showNotices, showPanel, showPicture, showStatus } from "./panel.js";
import { showPlaces } from "./places.js";
import { notices, offlineStatus } from "./words.js";

const POLL_MS = 100;
const RETRY_MS = 300;

let chart, map, token, pictureCount;
let layers = { revision: null, route_m: [], closed_m: [], places: [] };

const failures = () => (failureText() ? [["error", failureText()]] : []);

function showOnline(isOnline) {
  $("offline").hidden = isOnline;
  document.body.classList.toggle("offline", !isOnline);
  if (isOnline) return;
  showStatus(offlineStatus(pending));
  showNotices(failures());
}

async function update() {
  const state = await getState();
  if (!state) return location.reload();
  if (state.token !== token) {
    // The viewer has started anew, and counts from zero again.
    token = state.token;
    layers.revision = pictureCount = null;
    repeatPending();
  }
  Object.assign(state, { pending, route_m: layers.route_m });
  showOnline(true);
  showButtons(state);
  showPanel(state, [chart?.name, namespace]);
  showNotices([...failures(), ...notices(state)]);
  if (chart === undefined) await loadChart();
  if (state.revision !== layers.revision) layers = await getJson("layers");
  map?.show(state, layers);
  showPlaces(state, layers.places);
  if (state.camera && state.camera.count !== pictureCount) {
    pictureCount = state.camera.count;
    await getPicture().then(showPicture, () => (pictureCount = null));
  }
}

async function loadChart() {
  chart = await getJson("chart", 20000);
  document.body.classList.toggle("mapless", !chart);
  if (chart) map = new CityMap(chart);
  else $("stage").append($("camera"));
}

for (;;) {
  const waitMs = await update().then(() => POLL_MS, (error) => {
    console.warn(error);
    showOnline(false);
    return RETRY_MS;
  });
  await new Promise((resolve) => setTimeout(resolve, waitMs));
}
