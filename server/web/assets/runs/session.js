import { get, now, poll } from "../api.js";
import { h, notice, update } from "../dom.js";
import { ago, whole } from "../format.js";
import { Charts } from "./charts.js";
import { History } from "./history.js";
import { activity, sessionLink } from "./list.js";
import { checkpointsPanel, figures, forksPanel, settingsPanel, tensorsPanel } from "./panels.js";
import { roundPanel } from "./round.js";

function badges({ rule, parent, node }, row) {
  const state = activity(row);
  return [
    rule !== "" && h("span", { class: "pill rule" }, rule),
    h("span", { class: `pill ${state}` }, state === "idle" ? `changed ${ago(now() - row.updated)}` : state),
    node !== "" && h("span", { class: "muted" }, `on ${node}`),
    parent && h("span", { class: "muted" }, "forked from ", h("a", { href: sessionLink(parent.session) }, parent.session), ` at step ${whole(parent.step)}`),
  ];
}

// An automatic checkpoint holds a state that the run has left, so it has no place on the run's charts.
const marksOf = ({ checkpoints }, forks) => [
  ...checkpoints.filter(({ automatic }) => !automatic).map(({ name, step }) => ({ step: Number(step), label: name, color: "muted" })),
  ...forks.map(({ name, parentStep = 0 }) => ({ step: parentStep, label: `fork ${name}`, color: "magenta" })),
];

/** Returns the element that follows one session until the signal aborts. */
export function sessionView(name, list, signal) {
  const path = `sessions/${encodeURIComponent(name)}`;
  const history = new History(path);
  const charts = new Charts(history, signal);
  const tensors = tensorsPanel();
  const problem = notice();
  const [labels, summary, round, panels] = [h("div", { class: "badges" }), h("dl", { class: "figures card" }), h("div"), h("div", { class: "contents" })];
  const noSteps = h("p", { class: "card empty" }, "The charts begin with the next step.");
  const body = h("div", { class: "stack", hidden: true }, summary, round, noSteps, charts.element, h("div", { class: "panels" }, panels, tensors.element));

  // Each is fetched or drawn again only when what it depends on has changed.
  const seen = {};
  async function refresh() {
    const session = await get(path, signal).catch((error) => {
      if (error.status === 404) {
        body.hidden = true;
        update(labels);
      }
      throw error;
    });
    const { step = 0, timeline } = session.position ?? {};
    const row = { step: Number(step), updated: Date.parse(session.updateTime) || 0, damaged: session.damage !== "" };
    list.refresh(name, row);
    update(labels, badges(session, row));
    if (row.damaged) {
      body.hidden = true;
      throw new Error(session.damage);
    }
    if (seen.position !== `${timeline} ${step}`) {
      await history.fetch(row.step, signal);
      seen.position = history.loading ? undefined : `${timeline} ${step}`;
      seen.marks = undefined;
    }
    if (seen.tensors !== `${timeline} ${session.tensorCount}`) {
      tensors.show((await get(`${path}/tensors`, signal)).tensors);
      seen.tensors = `${timeline} ${session.tensorCount}`;
    }
    const forks = list.forksOf(name);
    const marks = marksOf(session, forks);
    if (seen.marks !== JSON.stringify(marks)) charts.show(marks);
    seen.marks = JSON.stringify(marks);
    update(summary, figures(session, history.loading ? {} : history));
    update(round, session.round && roundPanel(session, history.rounds));
    update(panels, checkpointsPanel(session), forksPanel(forks), settingsPanel(session));
    noSteps.hidden = history.steps.length > 0;
    body.hidden = false;
    return history.loading;
  }
  poll({ interval: 1000, signal, report: problem.show }, refresh);

  return h("article", { class: "session stack" },
    h("a", { class: "back", href: "#/runs" }, "← All sessions"),
    h("header", {}, h("h1", { tabindex: -1 }, name), labels),
    problem.element, body);
}
