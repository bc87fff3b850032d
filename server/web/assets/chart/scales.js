import { ticks } from "../format.js";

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

// A canvas loses lines that end far outside it.
const FAR = 1e3;

/** Returns the scale for values of up to a size. */
export function linearScale(largest) {
  const unit = 10 ** Math.max(-300, Math.floor(Math.log10(largest || 1)));
  const to = (value) => (Number.isFinite(value) ? Math.max(-FAR, Math.min(FAR, value / unit)) : null);
  return { to, from: (plotted) => plotted * unit, splits: ticks };
}

const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1] ?? 0;
export const sizes = (values) => values.filter(Number.isFinite).map(Math.abs);

/**
 * Returns the size above which a line's values would flatten the rest of it, or Infinity if it does not blow up.
 * The measure is how the line begins, since most of a run that diverged may lie after the divergence.
 */
export function ceiling(values, peaks, logarithmic) {
  const [blownUp, headroom] = logarithmic ? [1e4, 100] : [30, 4];
  const all = sizes(values).filter((size) => size > 0);
  const usual = Math.max(all[0] ?? 0, median(all.slice(0, Math.ceil(all.length / 10))));
  if (!usual || !sizes(peaks).some((size) => size > blownUp * usual)) return Infinity;
  const healthy = all.slice(0, all.findIndex((size) => size > blownUp * usual) >>> 0);
  return headroom * Math.max(usual, median(healthy));
}
