import { Address } from "../address.js";
import { get } from "../api.js";
import { h, notice, update } from "../dom.js";
import { Controls } from "./controls.js";
import { Player } from "./player.js";
import { fromQuery, PRESETS, toQuery } from "./presets.js";
import { lastStep, Stage } from "./stage.js";

const OWN_SETTINGS = "Your own settings. Each step’s displacement is the carry from the steps before it plus a term from the new gradient.";

export function explorerView(signal) {
  let trace, traced, stage, wantedStep, edited;
  let busy = false;
  // The address that is being opened is already in the history.
  let opening = false;
  const address = new Address(signal);
  const problem = notice();
  const unsolved = h("p", { class: "card empty unsolved", hidden: true });
  const lesson = h("p", { class: "lesson" });
  const stageHolder = h("div");
  const player = new Player(draw, signal);
  const follow = h("input", { type: "checkbox", id: "follow", onchange: draw });
  const transport = h("div", { class: "card transport" }, player.element, h("label", {}, follow, "Zoom to the step"));
  const controls = new Controls({ onChange: edit, onReset: () => load(PRESETS[0].settings, 0), problem: problem.element });
  const presets = PRESETS.map(({ name, settings, step }) => h("button", { type: "button", onclick: () => load(settings, step) }, name));

  function load(settings, step, gesture) {
    edited = gesture;
    player.pause();
    controls.settings = settings;
    wantedStep = step;
    solve();
  }

  function edit({ target }) {
    edited = target.type === "checkbox" ? undefined : target;
    solve();
  }

  // One request runs at a time, and the next takes the newest settings, so a slider cannot build up a queue.
  async function solve() {
    if (busy) return;
    busy = true;
    const query = String(toQuery(controls.settings));
    const outcome = await get("trace", signal, query).catch((error) => error);
    busy = false;
    if (signal.aborted) return;
    const failure = outcome instanceof Error ? outcome.message : undefined;
    const outdated = query !== String(toQuery(controls.settings));
    problem.show(failure);
    controls.blame(failure);
    showFailure(failure, outcome.status === 400);
    if (!failure) accept(outcome, query);
    if (outdated) solve();
    else [wantedStep, opening] = [undefined, false];
  }

  /** Hides the last settings' numbers, which would pass for the new ones', and keeps their room so that nothing moves. */
  function showFailure(failure, badSettings) {
    if (failure) player.pause();
    for (const element of [stageHolder, transport]) element.classList.toggle("void", Boolean(failure));
    update(unsolved, badSettings ? `These settings cannot be run: ${failure}` : failure);
    unsolved.hidden = !failure;
    if (failure) update(lesson);
  }

  function accept(solved, query) {
    if (!opening && query !== traced) address.beginEntry(edited);
    [trace, traced] = [solved, query];
    const rules = trace.runs.map(({ rule }) => rule);
    if (String(stage?.rules) !== String(rules)) {
      stage?.lifetime.abort();
      const lifetime = new AbortController();
      const onStart = (start) => load({ start }, player.step, "plot");
      stage = { rules, lifetime, view: new Stage(rules, onStart, AbortSignal.any([signal, lifetime.signal])) };
      stageHolder.replaceChildren(stage.view.element);
    }
    const chosen = PRESETS.findIndex(({ settings }) => String(toQuery(settings)) === query);
    presets.forEach((button, i) => (button.ariaPressed = i === chosen));
    update(lesson, PRESETS[chosen]?.lesson ?? OWN_SETTINGS);
    controls.showParsed({ ...trace, steps: new URLSearchParams(query).get("steps") });
    player.show(wantedStep ?? player.step, lastStep(trace));
  }

  function draw() {
    if (!trace) return;
    stage.view.show(trace, player.step, follow.checked);
    address.set(`#/explorer?${traced}&step=${player.step}`);
  }

  return {
    element: h("div", { class: "explorer" },
      h("header", {},
        h("h1", {}, "What momentum does"),
        h("div", { class: "presets", role: "group", "aria-label": "Presets" }, presets),
        lesson),
      h("div", { class: "stack theatre" },
        unsolved, transport, stageHolder),
      controls.element),
    open({ query }) {
      document.title = "Explorer · optstate";
      address.forget();
      opening = true;
      load(fromQuery(query), query.has("step") ? parseInt(query.get("step"), 10) || 0 : PRESETS[0].step);
    },
  };
}
