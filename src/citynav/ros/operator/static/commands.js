// A stop or a cancel is repeated until it has taken effect, also after a reload. Any other command
// may set the robot moving, and is sent once.

import { namespace, post, Refused, stampS, Unanswered } from "./link.js";

const REPEAT_MS = 500;
const FAILURE_MS = 6000;
const NAMES = { cancel: "The cancel", release: "The release", look: "“Find its place”", goal: "The goal", visit: "The goal", name: "The name", close: "The closing", open: "The opening" };

let storage = null;
try {
  storage = sessionStorage;
} catch {} // a browser that blocks cookies refuses it, and must still have a stop

export const pending = JSON.parse(storage?.getItem(namespace) ?? "{}");
let failure = { untilMs: 0 };

export const failureText = () => (performance.now() < failure.untilMs ? failure.text : null);

const save = () => storage?.setItem(namespace, JSON.stringify(pending));

function stamped(command, fields) {
  failure = { untilMs: 0 };
  return { command, pressed_s: stampS(), ...fields };
}

async function repeat(order) {
  const reply = await post(order).catch((error) => error);
  const isRefused = reply instanceof Refused;
  if (!(reply.is_done || isRefused) || pending[order.command] !== order) return;
  if (isRefused) tellOf(order.command, reply);
  delete pending[order.command];
  save();
}

export function insist(command, fields) {
  pending[command] = stamped(command, fields);
  repeat(pending[command]);
  save();
}

export function send(command, fields) {
  post(stamped(command, fields)).catch((error) => tellOf(command, error));
}

function tellOf(command, error) {
  const outcome = error instanceof Unanswered ? "may not have been sent" : "was not sent";
  tell(`${NAMES[command]} ${outcome}: ${error.message}.`);
}

export function tell(text) {
  failure = { text, untilMs: performance.now() + FAILURE_MS };
}

export const repeatPending = () => Object.values(pending).forEach(repeat);

setInterval(repeatPending, REPEAT_MS);
