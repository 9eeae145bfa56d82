// Puts a state's words on the page. Text is only ever set as text.

import * as words from "./words.js";

export const $ = (id) => document.getElementById(id);

function write(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

// What has no text is hidden.
function offer(id, text, box = $(id)) {
  box.hidden = !text;
  write(id, text || "");
}

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// Left alone while unchanged, so that text can be selected and is not read out again.
export function fill(id, items, make) {
  const key = JSON.stringify(items);
  if ($(id).filledWith !== key) $(id).replaceChildren(...items.map(make));
  $(id).filledWith = key;
}

export function showStatus([tone, headline, detail]) {
  $("status").className = tone;
  write("headline", headline);
  write("detail", detail);
  document.title = `${headline} · citynav`;
}

export function showNotices(notices) {
  fill("notices", notices, ([tone, text]) => element("p", tone, text));
}

export function showPanel(state, names) {
  const { camera, driver, problems } = state;
  showStatus(words.status(state));
  write("where", names.filter((part) => part && part !== "/").join(" · "));

  const [name, distance] = words.distance(state);
  write("distance-name", name);
  write("distance", distance);
  offer("travelled", driver && words.length(driver.trip_travelled_m), $("travelled").parentNode);
  offer("doubt", state.is_robot && words.doubt(state), $("doubt").parentNode);

  offer("aside", words.aside(state), $("aside").parentNode);

  const age = camera && words.isStale(state, camera) && `No picture for ${words.duration(camera.age_s)}`;
  offer("picture-note", camera ? age : "No picture yet");

  fill("problems", problems, ({ level, node, text }) => element("li", level, element("b", "", node), text));
  $("no-problems").hidden = problems.length > 0;
  offer("hint", words.hint(state));
}

export function showPicture(bitmap) {
  const { width, height } = bitmap;
  Object.assign($("picture"), { width, height }).getContext("2d").drawImage(bitmap, 0, 0);
  bitmap.close();
}
