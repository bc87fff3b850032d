import { Chart } from "../chart/chart.js";
import { h, update } from "../dom.js";
import { inspector } from "./inspector.js";
import { Plot, pointsInView } from "./plot.js";
import { carryFormula, RULES } from "./presets.js";
import { verdict } from "./verdict.js";

function legend(rule) {
  const key = (kind, label, formula) => h("li", { class: kind }, label, formula && h("span", { class: "math" }, ` ${formula}`));
  return h("ul", { class: "legend" },
    key("carry", "carry", carryFormula(rule)), key("gradient", "gradient term", "−ηg"), key("displacement", "displacement"), rule === "nesterov" && key("probe", "probe"));
}

/** A card for each of some rules, and a chart of their losses. */
export class Stage {
  #cards;
  #chart;
  #commands = h("pre");

  constructor(rules, onStart, signal) {
    this.#cards = rules.map(() => ({ plot: new Plot(onStart, signal), numbers: h("div", { class: "inspector" }), stability: h("p", { class: "verdict" }) }));
    const series = rules.map((rule) => ({ ...RULES[rule], label: rules.length > 1 && RULES[rule].title }));
    this.#chart = new Chart({ title: "Loss", series, height: 170, logarithmic: true, signal });
    this.element = h("div", { class: "stack" },
      h("div", { class: "stage" }, this.#cards.map(({ plot, numbers, stability }, i) => {
        const { title, color, recurrence } = RULES[rules[i]];
        return h("section", { class: `card run ${color}`, "data-rule": rules[i] },
          h("header", {}, h("h2", { class: "key" }, title), h("span", { class: "math" }, recurrence)),
          h("div", { class: "run-body" }, h("figure", {}, plot.element, legend(rules[i]), stability), numbers));
      })),
      this.#chart.element,
      h("section", { class: "card commands" }, h("h2", {}, "The same in a terminal"), this.#commands));
  }

  show(trace, step, follow) {
    const points = pointsInView(trace, step, follow);
    // Beside Nesterov every rule shows its probe, so that the rows line up.
    const withProbe = trace.runs.some(({ rule }) => rule === "nesterov");
    trace.runs.forEach((run, i) => {
      const { plot, numbers, stability } = this.#cards[i];
      const reached = Math.min(step, run.frames.length - 1);
      plot.show(trace, run, reached, points);
      update(numbers, inspector(run, reached, withProbe));
      update(stability, verdict(run));
    });
    this.#chart.show({
      lines: trace.runs.map(({ frames }) => ({ steps: frames.map((_, k) => k), values: frames.map(({ loss }) => Number(loss[0])) })),
      range: [0, Math.max(1, lastStep(trace))], current: step, marks: [{ step, color: "ink" }],
    });
    update(this.#commands, trace.runs.map(({ command }) => h("code", {}, command)));
  }
}

export const lastStep = ({ runs }) => Math.max(...runs.map(({ frames }) => frames.length - 1));
