import { now } from "../api.js";
import { h } from "../dom.js";
import { duration, exactly, number, plural, span, whole } from "../format.js";

const MAX_WORKERS_SHOWN = 200;
const STATES = { WORKING: "missing", SENDING: "sending", WAITING: "in", SILENT: "silent", LEFT: "left" };
const HOLDS_UP = ["missing", "silent"];
const byName = new Intl.Collator("en", { numeric: true }).compare;

const stateOf = ({ state }) => STATES[state.replace("WORKER_STATE_", "")];
const counted = ({ outcome }) => outcome === "OUTCOME_COUNTED" || outcome === "OUTCOME_UNSPECIFIED";
const verdict = (contribution) => (counted(contribution) ? "counted" : contribution.outcome.replace("OUTCOME_", "").toLowerCase());

function outlook({ contributed, deadline, quorum }) {
  const short = quorum - contributed.length;
  if (!contributed.length) return "Waiting for the first contribution.";
  const left = Date.parse(deadline) - now();
  if (short > 0) return `Needs ${whole(short)} more for its quorum of ${whole(quorum)}${left < 0 ? ", and is past its deadline" : ""}.`;
  return `Has its quorum of ${whole(quorum)}.${left > 0 ? ` Closes in ${span(left)}, or when all are in.` : ""}`;
}

function describe(contribution) {
  const { reason, weight, innerSteps, norm, lateness, metrics } = contribution;
  return [
    reason ? `${verdict(contribution)} (${reason})` : verdict(contribution),
    `weight ${exactly(weight)}`,
    Number(innerSteps) > 0 && plural(innerSteps, "inner step"),
    Number(norm) !== 0 && `norm ${number(Number(norm), 5)}`,
    parseFloat(lateness) >= 0.001 && `${duration(1000 * parseFloat(lateness))} after the first`,
    ...Object.entries(metrics).map(([name, value]) => `${name} ${exactly(Number(value))}`),
  ].filter(Boolean).join(", ");
}

function workerRow(worker, closed) {
  const state = stateOf(worker);
  const parts = closed.map(({ contributors, leftOut }) => [...contributors, ...leftOut].find((part) => part.worker === worker.name));
  // A step's record has the worker's own metrics, which the latest contribution's lacks.
  const last = [...parts, ...worker.unlisted].findLast((part) => part && part.step === worker.last?.step && part.outcome === worker.last.outcome) ?? worker.last;
  return h("li", { class: state },
    h("span", { class: "name", title: worker.name }, worker.name),
    h("span", { class: `pill ${state}` }, state, worker.since && ` for ${span(now() - Date.parse(worker.since))}`),
    h("span", { class: "attendance", "aria-hidden": "true" }, parts.map((part, i) => h("i", {
      class: part && (counted(part) ? "counted" : "left-out"),
      title: `Step ${closed[i].position.step}: ${part ? describe(part) : "absent"}`,
    }))),
    h("span", { class: "muted tally" }, `${whole(worker.counted)} counted`, Number(worker.leftOut) > 0 && `, ${whole(worker.leftOut)} left out`),
    last && h("span", { class: `last ${counted(last) ? "muted" : "left-out"}` }, `Last: ${describe(last)}`));
}

/** Shows who is in and who is missing from the open round, and what became of each worker's recent contributions. */
export function roundPanel({ round, workers }, closed) {
  // When not all fit, those who hold the round up matter most.
  const shown = workers.toSorted((a, b) => HOLDS_UP.includes(stateOf(b)) - HOLDS_UP.includes(stateOf(a)))
    .slice(0, MAX_WORKERS_SHOWN).sort((a, b) => byName(a.name, b.name));
  const expected = round.contributed.length + round.missing.length + round.unnamed;
  return h("section", { class: "card round" },
    h("header", {},
      h("h2", {}, `Round for step ${whole(Number(round.step) + 1)}`),
      h("b", {}, `${whole(round.contributed.length)} of ${whole(Math.max(expected, round.quorum))} in`),
      h("span", { class: "muted" }, outlook(round), round.openTime && ` Open for ${span(now() - Date.parse(round.openTime))}.`)),
    round.advice !== "" && h("p", { class: "advice" }, round.advice),
    h("ul", {}, shown.map((worker) => workerRow(worker, closed))),
    workers.length > shown.length && h("p", { class: "muted" }, `And ${whole(workers.length - shown.length)} more.`),
    round.unnamed > 0 && h("p", { class: "muted" }, `${plural(round.unnamed, "more worker")} expected, not yet joined.`));
}
