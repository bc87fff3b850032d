import { h } from "../dom.js";
import { SessionList } from "./list.js";
import { sessionView } from "./session.js";

export function runsView(signal) {
  const list = new SessionList(signal);
  const detail = h("div", { class: "detail" });
  const element = h("div", { class: "runs" }, list.element, detail);
  let lifetime;
  return {
    element,
    open({ session }) {
      const navigated = lifetime !== undefined;
      lifetime?.abort();
      lifetime = new AbortController();
      document.title = `${session || "Runs"} · optstate`;
      element.classList.toggle("chosen", Boolean(session));
      list.choose(session);
      detail.replaceChildren(session ? sessionView(session, list, AbortSignal.any([signal, lifetime.signal])) : "");
      if (!navigated) return;
      scrollTo(0, 0);
      // The keyboard would otherwise have the rest of the list to get through.
      detail.querySelector("h1")?.focus({ preventScroll: true });
    },
  };
}
