// Geometry of lines, which are lists of places in metres.

export const apartM = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

export const between = (a, b, share) => [a[0] + share * (b[0] - a[0]), a[1] + share * (b[1] - a[1])];

// The segment of some lines that is nearest to a place, and how far away it is.
export function nearestSegment(lines, placeM) {
  let best = { awayM: Infinity };
  for (const line of lines) {
    for (let end = 1; end < line.length; end++) {
      const [a, b] = [line[end - 1], line[end]];
      const along = (placeM[0] - a[0]) * (b[0] - a[0]) + (placeM[1] - a[1]) * (b[1] - a[1]);
      const share = Math.min(Math.max(along / (apartM(a, b) ** 2 || 1), 0), 1);
      const awayM = apartM(between(a, b, share), placeM);
      if (awayM < best.awayM) best = { endsM: [a, b], share, awayM };
    }
  }
  return best;
}

// What is left of a line after its first `doneM` metres.
export function remainder(line, doneM) {
  for (let end = 1; end < line.length; end++) {
    const lengthM = apartM(line[end - 1], line[end]);
    if (doneM < lengthM) return [between(line[end - 1], line[end], doneM / lengthM), ...line.slice(end)];
    doneM -= lengthM;
  }
  return [];
}
