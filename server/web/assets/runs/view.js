import { h } from "../dom.js";
import { Choices } from "./choices.js";
import { SessionList } from "./list.js";
import { sessionView } from "./session.js";

export function runsView(signal) {
  const choices = new Choices(signal);
  const list = new SessionList(choices, signal);
  const detail = h("div", { class: "detail" });
  const element = h("div", { class: "runs" }, list.element, detail);
  let lifetime;
  return {
    element,
    open({ session, query }) {
      const navigated = lifetime !== undefined;
      const stays = navigated && session === choices.session;
      if (!stays) lifetime?.abort();
      choices.open(session, query);
      choices.announce();
      if (stays) return;
      lifetime = new AbortController();
      document.title = `${session || "Runs"} · optstate`;
      element.classList.toggle("chosen", Boolean(session));
      detail.replaceChildren(session ? sessionView(session, { list, choices }, AbortSignal.any([signal, lifetime.signal])) : "");
      if (!navigated) return;
      scrollTo(0, 0);
      // The keyboard would otherwise have the rest of the list to get through.
      detail.querySelector("h1")?.focus({ preventScroll: true });
    },
  };
}
