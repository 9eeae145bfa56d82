// Mouse, touch and keys on the map, as pan(px), zoom(factor, aboutPx) and choose(px).

const CLICK_PX = 6;
const KEY_PANS_PX = { ArrowLeft: [80, 0], ArrowRight: [-80, 0], ArrowUp: [0, 80], ArrowDown: [0, -80] };

export function listen(canvas, { pan, zoom, choose }) {
  const pointers = new Map();
  let isClick = false;
  const at = (event) => [event.offsetX, event.offsetY];
  const apart = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, at(event));
    isClick = pointers.size === 1;
  });
  canvas.addEventListener("pointermove", (event) => {
    const [was, now] = [pointers.get(event.pointerId), at(event)];
    if (!was || (isClick && apart(was, now) < CLICK_PX)) return;
    isClick = false;
    pointers.set(event.pointerId, now);
    pan([(now[0] - was[0]) / pointers.size, (now[1] - was[1]) / pointers.size]);
    const other = [...pointers.values()].find((each) => each !== now);
    if (other && apart(was, other) > 0) {
      zoom(apart(now, other) / apart(was, other), [(now[0] + other[0]) / 2, (now[1] + other[1]) / 2]);
    }
  });
  for (const end of ["pointerup", "pointercancel"]) {
    canvas.addEventListener(end, (event) => pointers.delete(event.pointerId));
  }
  // Not on pointerup: a tap's click comes after that, and would land on the menu just opened.
  canvas.addEventListener("click", (event) => isClick && choose(at(event)));
  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoom(Math.exp(-event.deltaY * (event.deltaMode ? 0.06 : 0.002)), at(event));
  }, { passive: false });
  canvas.addEventListener("keydown", (event) => {
    if (event.key in KEY_PANS_PX) pan(KEY_PANS_PX[event.key]);
    else if (event.key === "Enter") choose([canvas.clientWidth / 2, canvas.clientHeight / 2]);
  });
}
