// Requests to the viewer. None stays open: a browser allows six to a host, over all its tabs,
// and a stop must never queue behind a stream.

export const { token, startId } = document.querySelector("meta[name=citynav]").dataset;

async function request(path, timeoutMs, options = {}) {
  const reply = await fetch(path, { ...options, signal: AbortSignal.timeout(timeoutMs) }).catch(() => {
    throw new Error("the viewer does not answer");
  });
  if (!reply.ok) throw new Error((await reply.json()).error);
  return reply;
}

export const getJson = async (path, timeoutMs = 2000) => (await request(path, timeoutMs)).json();

export const getPicture = async () => createImageBitmap(await (await request("camera", 2000)).blob());

export function post(command, xy_m) {
  const headers = { "Content-Type": "application/json", "X-Citynav-Token": token };
  return request("command", 2000, { method: "POST", headers, body: JSON.stringify({ command, xy_m }) });
}
