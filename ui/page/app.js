// Chooses the view by the address: #run=RUN&checkpoint=NAME, #run=RUN, or nothing for all runs.

import { report } from "./api.js";
import { showCheckpoint } from "./checkpoint.js";
import { element, fill, link, visible } from "./dom.js";
import { forgetPlots } from "./plots.js";
import { showRun } from "./run.js";
import { showRuns } from "./runs.js";

let leaving = new AbortController();

function route() {
  leaving.abort();
  leaving = new AbortController();
  const { run, checkpoint } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const view = document.getElementById("view");
  forgetPlots(view);
  fill(view, element("p.quiet", "Loading…"));
  report(null);
  scrollTo(0, 0);

  function showTrail(target) {
    const trail = document.getElementById("trail");
    trail.title = visible(target);
    const steps = [[run === "." ? { run } : {}, target.split("/").findLast(Boolean) ?? target]];
    if (run && run !== ".") steps.push([{ run }, run]);
    if (checkpoint) steps.push([{ run, checkpoint }, checkpoint]);
    const [, here] = steps.pop();
    fill(trail, steps.map((step) => link(...step)), element("strong", here));
    document.title = `${visible(here)} · Tiepoint`;
  }

  const show = checkpoint ? showCheckpoint : run ? showRun : showRuns;
  show({ view, run, checkpoint, showTrail, signal: leaving.signal });
}

addEventListener("hashchange", route);
// The plots have their colours drawn in.
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", route);
route();
