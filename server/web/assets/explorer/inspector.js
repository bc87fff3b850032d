import { h } from "../dom.js";
import { minus, number } from "../format.js";
import { carryFormula, RULES } from "./presets.js";

// The characters that fit in a cell, in large type and in small.
const [FIT_LARGE, FIT_SMALL] = [12, 16];

function fraction(text) {
  if (text.length <= FIT_SMALL) return h("span", { class: text.length <= FIT_LARGE ? "exact" : "exact long" }, minus(text));
  const short = text.replace(/\d{8,}/g, (digits) => `${digits.slice(0, 3)}…${digits.slice(-3)}`);
  return h("details", { class: "exact long" }, h("summary", { title: "Show every digit" }, minus(short)), minus(text));
}

const approximate = (float, digits) => h("span", { class: "approximate", title: minus(float) }, `≈ ${number(float, digits)}`);

const cell = (exact, float) =>
  h("td", {}, float === undefined ? h("span", { class: "muted" }, "–") : [exact && fraction(exact), approximate(float, 10)]);

/** Lists [key, label, formula, which frame holds it] for each row of step k. */
function rowsOf(rule, k, withProbe) {
  const before = (symbol) => [symbol, k > 0 && h("sub", {}, k - 1)];
  const after = (symbol) => [symbol, h("sub", {}, k)];
  const { accumulates } = RULES[rule];
  return [
    ["x", "From", before("θ"), k - 1],
    ["v", "Stored velocity", before("v"), k - 1],
    ["carry", "Carry", before(carryFormula(rule)), k],
    withProbe && ["probe", "Probe", [before("θ"), rule === "nesterov" && before(" + βv")], k],
    ["gradient", "Gradient", withProbe ? "g, at the probe" : before("g, at θ"), k],
    ["gradientTerm", "Gradient term", "−ηg", k],
    ["v", k ? "New velocity" : "Velocity", [after("v"), k > 0 && [before(" = βv"), accumulates ? " + g" : " − ηg"]], k],
    ["displacement", "Displacement", [accumulates ? "−ηv" : "v", k > 0 && h("sub", {}, k)], k],
    ["x", "Position", after("θ"), k],
  ].filter(Boolean);
}

/** Shows the arithmetic of step k: exact fractions, each over the binary64 value that the optimizer has. */
export function inspector({ rule, frames, exact }, k, withProbe) {
  const heading = (label, formula) => h("th", { scope: "row" }, h("span", {}, label), h("span", { class: "math" }, formula));
  const change = k > 0 ? Math.sign(frames[k].loss[0] - frames[k - 1].loss[0]) : 0;
  const remark = change !== 0 && h("span", { class: `pill ${change > 0 ? "rose" : "fell"}` }, `${change > 0 ? "up" : "down"} from ${number(frames[k - 1].loss[0], 5)}`);
  return [
    h("table", {},
      h("thead", {}, h("tr", {}, h("th", { scope: "col" }, k ? `Step ${k}` : "The start"), ["x", "y"].map((name) => h("th", { scope: "col" }, h("var", {}, name))))),
      h("tbody", {},
        rowsOf(rule, k, withProbe).map(([key, label, formula, index]) => h("tr", { "data-row": label },
          heading(label, formula), [0, 1].map((j) => cell(exact[index]?.[key]?.[j], frames[index]?.[key]?.[j])))),
        h("tr", { "data-row": "Loss" }, heading("Loss", ["f(θ", h("sub", {}, k), ")"]),
          h("td", { colspan: 2 }, exact[k] && fraction(exact[k].loss[0]), " ", remark, approximate(frames[k].loss[0], 17))))),
    h("p", { class: "muted" }, k < exact.length
      ? "Fractions are exact. ≈ marks approximate binary64 values."
      : `After step ${exact.length - 1} the fractions are too long to show. The command below prints them.`),
  ];
}
