import { get } from "../api.js";

const COLUMNS = ["steps", "values", "mean", "min", "max"];
export const sessionPath = (name) => `sessions/${encodeURIComponent(name)}`;

/** Fetches runs' curves for a range of steps, and keeps each until its run or the range changes. */
export class Curves {
  #kept = new Map();

  /**
   * Returns, for each of some {name, version}, a map from a series' key to its line. The key is "metric NAME", or the
   * name of what the server itself records.
   */
  async fetch(runs, [first, last], signal) {
    const kept = new Map();
    await Promise.all(runs.map(async ({ name, version }) => {
      const key = `${version} ${first} ${last}`;
      const earlier = this.#kept.get(name);
      const lines = earlier?.key === key ? earlier.lines : linesOf(await get(`${sessionPath(name)}/curve`, signal, { first, last }));
      kept.set(name, { key, lines });
    }));
    this.#kept = kept;
    return runs.map(({ name }) => kept.get(name).lines);
  }
}

function linesOf({ series }) {
  return new Map(series.map((line) => [
    line.metric ? `metric ${line.name}` : line.name,
    { ...Object.fromEntries(COLUMNS.map((column) => [column, line[column]?.map(Number)])), from: line.from, broken: line.broken },
  ]));
}
