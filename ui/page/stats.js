// The tensors of a run that have moved most. The server reads them only when it is asked to.

import { start, watch } from "./api.js";
import { bytes, count, element, fill, number, pager, progress, section, table, tensorName } from "./dom.js";
import { draw, forgetPlots, label, stepAxis } from "./plots.js";

const PAGE = 8;
const PLOTTED_AT_FIRST = 4;
const COLOURS = ["#d9434e", "#3b74e0", "#d98a12", "#1f9d68", "#9560d8", "#1ba3b8", "#d85fa6", "#7d8799"];

function showResult(body, { checkpoints, tensors }) {
  const plots = { rms: element("div.plot.tall"), largest: element("div.plot.tall") }, list = element("div");
  const plotted = new Set(tensors.rows.slice(0, PLOTTED_AT_FIRST));
  const colourOf = (tensor) => COLOURS[tensors.rows.indexOf(tensor) % COLOURS.length];
  const axis = stepAxis(checkpoints), steps = checkpoints.map(axis.of);

  function plot() {
    for (const [measure, node] of Object.entries(plots)) {
      const traces = [...plotted].reverse().map((tensor) => {
        // The line breaks where a rollback has taken the steps back.
        const points = steps.flatMap((step, at) => (at > 0 && step <= steps[at - 1] ? [null, at] : [at]));
        const each = (value) => points.map((at) => (at === null ? null : value(at)));
        const isBroken = (at) => tensor.non_finite[at] > 0;
        const note = (at) => (isBroken(at) ? `<br>${count(tensor.non_finite[at])} not finite` : "");
        return {
          x: each((at) => steps[at]),
          y: each((at) => tensor[measure][at]),
          text: each((at) => `${label(tensorName(tensor))}<br>${label(checkpoints[at].name)}${note(at)}`),
          mode: steps.length > 100 ? "lines" : "lines+markers",
          line: { color: colourOf(tensor), width: 2 },
          marker: {
            symbol: points.map((at) => (isBroken(at) ? "x" : checkpoints[at]?.abandoned ? "circle-open" : "circle")),
            size: points.map((at) => (isBroken(at) ? 11 : checkpoints[at]?.abandoned ? 8 : 5)),
            line: { width: 1, color: colourOf(tensor) },
            opacity: 1,
          },
          hoverinfo: "text+y",
        };
      });
      draw(node, traces, { x: { title: axis.title }, y: { type: "log", nticks: 6 } });
    }
  }

  function choice(tensor) {
    const onchange = ({ target }) => {
      plotted[target.checked ? "add" : "delete"](tensor);
      plot();
    };
    const swatch = element("span.swatch");
    swatch.style.background = colourOf(tensor);
    return [element("input", { type: "checkbox", ariaLabel: "Plot it", checked: plotted.has(tensor), onchange }), swatch];
  }

  function showPage(from) {
    const change = (one) => (one.change === "Infinity" ? element("span.bad", "not finite") : `${number(one.change)}×`);
    const columns = [
      ["Plot", "tight", choice],
      ["Tensor", "name", tensorName],
      ["Change", "number", change],
      ["At", "wraps", (one) => one.at ?? "–"],
    ];
    fill(list, table(columns, tensors.rows.slice(from, from + PAGE)), pager(from, PAGE, tensors.rows.length, showPage));
  }

  const damaged = checkpoints.filter((one) => one.damage).length;
  const summary = `Read ${count(tensors.count)} tensors in ${count(checkpoints.length)} checkpoints.`;
  const chart = (title, node) => element("div", element("h3", title), node);
  fill(
    body,
    element("p.quiet", summary, damaged > 0 && element("span.bad", ` Passed over ${count(damaged)} damaged.`)),
    tensors.count > 0 && [element("div.charts", chart("Root mean square", plots.rms), chart("Largest value", plots.largest)), list],
  );
  if (tensors.count === 0) return;
  showPage(0);
  plot();
}

export function statsSection(run, signal) {
  const body = element("div");
  const counts = [5, 10, 25, 100].map((last) => new Option(`Last ${last}`, last, false, last === 10));
  const last = element("select", { ariaLabel: "Checkpoints to read" }, counts, new Option("All", 0));
  const find = element("input", { type: "search", placeholder: "Name contains", ariaLabel: "Tensors to read" });
  const refresh = watch("stats", { run }, signal, (state) => {
    forgetPlots(body);
    if (state === null) {
      fill(body, element("p.quiet", "Finds the tensors whose values have moved most. It reads the checkpoints' bytes."));
    } else if (state.error) {
      fill(body, element("p.notice.bad", state.error));
    } else if (state.result) {
      showResult(body, state.result);
    } else {
      fill(body, element("p.quiet", `Read ${bytes(state.done)} of ${bytes(state.total)}`), progress(state.done, state.total));
      return 300;
    }
    return Infinity;
  });
  const read = () => start("stats", { run, last: last.value, find: find.value }).then(refresh);
  find.onkeydown = ({ key }) => key === "Enter" && read();
  return section("Tensor stats", [find, last, element("button.main", { onclick: read }, "Read")], body);
}
