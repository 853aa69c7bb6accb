// A run's commits and rollbacks: the step that it had reached at each time.

import { localTime } from "./dom.js";
import { colour, draw, label, stepAxis } from "./plots.js";

// The first that fits a commit gives its marker: name, test, colour, symbol and size.
const KINDS = [
  ["damaged", (one) => one.damage, "bad", "square", 10],
  ["diverged", (one) => one.diverged_count > 0, "bad", "x", 10],
  ["rescue", (one) => one.rescued, "rescue", "diamond", 12],
  ["abandoned", (one) => one.abandoned, "quiet", "circle-open", 7],
  ["save", () => true, "accent", "circle", 7],
];

export async function drawTimeline(node, commits, rollbacks, open) {
  const axis = stepAxis(commits);
  const path = { x: [], y: [] }, back = { x: [], y: [] }, ends = { x: [], y: [], text: [] };
  const add = (line, time, value) => {
    line.x.push(time && localTime(time));
    line.y.push(value);
  };
  for (const [index, one] of commits.entries()) {
    add(path, one.time, axis.of(one));
    // A rollback records no time, so it is drawn at the commit before it.
    const next = commits[index + 1]?.sequence ?? Infinity;
    const rollback = rollbacks.findLast(({ sequence }) => sequence > one.sequence && sequence < next);
    if (!rollback) continue;
    add(path, null, null);
    // Its target may have been pruned since.
    const target = commits.find(({ sequence }) => sequence === rollback.target);
    const level = axis.of(target ?? one);
    add(back, one.time, axis.of(one));
    for (const line of [back, ends, path]) add(line, one.time, level);
    add(back, null, null);
    ends.text.push(target ? `rolled back to ${label(target.name)}` : "rolled back");
  }

  const line = (points, tone, dash) => ({
    ...points, mode: "lines", line: { color: colour(tone), width: 1.5, dash }, hoverinfo: "skip", showlegend: false,
  });
  const kindOf = (one) => KINDS.find(([, fits]) => fits(one));
  const markers = KINDS.map((kind) => {
    const [name, , tone, symbol, size] = kind, own = commits.filter((one) => kindOf(one) === kind);
    return {
      name,
      x: own.map((one) => localTime(one.time)),
      y: own.map(axis.of),
      text: own.map((one) => label(one.name)),
      customdata: own.map((one) => one.name),
      mode: "markers",
      marker: { color: colour(tone), symbol, size: own.length > 150 ? 3 : size },
      hoverinfo: "text+x+name",
    };
  });
  const marker = { color: colour("warn"), symbol: "triangle-down", size: 11 };
  const traces = [
    line(path, "accent"),
    line(back, "warn", "dot"),
    ...markers.reverse(),
    { ...ends, name: "rollback", mode: "markers", marker, hoverinfo: "text" },
  ];
  await draw(node, traces.filter(({ x }) => x.length > 0), { x: { type: "date" }, y: { title: axis.title }, legend: true });
  node.removeAllListeners?.("plotly_click");
  node.on?.("plotly_click", ({ points: [{ customdata }] }) => customdata && open(customdata));
}
