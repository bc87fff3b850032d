import { get, now, poll } from "../api.js";
import { h, notice, update } from "../dom.js";
import { ago, clock, whole } from "../format.js";
import { Charts } from "./charts.js";
import { sessionPath } from "./curves.js";
import { activity } from "./list.js";
import { checkpointsPanel, figures, forksPanel, ruleLabel, settingsPanel, tensorsPanel } from "./panels.js";
import { roundPanel } from "./round.js";

function origin({ parent }, parentRow, choices) {
  const name = parentRow ? h("a", { href: choices.link(parent.session) }, parent.session) : `a former ${parent.session}`;
  return h("span", { class: "muted" }, "forked from ", name, ` at step ${whole(parent.step)}`);
}

// An automatic checkpoint holds a state that the run has left, so it has no place on the run's charts.
const marksOf = ({ checkpoints, parent }, forks) => [
  ...checkpoints.filter(({ automatic }) => !automatic).map(({ name, step }) => ({ step: Number(step), label: name, color: "muted" })),
  ...forks.map(({ name, parentStep = 0 }) => ({ step: parentStep, label: `fork ${name}`, color: "magenta" })),
  ...(parent ? [{ step: Number(parent.step), label: "forked here", color: "magenta" }] : []),
];

/** Says why the charts have changed other than by growing, if they have. */
function upheaval(before, session) {
  if (!before) return undefined;
  if (before.id !== session.id) return `This session was deleted, and another of its name was created at ${clock(session.createTime)}.`;
  const { time, cause, fromStep, toStep } = session.lastReplacement ?? {};
  if (time === before.lastReplacement?.time) return undefined;
  return `At ${clock(time)} the run went ${fromStep ? `from step ${whole(fromStep)} ` : ""}to step ${whole(toStep)} (${cause}). The charts show its history as it is now.`;
}

/** Returns the element that follows one session until the signal aborts. */
export function sessionView(name, { list, choices }, signal) {
  const path = sessionPath(name);
  const charts = new Charts({ list, choices }, signal);
  const tensors = tensorsPanel();
  const problem = notice();
  const news = h("p", { class: "news", role: "status", onclick: ({ target }) => target.matches("button") && update(news) });
  const [labels, summary, round] = [h("div", { class: "badges" }), h("dl", { class: "figures card" }), h("div")];
  const panels = h("div", { class: "contents", onclick: ({ target }) => target.matches("button") && charts.overlay.add(target.value) });
  const body = h("div", { class: "stack", hidden: true }, summary, round, charts.element, h("div", { class: "panels" }, panels, tensors.element));
  const back = h("a", { class: "back", href: choices.link() }, "← All sessions");

  let session, recent, isStale;
  const rowOf = () => ({ step: Number(session.position?.step ?? 0), updated: Date.parse(session.updateTime) || 0, damaged: session.damage !== "" });

  function showBadges() {
    const state = session && activity(rowOf(), isStale);
    update(labels, session && [
      session.rule !== "" && h("span", { class: "pill rule" }, ruleLabel(session.rule)),
      h("span", { class: `pill ${state}` }, state === "idle" ? `changed ${ago(now() - rowOf().updated)}` : state),
      session.node !== "" && h("span", { class: "muted" }, `on ${session.node}`),
      session.parent && list.isLoaded && origin(session, list.parentOf(session), choices),
    ]);
  }

  function report(message) {
    isStale = Boolean(message);
    problem.show(message);
    body.classList.toggle("stale", isStale);
    if (isStale) update(round); // Its waits would go on counting, or stand still as if nobody waited.
    list.doubt(name, isStale);
    showBadges();
  }

  // Each is fetched again only when what it depends on has changed.
  const seen = {};
  async function refresh() {
    const latest = await get(path, signal).catch((error) => {
      if (error.status === 404) [body.hidden, session] = [true, undefined];
      throw error;
    });
    session = latest;
    list.refresh(name, rowOf());
    if (session.damage !== "") {
      body.hidden = true;
      throw new Error(session.damage);
    }
    const event = upheaval(seen.session, session);
    if (event) update(news, event, h("button", { type: "button" }, "Dismiss"));
    seen.session = session;
    if (seen.updated !== session.updateTime) recent = await get(`${path}/recent`, signal);
    seen.updated = session.updateTime;
    const layout = `${session.position.timeline} ${session.tensorCount} ${session.stateBytes}`;
    if (seen.layout !== layout) tensors.show((await get(`${path}/tensors`, signal)).tensors);
    seen.layout = layout;
    const workers = session.round && await get(`${path}/workers`, signal);
    const forks = list.forksOf(session);
    await charts.show({ session, parent: list.parentOf(session), marks: marksOf(session, forks) });
    update(summary, figures(session, recent.steps));
    update(round, workers && roundPanel(workers, recent.steps));
    update(panels, checkpointsPanel(session), forksPanel(forks, choices), settingsPanel(session));
    body.hidden = false;
  }
  poll({ interval: 1000, signal, report }, refresh);
  choices.addEventListener("change", () => {
    back.href = choices.link();
    charts.show().catch((error) => signal.aborted || problem.show(error.message));
  }, { signal });
  signal.addEventListener("abort", () => list.doubt(name, false));

  return h("article", { class: "session stack" }, back, h("header", {}, h("h1", { tabindex: -1 }, name), labels), problem.element, news, body);
}
