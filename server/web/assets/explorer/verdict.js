import { h } from "../dom.js";
import { number } from "../format.js";

// The first of these that any coordinate has is the run's.
const VERDICTS = [
  ["diverges", "Diverges", (axes) => `any error in ${axes} grows without bound.`],
  ["edge", "On the edge", (axes) => `to within rounding, an error in ${axes} neither shrinks nor grows.`],
  ["flat", "Flat", (axes) => `with no curvature, nothing pulls ${axes} to the center.`],
  ["converges", "Converges", () => "every error dies away."],
];

/** Shows enough digits to tell a radius from 1. */
const radius = (value) => [3, 6, 9].map((digits) => number(value, digits)).find((text) => text !== "1") ?? number(value, 12);

export function verdict({ stability, overflow }) {
  const [kind, title, reason] = VERDICTS.find(([name]) => stability.some((coordinate) => coordinate.verdict === name));
  const axes = ["x", "y"].filter((_, j) => stability[j].verdict === kind).join(" or ");
  return [
    h("span", { class: `pill ${kind}` }, title),
    h("span", {}, `Spectral radius ${radius(stability[0].radius)} in x, ${radius(stability[1].radius)} in y: ${reason(axes)}`,
      overflow > 0 && ` Step ${overflow} overflows binary64, so the run ends before it.`),
  ];
}
