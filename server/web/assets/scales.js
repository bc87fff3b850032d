import { ticks } from "./format.js";

// A diverging run reaches 1e300 and a converging one 1e-300, where uPlot finds no ticks. So it is given
// logarithms, or values in a unit of their own size, and a scale says how to get there and back.
export const logScale = {
  to: (value) => (value > 0 && value < Infinity ? Math.log10(value) : null),
  from: (plotted) => 10 ** plotted,
  splits(min, max, count) {
    if (max - min < 1) return ticks(10 ** min, 10 ** max, count).map(Math.log10);
    if (max - min > count / 2) return ticks(min, max, Math.min(count, max - min));
    const decades = ticks(Math.floor(min), Math.ceil(max), Math.ceil(max) - Math.floor(min));
    return decades.flatMap((decade) => [decade, decade + Math.log10(3)]).filter((split) => split >= min && split <= max);
  },
};

export function linearScale(columns) {
  let largest = 0;
  for (const column of columns) for (const value of column) if (Number.isFinite(value)) largest = Math.max(largest, Math.abs(value));
  const unit = 10 ** Math.max(-300, Math.floor(Math.log10(largest || 1)));
  return { to: (value) => (Number.isFinite(value) ? value / unit : null), from: (plotted) => plotted * unit, splits: ticks };
}
