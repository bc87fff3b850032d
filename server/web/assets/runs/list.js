import { get, now, poll } from "../api.js";
import { h, notice, update } from "../dom.js";
import { ago, plural, whole } from "../format.js";

const ROWS_AT_A_TIME = 100;
const ACTIVE_MS = 15_000;
const byName = new Intl.Collator("en", { numeric: true }).compare;

export const sessionLink = (name) => `#/runs/${encodeURIComponent(name)}`;

/** Says whether a session is "damaged", "active" or "idle". */
export const activity = ({ damaged, updated }, time = now()) => (damaged ? "damaged" : time - updated < ACTIVE_MS ? "active" : "idle");

/** The list holds every session's summary, so that it can filter at once and find forks, and draws only a few. */
export class SessionList {
  #sessions;
  #chosen;
  #limit = ROWS_AT_A_TIME;
  #count = h("span", { class: "muted", id: "session-count" });
  #rows = h("ul", { class: "sessions" });
  #filter = h("input", { type: "search", placeholder: "Filter by name or rule", "aria-label": "Filter sessions", oninput: () => this.#restart() });
  #order = h("select", { "aria-label": "Order", onchange: () => this.#restart() }, h("option", {}, "Recent"), h("option", {}, "Name"));
  #more = h("button", { type: "button", hidden: true, onclick: () => this.#showMore() }, "Show more");

  constructor(signal) {
    const problem = notice();
    this.element = h("nav", { class: "session-list", "aria-label": "Sessions" },
      h("header", {}, h("h1", {}, "Sessions ", this.#count), h("div", { class: "finder" }, this.#filter, this.#order)),
      problem.element, this.#rows, this.#more);
    poll({ interval: 2000, signal, report: problem.show }, () => this.#load(signal));
  }

  choose(name) {
    this.#chosen = name;
    this.#draw();
  }

  forksOf(name) {
    return (this.#sessions ?? []).filter((session) => session.parent === name);
  }

  /** Brings one row up to date from a fresher source. */
  refresh(name, changes) {
    Object.assign(this.#sessions?.find((session) => session.name === name) ?? {}, changes);
    this.#draw();
  }

  async #load(signal) {
    const first = !this.#sessions;
    const sessions = [];
    let page = "";
    do {
      const listed = await get("sessions", signal, { page });
      sessions.push(...listed.sessions);
      page = listed.next;
      if (first || !page) {
        this.#sessions = sessions.sort((a, b) => byName(a.name, b.name));
        this.#draw();
      }
    } while (page);
  }

  #restart() {
    this.#limit = ROWS_AT_A_TIME;
    this.#draw();
  }

  #showMore() {
    this.#limit += ROWS_AT_A_TIME;
    this.#draw();
    this.#rows.children[this.#limit - ROWS_AT_A_TIME]?.firstChild.focus();
  }

  #draw() {
    if (!this.#sessions) return;
    const words = this.#filter.value.toLowerCase().split(/\s+/);
    const matches = this.#sessions.filter(({ name, rule }) => words.every((word) => `${name.toLowerCase()} ${rule}`.includes(word)));
    // Active sessions tie, and so keep their places instead of overtaking each other with every step.
    const recent = now() - ACTIVE_MS;
    if (this.#order.value === "Recent") matches.sort((a, b) => Math.min(b.updated, recent) - Math.min(a.updated, recent));
    const total = this.#sessions.length;
    update(this.#count, matches.length < total ? `${whole(matches.length)} of ${whole(total)}` : whole(total));
    update(this.#rows, matches.slice(0, this.#limit).map((session) => this.#row(session)), !matches.length && emptyRow(total));
    this.#more.hidden = matches.length <= this.#limit;
  }

  #row(session) {
    const { name, rule, step, updated, workers, parent, node } = session;
    const state = activity(session);
    return h("li", {}, h("a", { href: sessionLink(name), "aria-current": name === this.#chosen && "true" },
      h("span", { class: `dot ${state}` }),
      h("span", { class: "name", title: name }, name),
      h("span", { class: "step" }, rule && [h("small", {}, "step "), whole(step)]),
      h("span", { class: "about" }, [rule, workers && plural(workers, "worker"), parent && `fork of ${parent}`, node].filter(Boolean).join(" · ")),
      h("span", { class: `when ${state}` }, state === "idle" ? ago(now() - updated) : state)));
  }
}

const emptyRow = (total) => h("li", { class: "empty" }, total
  ? "No session matches."
  : [h("h2", {}, "No sessions yet"), h("p", {}, "A run appears here as soon as a client creates it. Meanwhile, ",
    h("a", { href: "#/explorer" }, "see what momentum does"), ".")]);
