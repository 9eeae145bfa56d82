// Named places: a button that goes to each, and the dialog that names one.

import { send } from "./commands.js";
import { $, element, fill } from "./panel.js";
import { isPlaced } from "./words.js";

let chosenM = null; // or the robot's own place

export function showPlaces(state, places) {
  const names = state.controls.includes("visit") ? places.map(([name]) => name) : [];
  fill("places", names, (name) => Object.assign(element("button", "", `Go to ${name}`), { onclick: () => send("visit", { name }) }));
  $("name-here").hidden = !(state.controls.includes("name") && isPlaced(state));
}

// The dialog is not modal, which would put the stop out of reach.
export function askName(placeM) {
  chosenM = placeM;
  $("new-name").value = "";
  $("naming").show();
}

function save() {
  send("name", { name: $("new-name").value, xy_m: chosenM });
  $("naming").close();
}

$("name-here").onclick = () => askName(null);
$("save-name").onclick = save;
$("drop-name").onclick = () => $("naming").close();
$("new-name").onkeydown = ({ key }) => (key === "Enter" ? save() : key === "Escape" && $("naming").close(), true);
