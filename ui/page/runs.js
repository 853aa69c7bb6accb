// The view of all runs.

import { watch } from "./api.js";
import { badge, bytes, clock, count, element, facts, fill, link, pager, progress, section, table } from "./dom.js";

const PAGE = 100;

function stateOf(run) {
  if (run.error) return [badge("unreadable", "bad"), element("span.quiet", run.error)];
  return [
    run.trainer && badge("training", "good"),
    run.saves.length > 0 && badge("saving", "accent"),
    run.damaged > 0 && badge(`${run.damaged} damaged`, "bad"),
  ];
}

export function showRuns({ view, showTrail, signal }) {
  let from = 0;

  function render(answer) {
    const { target, runs, total } = answer;
    if (runs.length === 1 && runs[0].name === ".") return location.replace("#run=.");
    showTrail(target);
    const largest = runs.reduce((most, run) => Math.max(most, run.size), 0);
    const columns = [
      ["Run", "name", (run) => link({ run: run.name }, run.name)],
      ["", "wraps", stateOf],
      ["Last commit", "name.wide", (run) => run.last?.name ?? "–"],
      ["Step", "number", (run) => count(run.last?.step)],
      ["Saved", "wide", (run) => clock(run.last?.time)],
      ["Checkpoints", "number.wide", (run) => count(run.checkpoints)],
      ["Size", "number", (run) => [bytes(run.size), progress(run.size, largest)]],
    ];
    const go = (to) => {
      from = to;
      render(answer);
    };
    fill(
      view,
      facts([
        ["Runs", count(total.runs), `${count(runs.filter((run) => run.trainer).length)} training now`],
        ["Checkpoints", count(total.checkpoints)],
        ["Size", bytes(total.size)],
        ["Training state", bytes(total.state_size), "optimizers and extra"],
      ]),
      section(
        "Runs",
        [],
        runs.length > 0 ? table(columns, runs.slice(from, from + PAGE)) : element("p.quiet", "There is no run here yet."),
        pager(from, PAGE, runs.length, go),
      ),
    );
    return 5000;
  }

  watch("runs", {}, signal, render);
}
