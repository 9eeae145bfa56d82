// What the page says of a state.

import { apartM } from "./lines.js";

export const NOTABLE_M = 10; // a goal that moves further to reach a street is remarked on
const ROBOT_STALE_S = 2;
const AGENT_STALE_S = 5; // training pauses to learn

export const isStale = (state, part) => part.age_s > (state.is_robot ? ROBOT_STALE_S : AGENT_STALE_S);
export const isPlaced = (state) => Boolean(state.position) && !state.is_lost && !isStale(state, state.position);
export const isUnderWay = (state) => state.trip?.state === "accepted";
export const isStopSent = (state) => state.is_stop_sent || Boolean(state.pending.stop);
export const goalOf = (state) => (isUnderWay(state) ? state.trip.goal_m : state.destination_m);

export function length(metres) {
  if (metres >= 1e6) return "> 999 km";
  return metres < 999.5 ? `${Math.round(metres)} m` : `${Number((metres / 1000).toFixed(metres < 1e4 ? 2 : 0))} km`;
}

export function duration(seconds) {
  return seconds < 120 ? `${Math.round(seconds)}\u00a0s` : `${Math.round(seconds / 60)}\u00a0min`;
}

const sentence = (text) => (text ? text[0].toUpperCase() + text.slice(1) : "");

// [tone, headline, detail]
export function offlineStatus(pending) {
  const name = pending.stop ? "Stop" : pending.cancel && "Cancel";
  if (!name) return ["error", "No connection", "Trying again."];
  return ["error", `${name} not confirmed`, "The robot may be moving. This page keeps sending it."];
}

function onTheWay({ trip, route_m }) {
  const movedM = trip?.goal_m && route_m.length ? apartM(trip.goal_m, route_m.at(-1)) : 0;
  return movedM > NOTABLE_M ? `To the nearest street, ${length(movedM)} from the goal.` : "On the way to the goal.";
}

// [tone, headline, detail]. Only the driver can say that the robot has stopped.
export function status(state) {
  const { driver, trip, position } = state;
  if (driver && isStale(state, driver)) {
    const stop = isStopSent(state) ? " The stop is not confirmed." : "";
    return ["error", "Driver silent", `Nothing heard for ${duration(driver.age_s)}.${stop}`];
  }
  if (driver?.emergency) return ["error", "Emergency stop", "It stands until you release it."];
  if (driver?.stop_id) return ["error", "Stop not confirmed", "The base has not been seen to stand still."];
  if (isStopSent(state)) return ["error", "Stop sent", "The driver does not confirm it."];
  if (isUnderWay(state) && state.pending.cancel?.trip_id === trip.id) return ["warning", "Cancel sent", "The courier does not confirm it."];
  if (driver?.looking) return ["busy", "Finding its place", "It turns on the spot."];
  const isHeld = driver?.cause && driver.cause !== "no_goal";
  if (state.is_lost) {
    if (isHeld && driver.cause !== "lost") return ["error", "Lost", sentence(driver.hindrance)];
    return ["error", "Lost", trip?.state === "failed" ? `The goal failed: ${trip.reason}` : "It does not know where it is."];
  }
  if (["failed", "refused"].includes(trip?.state) && !state.destination_m) return ["error", `Goal ${trip.state}`, sentence(trip.reason || driver?.failure)];
  if (isHeld || (driver?.hindrance && isUnderWay(state))) return ["warning", "Standing still", sentence(driver.hindrance)];
  if (!driver && position && isStale(state, position)) return ["warning", "No news", `Nothing heard for ${duration(position.age_s)}.`];
  if (isUnderWay(state) || (driver && !driver.hindrance)) return ["busy", driver ? "Driving" : "Under way", onTheWay(state)];
  if (state.destination_m) return ["busy", "Running", "On the way to a goal of its own."];
  if (trip?.state === "arrived") return ["good", "Arrived", "Waiting for the next goal."];
  if (trip?.state === "cancelled") return ["", "Trip cancelled", "Waiting for the next goal."];
  if (driver || position) return ["", "No goal", "Waiting for a goal."];
  return state.camera && !isStale(state, state.camera) ? ["busy", "Running", ""] : ["", "Waiting", "There is no position or picture yet."];
}

// [[tone, text], ...], to lay over the map.
export function notices(state) {
  const { driver, position } = state;
  const found = [];
  if (driver?.stop_id && !driver.emergency) found.push(["alarm", "The robot may still be moving. Use its own emergency stop."]);
  if (state.is_lost) {
    found.push(position ? ["error", `Lost. The map shows where it was ${duration(position.age_s)} ago.`] : ["warning", "The robot appears here once it knows its place."]);
  } else if (position && isStale(state, position)) {
    found.push(["warning", `The position is ${duration(position.age_s)} old.`]);
  }
  if (state.is_robot && !state.controls.includes("stop")) found.push(["error", "No node is listening for the stop."]);
  if (state.refusal) found.push(["warning", `Goal refused: ${state.refusal}`]);
  return found;
}

// [name, value]
export function distance(state) {
  if (isUnderWay(state) && state.trip.distance_m !== null) return ["To go", length(state.trip.distance_m)];
  const goal = goalOf(state);
  if (!goal || !isPlaced(state)) return ["To go", "–"];
  return ["Beeline", length(apartM(goal, state.position.xy_m))];
}

export function aside({ driver }) {
  const metres = driver?.lateral_error_m;
  return typeof metres === "number" && `${Math.abs(metres).toFixed(1)} m ${metres < 0 ? "right" : "left"}`;
}

export function doubt(state) {
  if (state.is_lost) return "Lost";
  if (!isPlaced(state)) return state.position ? "Old" : "None";
  const metres = state.position.doubt?.major_m;
  if (metres === undefined) return null;
  return metres >= 1e6 ? length(metres) : `±${metres < 9.95 ? `${metres.toFixed(1)} m` : length(metres)}`;
}

export function hint({ controls }) {
  const uses = [controls.includes("goal") && "set a goal", controls.includes("name") && "name a place", controls.includes("close") && "close a street"].filter(Boolean);
  return uses.length ? `Click the map to ${new Intl.ListFormat("en-GB", { type: "disjunction" }).format(uses)}.` : "";
}
