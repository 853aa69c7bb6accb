// A run's metrics by step.

import { element, fill, section, visible } from "./dom.js";
import { colour, draw, forgetPlots, label, stepAxis } from "./plots.js";

// A run may have a thousand.
const SHOWN = 3;

export function lossesFirst(names) {
  return names.sort((a, b) => /loss/.test(b) - /loss/.test(a) || a.localeCompare(b));
}

// Returns the section, and a function that gives it the run's commits.
export function metricsSection() {
  const charts = element("div.charts");
  const more = element("select", { ariaLabel: "More metrics", onchange: () => update(commits) });
  const node = section("Metrics", more, charts);
  let commits = [], known = "", shown = "", plots = new Map();

  function update(given) {
    commits = given;
    const names = lossesFirst([...new Set(commits.flatMap((one) => Object.keys(one.metrics)))]);
    node.hidden = names.length === 0;
    more.hidden = names.length <= SHOWN;
    if (known !== JSON.stringify(names)) {
      known = JSON.stringify(names);
      more.replaceChildren(...names.slice(SHOWN - 1).map((name) => new Option(visible(name), name)));
    }
    const chosen = more.hidden ? names : [...names.slice(0, SHOWN - 1), more.value];
    if (shown !== JSON.stringify(chosen)) {
      shown = JSON.stringify(chosen);
      forgetPlots(charts);
      plots = new Map(chosen.map((name) => [name, element("div.plot")]));
      fill(charts, [...plots].map(([name, plot]) => element("div", element("h3", name), plot)));
    }
    const axis = stepAxis(commits);
    for (const [name, plot] of plots) {
      const trace = (abandoned) => {
        const own = commits.filter((one) => one.abandoned === abandoned && typeof one.metrics[name] === "number");
        const color = colour(abandoned ? "quiet" : "accent");
        return {
          x: own.map(axis.of),
          y: own.map((one) => one.metrics[name]),
          text: own.map((one) => label(one.name) + (abandoned ? " (abandoned)" : "")),
          mode: abandoned ? "markers" : own.length > 100 ? "lines" : "lines+markers",
          line: { color, width: 2 },
          marker: { color, size: abandoned ? 7 : 5, symbol: abandoned ? "circle-open" : "circle" },
          hoverinfo: "text+y",
        };
      };
      draw(plot, [trace(true), trace(false)], { x: { title: axis.title } });
    }
  }

  return [node, update];
}
