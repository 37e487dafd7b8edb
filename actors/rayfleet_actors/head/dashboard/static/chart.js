// One reading of an action over time.

import { h } from "./dom.js";
import { size } from "./format.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [380, 140, 56, 10, 120];

/** Null where there is no reading at all. A missing one leaves a gap. */
export function chart(title, samples, reading, limit) {
  const known = samples.filter((sample) => sample.usage[reading] != null);
  if (!known.length) return null;
  const peak = known.reduce((most, sample) => Math.max(most, sample.usage[reading]), 0);
  const ceiling = Math.max(peak, limit ?? 0, 1);
  const [first, last] = [samples[0].at, samples.at(-1).at];
  const x = (at) => (LEFT + ((WIDTH - LEFT - 2) * (at - first)) / (last - first || 1)).toFixed(1);
  const y = (mib) => BOTTOM - ((BOTTOM - TOP) * mib) / ceiling;
  const across = (kind, mib) => h(`line.${kind}`, { x1: LEFT, x2: WIDTH, y1: y(mib), y2: y(mib) });
  const clock = (at) => new Date(at * 1000).toLocaleString([], last - first > 86400 ? {} : { timeStyle: "medium" });

  const runs = [[]];
  for (const { at, usage } of samples) {
    if (usage[reading] == null) runs.push([]);
    else runs.at(-1).push([x(at), y(usage[reading]).toFixed(1)]);
  }
  const note = `peak ${size(peak)}` + (limit ? ` of ${size(limit)} reserved` : "");
  return h("figure", {},
    h("figcaption", {}, title, " ", h("span.muted", {}, note)),
    h("svg.chart", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title} over time, ${note}` },
      [0, ceiling / 2, ceiling].map((mib) => [
        across("grid", mib),
        h("text", { x: LEFT - 6, y: y(mib) + 4, "text-anchor": "end" }, size(mib)),
      ]),
      limit > 0 && across("limit", limit),
      runs.filter((run) => run.length).map((run) => [
        h("path.area", { d: `M${run[0][0]},${BOTTOM} L${run.join(" ")} V${BOTTOM}` }),
        h("path.line", { d: `M${run[0]} L${run.join(" ")}` }),
      ]),
      h("text", { x: LEFT, y: HEIGHT - 3 }, clock(first)),
      h("text", { x: WIDTH, y: HEIGHT - 3, "text-anchor": "end" }, clock(last))));
}
