// The stop and the other buttons that command the robot, and the dialog that releases a stop.

import { insist, pending, send, tell } from "./commands.js";
import { $ } from "./panel.js";
import { isStale, isStopSent, isUnderWay } from "./words.js";

const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PX = 24;

let shown = null;
let askedStopId = null;

export function showButtons(state) {
  const { controls, driver } = (shown = state);
  const stopId = driver && !isStale(state, driver) && !isStopSent(state) ? driver.stop_id : null;
  // The stop stays once it has appeared, because a driver that restarts will hear it.
  if (controls.includes("stop") || state.is_robot) $("stop").hidden = false;
  $("release").hidden = !stopId;
  $("cancel").hidden = !(controls.includes("cancel") && (isUnderWay(state) || driver?.looking));
  $("cancel").textContent = isUnderWay(state) ? "Cancel the trip" : "Stop looking";
  // A driver with a fault would not turn. One whose last search has failed may try again.
  const isReady = driver && !driver.trip && !driver.looking && ["no_goal", "lost"].includes(driver.cause);
  $("look").hidden = !(controls.includes("look") && state.is_lost && isReady && !isStopSent(state));
  if (askedStopId && askedStopId !== stopId) {
    if (stopId || isStopSent(state)) tell("There is a newer stop, so nothing was released.");
    ask(null);
  }
}

// The dialog is not modal, which would put the stop out of reach.
function ask(stopId) {
  askedStopId = stopId;
  for (const id of ["stage", "panel", "actions"]) $(id).inert = Boolean(stopId);
  if (stopId) $("confirm").show();
  else $("confirm").close();
}

function stop() {
  insist("stop");
  ask(null);
  $("release").hidden = true;
}

if (pending.stop) $("stop").hidden = false;
// On the press, since a hurried finger may slide off before it lifts. Enter gives only a click.
$("stop").onpointerdown = stop;
$("stop").onclick = (event) => event.detail || stop();
$("cancel").onclick = () => insist("cancel", { trip_id: isUnderWay(shown) ? shown.trip.id : null });
$("look").onclick = () => send("look");
$("release").onclick = () => ask(shown.driver.stop_id);
$("keep").onclick = () => ask(null);
$("confirm-release").onclick = () => {
  send("release", { stop_id: askedStopId });
  ask(null);
};
addEventListener("keydown", ({ key }) => key === "Escape" && ask(null));

// Space must never press the button that has the focus, which may be the release.
for (const kind of ["keydown", "keyup"]) {
  addEventListener(kind, (event) => {
    // In a name it is a letter, but only while the robot has no reason to move.
    const isLetter = event.target === $("new-name") && shown && !isUnderWay(shown) && !shown.driver?.looking;
    if (event.key !== " " || $("stop").hidden || isLetter) return;
    event.preventDefault();
    if (kind === "keydown" && !event.repeat) stop();
  }, { capture: true });
}

// These buttons vanish when pressed, so the second click of a double click would hit something else.
let first = null;
addEventListener("click", (event) => {
  if (!event.detail) return; // from the keyboard
  const isSoon = first && event.timeStamp - first.timeStamp < DOUBLE_CLICK_MS;
  if (isSoon && Math.hypot(event.x - first.x, event.y - first.y) < DOUBLE_CLICK_PX) event.stopPropagation();
  else first = event.target.closest(":is(#menu, #actions, #confirm) button") && event;
}, { capture: true });
