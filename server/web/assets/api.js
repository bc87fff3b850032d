import { clock } from "./format.js";

const SILENCE_MS = 3000;
// Together with SILENCE_MS, less than the time for which a session counts as active.
const MAX_REST_MS = 10_000;
// A connection that has died without a word would otherwise end the polling for good.
const GIVE_UP_MS = 60_000;

// The token lives in this tab's sessionStorage and travels only in a header. A cookie would also go to every
// other port of the host.
const TOKEN = "optstate-token";

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

let clockOffset = 0;

/** The server's time, by which its timestamps are judged. */
export const now = () => Date.now() + clockOffset;

/** Fetches JSON. A failure is an Error with a `status`, and a 401 also sends "unauthenticated" to the window. */
export async function get(path, signal, query = {}) {
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    signal: AbortSignal.any([signal, AbortSignal.timeout(GIVE_UP_MS)]),
    headers: hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {},
  }).catch((error) => {
    throw signal.aborted ? error : new Error("The server cannot be reached.");
  });
  // The header counts whole seconds, so a small difference says nothing.
  const offset = Date.parse(response.headers.get("Date")) + 500 - Date.now();
  clockOffset = Math.abs(offset) > 2000 ? offset : 0;
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({ error: `The server answered with status ${response.status}.` }));
  signal.throwIfAborted();
  if (response.status === 401) dispatchEvent(new Event("unauthenticated"));
  throw Object.assign(new Error(body.error), { status: response.status });
}

/**
 * Runs a task again and again while the tab is visible, until the signal aborts. It rests for `interval`
 * milliseconds, or ten times as long as the task keeps taking, so that watching never takes much from training.
 * `report` gets nothing after a run that worked, and otherwise a message. A run that hangs is reported while it does.
 */
export async function poll({ interval, signal, report }, task) {
  let [previous, heard] = [0, undefined];
  const outdated = (cause) => signal.aborted || report(heard ? `${cause} What is shown dates from ${clock(heard)}.` : cause);
  while (!signal.aborted) {
    const began = performance.now();
    const watchdog = setTimeout(() => outdated("The server is not answering."), SILENCE_MS);
    try {
      await task();
      heard = Date.now();
      report();
    } catch (error) {
      if (!error.status) outdated(error.message);
      else if (!signal.aborted) report(error.message);
    }
    clearTimeout(watchdog);
    const took = performance.now() - began;
    const rest = Math.min(MAX_REST_MS, Math.max(interval, 10 * Math.min(took, previous)));
    previous = took;
    await new Promise((resolve) => setTimeout(resolve, rest));
    if (!document.hidden) continue;
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    outdated("Catching up.");
  }
}
