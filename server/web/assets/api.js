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
    signal,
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
 * A task that returns true has more to do at once. `report` gets each run's error message, or nothing.
 */
export async function poll({ interval, signal, report }, task) {
  let previous = 0;
  while (!signal.aborted) {
    const began = performance.now();
    try {
      const more = await task();
      report();
      if (more) continue;
    } catch (error) {
      if (signal.aborted) return;
      report(error.message);
    }
    const took = performance.now() - began;
    const rest = Math.min(60_000, Math.max(interval, 10 * Math.min(took, previous)));
    previous = took;
    await new Promise((resolve) => setTimeout(resolve, rest));
    if (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
