// What changes on the map: the route, closed streets, the goal, and the robot with its doubt.

import { remainder } from "./lines.js";
import { goalOf, isPlaced } from "./words.js";

const TURN = 2 * Math.PI;

export function paintMarks(context, view, colours, { state, layers, choice }) {
  const finish = ({ fill, stroke, width = 2, dash = [], alpha = 1, cap = "round" }) => {
    Object.assign(context, { fillStyle: fill, strokeStyle: stroke, lineWidth: width, lineCap: cap, lineJoin: "round" });
    context.setLineDash(dash);
    context.globalAlpha = alpha;
    if (fill) context.fill();
    context.globalAlpha = 1;
    if (stroke) context.stroke();
  };
  const line = (placesM, ...styles) => {
    context.beginPath();
    for (const place of placesM) context.lineTo(...view.toPx(place));
    styles.forEach(finish);
  };
  const oval = (placeM, radiiPx, style, yawRad = 0) => {
    context.beginPath();
    context.ellipse(...view.toPx(placeM), ...radiiPx.map((px) => Math.min(px, 2e4)), -yawRad, 0, TURN);
    finish(style);
  };
  const disc = (placeM, radiusPx, style) => oval(placeM, [radiusPx, radiusPx], style);
  const pin = (placeM, fill) => {
    const [x, y] = view.toPx(placeM);
    context.beginPath();
    context.moveTo(x, y);
    context.arc(x, y - 22, 11, 0.42 * TURN, 0.08 * TURN);
    context.closePath();
    finish({ fill, stroke: colours.panel });
    context.beginPath();
    context.arc(x, y - 22, 4, 0, TURN);
    finish({ fill: colours.panel });
  };

  const { position } = state;
  if (position) line([...position.trail_m, position.xy_m], { stroke: colours.trail, width: 3 });
  line(remainder(layers.route_m, state.route_done_m), { stroke: colours.panel, width: 8 }, { stroke: colours.blue, width: 5 });
  for (const street of layers.closed_m) {
    line(street, { stroke: colours.red, width: 9 }, { stroke: colours.panel, width: 4, dash: [5, 7], cap: "butt" });
  }
  for (const [name, placeM] of layers.places) {
    disc(placeM, 5, { fill: colours.ink, stroke: colours.panel });
    const [x, y] = view.toPx(placeM);
    Object.assign(context, { font: "600 13px system-ui", textAlign: "left", lineWidth: 4 });
    context.strokeText(name, x + 9, y - 6);
    context.fillText(name, x + 9, y - 6);
  }
  const goalM = goalOf(state);
  if (goalM && state.goal_radius_m) {
    disc(goalM, state.goal_radius_m * view.pxPerM, { fill: colours.green, alpha: 0.1, stroke: colours.green, width: 1 });
  }
  if (goalM) pin(goalM, colours.green);
  else if (state.trip?.goal_m) pin(state.trip.goal_m, state.trip.state === "arrived" ? colours.green : colours.faint);
  if (position) {
    const { xy_m: placeM, yaw_rad: yawRad, doubt } = position;
    const isSure = isPlaced(state);
    const colour = isSure ? colours.blue : state.is_lost ? colours.red : colours.faint;
    for (const otherM of position.others_m) disc(otherM, 4, { fill: colours.trail, stroke: colours.panel, width: 1 });
    if (doubt && !state.is_lost) {
      const radiiPx = [doubt.major_m * view.pxPerM, doubt.minor_m * view.pxPerM];
      oval(placeM, radiiPx, { fill: colour, alpha: 0.17, stroke: colour, width: 1.2 }, doubt.yaw_rad);
    }
    disc(placeM, 11, { fill: colour, stroke: colours.panel, width: 2.5 });
    context.save();
    context.translate(...view.toPx(placeM));
    if (!isSure) {
      Object.assign(context, { fillStyle: colours.panel, font: "bold 15px system-ui", textAlign: "center" });
      context.fillText("?", 0, 5.5);
    } else if (yawRad !== null) {
      context.rotate(-yawRad);
      context.fillStyle = colours.panel;
      context.fill(new Path2D("M7.5 0L-5 5.5L-2.5 0L-5 -5.5Z"));
    }
    context.restore();
  }
  if (choice?.goalM) {
    line([choice.placeM, choice.goalM], { stroke: colours.ink, dash: [2, 5] });
    pin(choice.goalM, colours.blue);
  }
  if (choice) disc(choice.placeM, 4, { fill: colours.ink, stroke: colours.panel });
}
