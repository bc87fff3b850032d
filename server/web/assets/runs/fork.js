import { h } from "../dom.js";
import { whole } from "../format.js";

const MAX_NAME = 120;

/** Returns the last kept step that is not after `step`, or else the first that is kept. */
function keptNear({ kept, wholeStep }, step) {
  step = Math.min(step, Number(wholeStep ?? Infinity));
  const range = kept.findLast(({ first }) => Number(first) <= step);
  return range ? Math.min(step, Number(range.last)) : Number(kept[0].first);
}

/** Gives the command that forks a session at a step. A session's name has nothing that a shell would act on. */
export function forkCommand(session, step) {
  if (step === undefined || !session.kept.length) {
    return h("span", { class: "muted" }, "Click a chart, or move along it with the arrow keys, for the command that forks the run there.");
  }
  const from = keptNear(session, step);
  const suffix = `-from-${from}`;
  const side = from < step ? "the last before it is" : "the first is";
  return [
    h("span", { class: "muted" }, from === step ? `Fork from step ${whole(step)}:` : `Step ${whole(step)} has no kept state; ${side} ${whole(from)}:`),
    h("code", {}, `optstate fork ${session.name} ${session.name.slice(0, MAX_NAME - suffix.length)}${suffix} --step ${from}`),
  ];
}
