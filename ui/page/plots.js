// What all plots share.

import { visible } from "./dom.js";

export function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

// Plotly reads tags such as links in its labels, so users' text must be escaped.
export function label(text) {
  const short = text.length > 80 ? `${text.slice(0, 40)}…${text.slice(-39)}` : text;
  return visible(short).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// The x values for some checkpoints: their steps, or if any has none, their order.
export function stepAxis(checkpoints) {
  const hasSteps = checkpoints.every((one) => typeof one.step === "number");
  const order = new Map(checkpoints.map((one, index) => [one, index + 1]));
  return { title: hasSteps ? "step" : "commit", of: (one) => (hasSteps ? one.step : order.get(one)) };
}

// `node` must be in the document. Drawing it again keeps the reader's zoom.
export function draw(node, traces, { x = {}, y = {}, legend = false }) {
  const axis = ({ title, ...rest }) => ({
    title: title && { text: title, standoff: 6 },
    gridcolor: colour("line"),
    linecolor: colour("line"),
    zeroline: false,
    automargin: true,
    exponentformat: "e",
    minorloglabels: "complete",
    ...rest,
  });
  const layout = {
    xaxis: axis(x),
    yaxis: axis(y),
    showlegend: legend,
    legend: { orientation: "h", x: 0, y: 1, yref: "container", yanchor: "top", itemsizing: "constant" },
    margin: { t: 10, r: 12, b: 10, l: 10 },
    font: { family: getComputedStyle(node).fontFamily, size: 12, color: colour("quiet") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    hovermode: "closest",
    uirevision: "same",
  };
  return Plotly.react(node, traces, layout, { displayModeBar: false, responsive: true });
}

// Plotly keeps a plot that has left the document, until it is told.
export function forgetPlots(within) {
  for (const node of within.querySelectorAll(".js-plotly-plot")) Plotly.purge(node);
}
