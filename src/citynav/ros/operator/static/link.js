// Requests to the viewer. None stays open: a browser allows six to a host, over all its tabs,
// and a stop must never queue behind a stream.

export const { edition, namespace } = document.querySelector("meta[name=citynav]").dataset;

export class Unanswered extends Error {}
export class Refused extends Error {} // for good, and not as for the token of an earlier viewer

let token = "";
let clockOffsetS = 0;
let lastStampS = -Infinity;

async function request(path, timeoutMs, options = {}) {
  const reply = await fetch(path, { ...options, signal: AbortSignal.timeout(timeoutMs) }).catch(() => {
    throw new Unanswered("the viewer does not answer");
  });
  if (!reply.ok) throw new (reply.status === 409 ? Refused : Error)((await reply.json()).error);
  return reply;
}

export const getJson = async (path, timeoutMs = 2000) => (await request(path, timeoutMs)).json();

export const getPicture = async () => createImageBitmap(await (await request("camera", 2000)).blob());

// Null from a viewer that serves another page, such as another robot's.
export async function getState() {
  const state = await getJson("state");
  if (state.edition !== edition) return null;
  if (state.token !== token) lastStampS = -Infinity;
  token = state.token;
  clockOffsetS = state.clock_s - performance.now() / 1000;
  return state;
}

// The time on the viewer's clock, by which it puts the commands of all pages in order.
export function stampS() {
  lastStampS = Math.max(lastStampS + 0.001, clockOffsetS + performance.now() / 1000);
  return lastStampS;
}

export async function post(order) {
  const headers = { "Content-Type": "application/json", "X-Citynav-Token": token };
  return (await request("command", 2000, { method: "POST", headers, body: JSON.stringify(order) })).json();
}
