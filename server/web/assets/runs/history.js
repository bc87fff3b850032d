import { get } from "../api.js";

export const MAX_STEPS = 500_000;
export const MAX_METRICS = 64;
const MAX_ROUNDS = 40;
const COLUMNS = ["steps", "times", "lr", "gradient", "velocity", "displacement"];

function extend(column, values) {
  for (const value of values) column.push(Number(value));
  if (column.length > MAX_STEPS) column.splice(0, column.length - MAX_STEPS);
}

/** A session's steps, as a column for each of COLUMNS, which grows by fetching only what is new. */
export class History {
  #path;
  #timeline;

  constructor(path) {
    this.#path = `${path}/steps`;
    this.#clear();
  }

  #clear() {
    for (const name of COLUMNS) this[name] = [];
    /** Maps a name to its {steps, values}. */
    this.metrics = new Map();
    this.rounds = [];
    this.tooManyMetrics = false;
    /** Whether more steps are waiting to be fetched. */
    this.loading = false;
    this.#timeline = "";
  }

  /** Fetches the next steps of a session that is at `step`. */
  async fetch(step, signal) {
    const after = this.steps.at(-1) ?? Math.max(0, step - MAX_STEPS);
    const next = await get(this.#path, signal, { after, timeline: this.#timeline });
    if (next.restart) {
      this.#clear();
      return this.fetch(step, signal);
    }
    this.#timeline = next.timeline;
    for (const name of COLUMNS) extend(this[name], next[name]);
    for (const [name, { steps, values }] of Object.entries(next.metrics)) {
      if (!this.metrics.has(name) && this.metrics.size >= MAX_METRICS && name !== "loss") {
        this.tooManyMetrics = true;
        continue;
      }
      if (!this.metrics.has(name)) this.metrics.set(name, { steps: [], values: [] });
      extend(this.metrics.get(name).steps, steps);
      extend(this.metrics.get(name).values, values);
    }
    this.rounds = [...this.rounds, ...next.rounds].slice(-MAX_ROUNDS);
    this.loading = next.more;
  }

  get loss() {
    return this.metrics.get("loss")?.values.at(-1);
  }

  /** The milliseconds that a step took, over the last ten seconds of the run or its last five steps. */
  get pace() {
    const last = this.steps.length - 1;
    const first = Math.max(0, Math.min(last - 5, this.times.findLastIndex((time) => time < this.times[last] - 10_000) + 1));
    return (this.times[last] - this.times[first]) / (this.steps[last] - this.steps[first]);
  }
}
