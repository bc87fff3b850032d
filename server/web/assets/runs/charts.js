import { Chart } from "../chart.js";
import { h, update } from "../dom.js";
import { whole } from "../format.js";
import { MAX_METRICS, MAX_STEPS } from "./history.js";

const BUILT_IN = [
  { column: "lr", title: "Learning rate", color: "cyan" },
  { column: "gradient", title: "Gradient norm", color: "green" },
  { column: "velocity", title: "Velocity norm", color: "amber" },
  { column: "displacement", title: "Displacement norm", color: "magenta" },
];
const SPANS = [["All", Infinity], ["Last 1,000", 1000], ["Last 100", 100]];

/** The charts of one session, which share a range of steps. */
export class Charts {
  #history;
  #signal;
  #marks = [];
  #span = Infinity;
  #zoom;
  #builtIn;
  #metrics = new Map();
  #note = h("span", { class: "muted" });
  #loss = h("div", { id: "loss" });
  #others = h("div", { class: "chart-grid metrics" });
  #noLoss = h("p", { class: "muted" }, "Record a metric named “loss” with each step to see it here.");
  #spans = SPANS.map(([label, span]) => h("button", {
    type: "button",
    onclick: () => {
      this.#span = span;
      this.#setZoom();
    },
  }, label));

  constructor(history, signal) {
    [this.#history, this.#signal] = [history, signal];
    this.#builtIn = BUILT_IN.map(({ title, color }) => this.#chart(title, color, signal));
    this.element = h("div", { class: "stack", hidden: true },
      h("div", { class: "chart-tools" }, this.#note, h("div", { class: "segmented", role: "group", "aria-label": "Steps to show" }, this.#spans)),
      this.#loss, this.#noLoss, h("div", { class: "chart-grid" }, this.#builtIn.map((chart) => chart.element)), this.#others);
  }

  show(marks) {
    this.#marks = marks.toSorted((a, b) => a.step - b.step);
    this.#draw();
  }

  #chart(title, color, signal, large = false) {
    const onZoom = (range) => this.#setZoom(range);
    return new Chart({ title, series: [{ color }], height: large ? 230 : 140, labelsMarks: large, onZoom, signal });
  }

  #setZoom(range) {
    this.#zoom = range;
    this.#draw();
  }

  #matchMetrics() {
    const { metrics } = this.#history;
    for (const [name, { chart, lifetime }] of this.#metrics) {
      if (metrics.has(name)) continue;
      lifetime.abort();
      chart.element.remove();
      this.#metrics.delete(name);
    }
    for (const name of metrics.keys()) {
      if (this.#metrics.has(name)) continue;
      const [lifetime, isLoss] = [new AbortController(), name === "loss"];
      const chart = this.#chart(isLoss ? "Loss" : name, "accent", AbortSignal.any([this.#signal, lifetime.signal]), isLoss);
      (isLoss ? this.#loss : this.#others).append(chart.element);
      this.#metrics.set(name, { chart, lifetime });
    }
    this.#noLoss.hidden = metrics.has("loss");
  }

  #draw() {
    const { steps, metrics, tooManyMetrics, loading } = this.#history;
    this.element.hidden = !steps.length;
    if (!steps.length) return;
    const last = steps.at(-1);
    if (this.#zoom?.[0] >= last) this.#zoom = undefined; // A rewind took those steps away.
    const range = this.#zoom ?? [Math.max(steps[0] - 1, last - this.#span), last];
    const shared = { range, marks: this.#marks };
    this.#matchMetrics();
    this.#builtIn.forEach((chart, i) => chart.show({ steps, columns: [this.#history[BUILT_IN[i].column]], ...shared }));
    for (const [name, metric] of metrics) this.#metrics.get(name).chart.show({ steps: metric.steps, columns: [metric.values], ...shared });
    this.#spans.forEach((button, i) => (button.ariaPressed = !this.#zoom && SPANS[i][1] === this.#span));
    update(this.#note, `Steps ${whole(Math.max(steps[0], range[0] + (this.#zoom ? 0 : 1)))} to ${whole(range[1])}. `,
      loading && "Loading the rest… ",
      steps.length === MAX_STEPS && `The page holds the last ${whole(MAX_STEPS)}. `,
      tooManyMetrics && `Only the first ${MAX_METRICS} metrics have charts. `,
      h("span", { class: "pointer-hint" }, this.#zoom ? "Double-click to zoom out." : "Drag across a chart to zoom."));
  }
}
