// The view of one run.

import { watch } from "./api.js";
import { badge, bytes, clock, count, element, facts, fill, link, number, pager, progress, section, table } from "./dom.js";
import { lossesFirst, metricsSection } from "./metrics.js";
import { badgesOf, commitsOf } from "./standing.js";
import { statsSection } from "./stats.js";
import { drawTimeline } from "./timeline.js";

const PAGE = 25;

function factsOf({ summary, checkpoints, resumes_from }) {
  const { trainer, last } = summary, idle = Math.round(trainer?.idle_seconds);
  const damaged = checkpoints.filter((one) => one.damage).length;
  return facts([
    ["Job", trainer ? element("div.good", idle >= 60 ? `No step for ${idle} s` : "Training") : "None", trainer?.who],
    ["Last commit", last?.name ?? "–", last && clock(last.time)],
    ["Resumes from", resumes_from ?? "–"],
    ["Checkpoints", count(checkpoints.length), damaged > 0 && element("div.bad", `${count(damaged)} damaged`)],
    ["Size", bytes(summary.size), `${bytes(summary.state_size)} is training state`],
  ]);
}

function saveUnderWay(save) {
  const missing = save.missing_ranks, more = missing.length > 8 ? ` and ${count(missing.length - 8)} more` : "";
  const details = [
    `${count(save.world_size)} ${save.world_size === 1 ? "rank" : "ranks"}, since ${clock(save.start_time)}`,
    save.bytes_total > 0 && `${bytes(save.bytes_done)} of ${bytes(save.bytes_total)} written`,
    missing.length > 0 && `waiting for ${missing.length === 1 ? "rank" : "ranks"} ${missing.slice(0, 8).join(", ")}${more}`,
  ];
  return section(
    `Saving ${save.name}`,
    badge(save.phase, "accent"),
    element("p.quiet", details.filter(Boolean).join(" · ")),
    progress(save.bytes_done, save.bytes_total),
  );
}

// Newest first, with each rollback in its place among the commits.
function rowsOf({ checkpoints, rollbacks }) {
  const commits = commitsOf(checkpoints), isCommit = new Set(commits);
  const events = rollbacks.map(({ sequence, target }) => ({
    sequence,
    event: `Rolled back to ${commits.find((one) => one.sequence === target)?.name ?? "a checkpoint that has gone"}`,
  }));
  const line = [...commits, ...events].sort((a, b) => b.sequence - a.sequence);
  return [...checkpoints.filter((one) => !isCommit.has(one)).reverse(), ...line];
}

function checkpointTable(run, rows) {
  const metrics = ({ metrics = {} }) =>
    lossesFirst(Object.keys(metrics)).slice(0, 3).map((name) => `${name} ${number(metrics[name])}`).join(" · ");
  const columns = [
    ["Name", "name", (one) => link({ run, checkpoint: one.name }, one.name)],
    ["", "wraps", badgesOf],
    ["Step", "number.wide", (one) => count(one.step)],
    ["Saved", "wide", (one) => clock(one.time)],
    ["Ranks", "number.wide", (one) => count(one.world_size)],
    ["Size", "number", (one) => (one.size === undefined ? "–" : bytes(one.size))],
    ["Metrics", "wraps.wide", metrics],
  ];
  return table(columns, rows, (row, usual) => {
    if (row.event) return element("tr.event", element("td.wraps", { colSpan: columns.length }, `↩ ${row.event}`));
    return Object.assign(usual(), { className: row.abandoned ? "abandoned" : "" });
  });
}

export function showRun({ view, run, showTrail, signal }) {
  const top = element("div.stack"), list = element("div"), plot = element("div.plot.tall");
  const timeline = section("Timeline", [], plot);
  const [metrics, updateMetrics] = metricsSection();
  const open = (checkpoint) => (location.hash = new URLSearchParams({ run, checkpoint }));
  let rows = [], from = 0, drawn;

  function showPage(to) {
    from = to < rows.length ? to : 0;
    if (rows.length === 0) return fill(list, element("p.quiet", "There is no checkpoint yet."));
    fill(list, checkpointTable(run, rows.slice(from, from + PAGE)), pager(from, PAGE, rows.length, showPage));
  }

  watch("run", { run }, signal, (answer) => {
    if (!top.isConnected) fill(view, top, timeline, metrics, statsSection(run, signal), section("Checkpoints", [], list));
    showTrail(answer.target);
    fill(top, factsOf(answer), answer.summary.saves.map(saveUnderWay));
    // While a job trains, most answers differ only in its signs of life.
    const state = JSON.stringify([answer.checkpoints, answer.rollbacks]);
    if (state !== drawn) {
      drawn = state;
      const commits = commitsOf(answer.checkpoints);
      rows = rowsOf(answer);
      showPage(from);
      timeline.hidden = commits.length < 2;
      if (!timeline.hidden) drawTimeline(plot, commits, answer.rollbacks, open);
      updateMetrics(commits);
    }
    return answer.summary.saves.length > 0 ? 500 : 2000;
  });
}
