export const minus = (text) => String(text).replaceAll("-", "−");

const grouping = new Intl.NumberFormat("en-US");
const compacting = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });

/** Formats a whole number, which may come as a string of digits. */
export const whole = (n) => grouping.format(n);
export const compact = (n) => compacting.format(n);
export const plural = (n, noun) => `${whole(n)} ${noun}${Number(n) === 1 ? "" : "s"}`;

export function number(x, digits = 4) {
  if (!Number.isFinite(x)) return minus(x).replace("Infinity", "∞");
  const rounded = Number(x.toPrecision(digits));
  const size = Math.abs(rounded);
  return minus(size === 0 || (size >= 1e-4 && size < 1e6) ? rounded : rounded.toExponential().replace("+", ""));
}

/** Formats a number with every digit that it needs. */
export const exactly = (x) => number(x, 17);

export function bytes(n) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(1, Number(n))) / 10));
  return `${number(Number(n) / 1024 ** power, 3)} ${units[power]}`;
}

export function duration(milliseconds) {
  const seconds = Math.max(0, milliseconds) / 1000;
  if (seconds < 120) return `${number(seconds, seconds < 10 ? 2 : 3)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

/** Formats a duration that is watched as it passes, so in whole seconds. */
export const span = (milliseconds) => duration(Math.round(milliseconds / 1000) * 1000);

export const ago = (milliseconds) => (milliseconds < 1000 ? "just now" : `${span(milliseconds)} ago`);

export const clock = (time) => new Date(time).toLocaleTimeString();

export const moment = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** Returns about `count` round numbers from min to max. */
export function ticks(min, max, count) {
  const rough = (max - min) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= 0.75 * rough) ?? 10);
  const first = Math.ceil(min / step);
  return Array.from({ length: Math.floor(max / step) - first + 1 }, (_, i) => (first + i) * step);
}
