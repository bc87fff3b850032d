import { now } from "../api.js";
import { h } from "../dom.js";
import { duration, number, plural, whole } from "../format.js";

const MAX_WORKERS_SHOWN = 200;

function outlook({ contributed, deadline }, quorum, workers) {
  const short = quorum - contributed.length;
  if (!contributed.length) return `Waiting for the first of ${plural(workers, "contribution")}.`;
  const left = Date.parse(deadline) - now();
  if (short > 0) return `Needs ${whole(short)} more for its quorum of ${whole(quorum)}${left < 0 ? ", and is past its deadline" : ""}.`;
  return left > 0 ? `Has its quorum of ${whole(quorum)}. Closes in ${duration(Math.ceil(left / 1000) * 1000)}, or when all are in.` : "Closing.";
}

/** Shows who is in and who is missing from the open round, and who made each of the last closed ones. */
export function roundPanel({ round, settings }, closed) {
  const { workers, quorum = workers } = settings.rounds;
  const states = new Map([
    ...closed.flatMap(({ weights }) => Object.keys(weights)).map((name) => [name, "left"]),
    ...round.missing.map((name) => [name, "missing"]),
    ...round.contributed.map((name) => [name, "in"]),
  ]);
  // When not all fit, those who hold the round up matter most.
  const missingFirst = [...new Set([...round.missing, ...states.keys()])];
  const names = missingFirst.slice(0, MAX_WORKERS_SHOWN).sort(new Intl.Collator("en", { numeric: true }).compare);
  const row = (name) => {
    const counted = closed.filter(({ weights }) => Object.hasOwn(weights, name));
    return h("li", { class: states.get(name) },
      h("span", { class: "name", title: name }, name),
      h("span", { class: `pill ${states.get(name)}` }, states.get(name)),
      h("span", { class: "attendance", "aria-hidden": "true" }, closed.map(({ step, weights }) => Object.hasOwn(weights, name)
        ? h("i", { class: "counted", title: `Step ${step}: weight ${number(weights[name])}` })
        : h("i", { title: `Step ${step}: absent` }))),
      h("span", { class: "muted tally" }, closed.length > 0 && `${counted.length} of the last ${closed.length}`));
  };
  return h("section", { class: "card round" },
    h("header", {},
      h("h2", {}, `Round for step ${whole(Number(round.step) + 1)}`),
      h("b", {}, `${whole(round.contributed.length)} of ${whole(workers)} in`),
      h("span", { class: "muted" }, outlook(round, quorum, workers))),
    h("ul", {}, names.map(row)),
    states.size > names.length && h("p", { class: "muted" }, `And ${whole(states.size - names.length)} more.`),
    round.unnamed > 0 && h("p", { class: "muted" }, `${plural(round.unnamed, "more worker")} expected, not yet joined.`));
}
