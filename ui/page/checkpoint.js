// The view of one checkpoint.

import { start, watch } from "./api.js";
import { badge, bytes, clock, count, element, facts, fill, number, pager, progress, section, table, tensorName } from "./dom.js";
import { badgesOf } from "./standing.js";

// As many as the server gives.
const PAGE = 100;

// For a list that the server has cut short.
function rest({ count: all, rows }) {
  return all > rows.length ? ` and ${count(all - rows.length)} more` : "";
}

function noticesOf(info, verifying) {
  const diverged = { count: info.diverged_count, rows: info.diverged };
  const isReading = verifying && !("result" in verifying) && !verifying.error;
  return [
    info.damage && element("p.notice.bad", element("strong", "Damaged: "), info.damage),
    diverged.count > 0 &&
      element("p.notice.bad", element("strong", "Diverged in "), diverged.rows.map(tensorName).join(", "), rest(diverged)),
    info.averaged?.length > 0 && element("p.notice.accent", `The average of ${info.averaged.join(", ")}`),
    verifying?.result && !info.damage && element("p.notice.good", "Every byte is as it was saved."),
    verifying?.error && element("p.notice.bad", verifying.error),
    isReading && element("p.notice.accent", "Verifying…", progress(verifying.done, verifying.total)),
  ];
}

function factsOf(info) {
  const metrics = Object.entries(info.metrics).slice(0, 8).map(([name, value]) => [name, number(value)]);
  const [day, time] = clock(info.time).split(" ");
  return facts([
    ["Step", count(info.step)],
    ["Saved", time, day],
    ["Size", bytes(info.size)],
    ["Ranks", count(info.world_size)],
    ...metrics,
  ]);
}

function tensorTable(rows) {
  const notes = (one) => [one.kept_name !== one.name && badge("tied", "accent"), one.differs && badge("ranks differ", "warn")];
  const columns = [
    ["Name", "name", (one) => [tensorName(one), " ", notes(one)]],
    ["Dtype", "", (one) => one.dtype],
    ["Shape", "wraps", (one) => one.shape.join("×") || "scalar"],
    ["Size", "number.wide", (one) => bytes(one.size)],
    ["File", "wraps.wide", (one) => element("span.quiet", one.file)],
  ];
  return table(columns, rows);
}

function listSection(title, list, columns) {
  return list?.count > 0 && section(title, [], table(columns, list.rows), rest(list) && element("p.quiet", rest(list)));
}

export function showCheckpoint({ view, run, checkpoint, showTrail, signal }) {
  const query = { run, checkpoint, find: "", from: 0 };
  const go = (changes) => {
    Object.assign(query, changes);
    refresh();
  };
  const oninput = ({ target }) => go({ find: target.value, from: 0 });
  const find = element("input", { type: "search", placeholder: "Name contains", ariaLabel: "Tensors to show", oninput });
  const verify = element("button.main", { onclick: () => start("verify", query).then(refresh) }, "Verify");
  const top = element("div.stack"), list = element("div"), bottom = element("div.stack");
  const tensorSection = section("Tensors", find, list);

  const refresh = watch("checkpoint", query, signal, ({ target, info, verifying, tensors, ties, files }) => {
    if (!top.isConnected) fill(view, top, tensorSection, bottom);
    showTrail(target);
    const isReadable = info.id !== undefined;
    fill(
      top,
      section(info.name, [badgesOf(info), isReadable && verify], element("p.quiet", info.path)),
      noticesOf(info, verifying),
      isReadable && factsOf(info),
      listSection("Ties", ties, [
        ["Stored as", "name", ({ part, names }) => tensorName({ part, name: names.rows[0] })],
        ["Also named", "name", ({ names }) => names.rows.slice(1).join(", ") + rest(names)],
      ]),
    );
    tensorSection.hidden = !tensors;
    if (tensors?.count === 0) fill(list, element("p.quiet", "There is no such tensor."));
    if (tensors?.count > 0) fill(list, tensorTable(tensors.rows), pager(query.from, PAGE, tensors.count, (from) => go({ from })));
    fill(bottom, listSection("Files", files, [["Path", "name", (one) => one.path], ["Size", "number", (one) => bytes(one.size)]]));
    return verifying && !("result" in verifying) && !verifying.error ? 300 : 10000;
  });
}
