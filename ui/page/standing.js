// How a checkpoint stands in its run.

import { badge } from "./dom.js";

export function badgesOf(one) {
  return [
    one.damage && badge("damaged", "bad"),
    one.diverged_count > 0 && badge("diverged", "bad"),
    one.rescued && badge("rescued", "rescue"),
    one.abandoned && badge("abandoned"),
    one.stripped && badge("stripped"),
    one.copied && badge(one.averaged.length > 0 ? "average" : "copy"),
    one.pinned && badge("pinned", "accent"),
  ];
}

// The checkpoints that the run has committed, those that were abandoned too, oldest first.
export function commitsOf(checkpoints) {
  return checkpoints.filter((one) => one.on_line || one.abandoned);
}
