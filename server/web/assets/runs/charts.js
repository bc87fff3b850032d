import { Chart } from "../chart/chart.js";
import { h, update } from "../dom.js";
import { Curves } from "./curves.js";
import { forkCommand } from "./fork.js";
import { COLORS, Overlay } from "./overlay.js";
import { Range } from "./range.js";

const LOSS = "metric loss";
const BUILT_IN = new Map([
  ["lr", { title: "Learning rate", color: "cyan" }],
  ["gradient_norm", { title: "Gradient norm", color: "green" }],
  ["velocity_norm", { title: "Velocity norm", color: "amber" }],
  ["displacement_norm", { title: "Displacement norm", color: "magenta" }],
]);
const MAX_CHARTS = 68;
const NO_LINE = { steps: [], values: [] };

/** The charts of one session and those that are laid over it, which share a range of steps. */
export class Charts {
  #choices;
  #signal;
  #curves = new Curves();
  #range;
  /** What the charts are to show, and what they were last given. */
  #wanted;
  #shown;
  #requests = 0;
  #charts = new Map();
  #command = h("p", { class: "fork-command", onclick: ({ target }) => target.matches("button") && this.#choices.change({ at: undefined }) });
  #places = { loss: h("div", { id: "loss" }), builtIn: h("div", { class: "chart-grid" }), others: h("div", { class: "chart-grid metrics" }) };
  #noLoss = h("p", { class: "muted" }, "Record a metric named “loss” with each step to see it here.");
  #tooMany = h("p", { class: "muted", hidden: true }, `Only the first ${MAX_CHARTS} series have charts.`);
  #noSteps = h("p", { class: "card empty" }, "The charts begin with the next step that records something.");
  #body;
  #pointed;

  constructor({ list, choices }, signal) {
    [this.#choices, this.#signal] = [choices, signal];
    this.#range = new Range(choices);
    this.overlay = new Overlay(list, choices);
    const { loss, builtIn, others } = this.#places;
    this.#body = h("div", { class: "stack", hidden: true },
      this.overlay.element, this.#range.element, loss, this.#command, this.#noLoss, builtIn, others, this.#tooMany);
    this.element = h("div", {}, this.#noSteps, this.#body);
  }

  /** Shows a session, whose parent is a row of the list or nothing. With no argument it follows the visitor's choices. */
  async show(wanted = this.#wanted) {
    if (!wanted) return;
    this.#wanted = wanted;
    const { session, parent } = wanted;
    const own = { name: session.name, step: Number(session.position.step), version: `${session.id} ${session.updateTime}` };
    const runs = [own, ...this.overlay.choose(parent).map(({ name, step, id, updated }) => ({ name, step, version: `${id} ${step} ${updated}` }))];
    const range = this.#range.within(Math.max(...runs.map(({ step }) => step)));
    const request = ++this.#requests;
    const curves = await this.#curves.fetch(runs, range, this.#signal);
    if (request === this.#requests) this.#draw(runs.map(({ name }) => name), curves, range);
  }

  #draw(names, curves, range) {
    const keys = [...new Set([LOSS, ...BUILT_IN.keys(), ...curves.flatMap((lines) => [...lines.keys()]).sort()])]
      .filter((key) => curves.some((lines) => lines.has(key)));
    const isEmpty = !keys.length && this.#choices.get("steps") === undefined;
    [this.#noSteps.hidden, this.#body.hidden] = [!isEmpty, isEmpty];
    [this.#noLoss.hidden, this.#tooMany.hidden] = [keys.includes(LOSS), keys.length <= MAX_CHARTS];
    const current = this.#picked;
    const marks = [...this.#wanted.marks, ...(current === undefined ? [] : [{ step: current, color: "ink" }])];
    const logarithmic = this.#choices.getAll("log");
    const state = JSON.stringify([names, range, marks, logarithmic]);
    this.#showCommand();
    this.#range.show(range, Math.min(range[1], ...curves.flatMap((lines) => [...lines.values()].map((line) => line.from))));
    if (state === this.#shown?.state && curves.every((lines, i) => lines === this.#shown.curves[i])) return;
    this.#shown = { state, curves };
    this.#match(keys.slice(0, MAX_CHARTS), names);
    for (const [key, { chart }] of this.#charts) {
      chart.show({ lines: curves.map((lines) => lines.get(key) ?? NO_LINE), range, marks, current, logarithmic: logarithmic.includes(key) });
    }
  }

  get #picked() {
    const step = Number(this.#choices.get("at") || NaN);
    return Number.isSafeInteger(step) && step >= 0 ? step : undefined;
  }

  #showCommand() {
    update(this.#command, forkCommand(this.#wanted.session, this.#pointed ?? this.#picked),
      this.#picked !== undefined && h("button", { type: "button" }, "Follow the latest step"));
  }

  /** Keeps a chart for each key, with a series for each run. */
  #match(keys, names) {
    for (const [key, { chart, lifetime, runs }] of this.#charts) {
      if (keys.includes(key) && runs === String(names)) continue;
      lifetime.abort();
      chart.element.remove();
      this.#charts.delete(key);
    }
    for (const key of keys.filter((key) => !this.#charts.has(key))) {
      const lifetime = new AbortController();
      const chart = this.#chart(key, names, AbortSignal.any([this.#signal, lifetime.signal]));
      this.#places[key === LOSS ? "loss" : BUILT_IN.has(key) ? "builtIn" : "others"].append(chart.element);
      this.#charts.set(key, { chart, lifetime, runs: String(names) });
    }
  }

  #chart(key, names, signal) {
    const { title, color } = BUILT_IN.get(key) ?? { title: key === LOSS ? "Loss" : key.replace("metric ", ""), color: "accent" };
    const series = names.length > 1 ? names.map((label, i) => ({ label, color: COLORS[i] })) : [{ color }];
    const steering = {
      tamesPeaks: key !== "lr",
      onZoom: (range) => this.#range.zoom(range),
      onPick: (at) => this.#choices.change({ at }),
      onPoint: (step) => {
        this.#pointed = step;
        this.#showCommand();
      },
      onScale: (on) => this.#choices.change({ log: [...this.#choices.getAll("log").filter((other) => other !== key), ...(on ? [key] : [])] }),
    };
    return new Chart({ title, series, height: key === LOSS ? 230 : 140, labelsMarks: key === LOSS, steering, signal });
  }
}
