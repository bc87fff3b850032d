import { now } from "../api.js";
import { h, table, update } from "../dom.js";
import { ago, bytes, compact, duration, exactly, moment, number, plural, whole } from "../format.js";

const MAX_ROWS = 200;

export const ruleLabel = (rule) => (rule === "none" ? "saves" : rule);

const heading = (title, count) => h("h2", {}, title, count > 0 && h("span", { class: "muted" }, ` ${whole(count)}`));
const scroller = (label, ...content) => h("div", { class: "scroller", tabindex: 0, role: "group", "aria-label": label }, content);

const boundedTable = (headings, items, cells) => [
  table(headings, items.slice(0, MAX_ROWS).map(cells)),
  items.length > MAX_ROWS && h("p", { class: "muted" }, `And ${whole(items.length - MAX_ROWS)} more.`),
];

const listPanel = (title, items, none, headings, cells) => h("section", { class: "card", id: title.toLowerCase() },
  heading(title, items.length),
  items.length ? scroller(title, boundedTable(headings, items, cells)) : h("p", { class: "muted" }, none));

export const checkpointsPanel = ({ checkpoints }) =>
  listPanel("Checkpoints", checkpoints.toReversed(), "None yet.", ["Name", "Step", "Made"], ({ name, step, createTime, automatic }) => [
    [name, automatic && h("span", { class: "pill" }, "automatic")],
    whole(step),
    h("time", { title: moment(createTime) }, ago(now() - Date.parse(createTime))),
  ]);

export const forksPanel = (forks, choices) =>
  listPanel("Forks", forks, "No session was forked from this one.", ["Session", "From step", "Now at", "Charts"],
    ({ name, parentStep = 0, step }) => [
      h("a", { href: choices.link(name) }, name), whole(parentStep), whole(step),
      h("button", { type: "button", class: "toggle", value: name, "aria-label": `Compare with ${name}` }, "Compare"),
    ]);

/** Returns the milliseconds that a step took, over the last ten seconds of some steps or the last five of them. */
function paceOf(steps) {
  const [times, last] = [steps.map(({ time }) => Date.parse(time)), steps.length - 1];
  const first = Math.max(0, Math.min(last - 5, times.findLastIndex((time) => time < times[last] - 10_000) + 1));
  return (times[last] - times[first]) / (steps[last]?.position.step - steps[first]?.position.step);
}

export function figures(session, recent) {
  const [loss, pace] = [recent.findLast(({ metrics }) => Object.hasOwn(metrics, "loss"))?.metrics.loss, paceOf(recent)];
  const figure = (label, value, unit) => h("div", {}, h("dt", {}, label), h("dd", {}, value, unit && h("small", {}, ` ${unit}`)));
  return [
    figure("Step", whole(session.position.step)),
    loss !== undefined && figure("Loss", number(Number(loss), 6)),
    pace > 0 && (pace < 1000 ? figure("Pace", number(1000 / pace, 3), "steps/s") : figure("Pace", duration(pace), "a step")),
    figure("Parameters", compact(session.parameterCount)),
    figure("State", ...bytes(session.stateBytes).split(" ")),
    figure("On disk", ...bytes(session.storedBytes).split(" ")),
  ];
}

function hyperparameters(group) {
  return Object.entries(group).filter(([, value]) => value !== false).map(([key, value]) =>
    h("span", { class: "setting" }, key.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`),
      value !== true && [" ", h("b", {}, exactly(Number(value)))]));
}

export function settingsPanel({ rule, groups, settings, kept, timelineCause, createTime }) {
  const { rounds, durability } = settings ?? {};
  const facts = [
    ...groups.slice(0, MAX_ROWS).map((group, i) => [groups.length > 1 ? `Group ${i}` : "Hyperparameters", hyperparameters(group)]),
    rule !== "none" && ["Saved", durability === "DURABILITY_CHECKPOINT" ? "at checkpoints and at a clean stop" : "with every step"],
    rounds && ["Rounds", [
      rounds.workers ? plural(rounds.workers, "worker") : "elastic",
      rounds.quorum && `quorum ${whole(rounds.quorum)}`,
      rounds.deadline && `deadline ${duration(1000 * parseFloat(rounds.deadline))}`,
      rounds.maxStaleness && `up to ${plural(rounds.maxStaleness, "step")} stale`,
      parseFloat(rounds.workerTimeout) && `silent after ${duration(1000 * parseFloat(rounds.workerTimeout))}`,
      { AGGREGATE_MEDIAN: "median", AGGREGATE_TRIMMED: `mean trimmed by ${rounds.trim ?? 0.2}` }[rounds.aggregate],
      rounds.clip && `clip ${rounds.clip}`,
      rounds.maxWeight && `weight at most ${rounds.maxWeight}`,
      rounds.outlier && `outliers past ${rounds.outlier}×`,
      rounds.wire.match(/INT\d/)?.[0].toLowerCase(),
      rounds.fragments > 1 && plural(rounds.fragments, "fragment"),
    ].filter(Boolean).join(", ")],
    ["Timeline", `since ${timelineCause}`],
    ["Created", moment(createTime)],
    ["Kept steps", kept.map(({ first, last }) => (first === last ? whole(first) : `${whole(first)} to ${whole(last)}`)).join("; ")],
  ];
  return h("section", { class: "card", id: "settings" }, heading("Settings"),
    scroller("Settings", h("dl", { class: "facts" }, facts.filter(Boolean).map(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]))));
}

export function tensorsPanel() {
  let tensors = [];
  const title = h("div");
  const rows = scroller("Tensors");
  const filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter tensors", oninput: draw });
  function draw() {
    const matches = tensors.filter(({ name }) => name.toLowerCase().includes(filter.value.trim().toLowerCase()));
    const grouped = tensors.some(({ group }) => group > 0);
    filter.hidden = tensors.length <= 8 && !filter.value;
    update(title, heading("Tensors", tensors.length));
    update(rows, boundedTable(["Name", "Shape", "Type"], matches, ({ name, shape, dtype, buffer, group }) => [
      [h("bdi", {}, name), (buffer || grouped) && h("span", { class: "pill" }, buffer ? "buffer" : `group ${group}`)],
      shape.join(" × ") || "scalar",
      dtype.replace("D_TYPE_", "").toLowerCase(),
    ]));
  }
  return {
    element: h("section", { class: "card", id: "tensors" }, h("header", {}, title, filter), rows),
    show(described) {
      tensors = described;
      draw();
    },
  };
}
