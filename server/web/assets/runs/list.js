import { get, now, poll } from "../api.js";
import { h, notice, update } from "../dom.js";
import { ago, plural, whole } from "../format.js";
import { ruleLabel } from "./panels.js";

const ROWS_AT_A_TIME = 100;
const ACTIVE_MS = 15_000;
const byName = new Intl.Collator("en", { numeric: true }).compare;

/** Says whether a session is "damaged", "active" or "idle", or "unknown" while the server does not say. */
export function activity({ damaged, updated }, isStale) {
  if (damaged) return "damaged";
  if (isStale) return "unknown";
  return now() - updated < ACTIVE_MS ? "active" : "idle";
}

// A fork by version 0.1.0 knows only its parent's name. A session that is younger than the fork cannot be that parent.
const isParent = (session, fork) =>
  session.name === fork.parent && (fork.parentId ? session.id === fork.parentId : session.created <= fork.created);
const kinship = ({ name, id, createTime, parent }) =>
  ({ name, id, created: Date.parse(createTime), parent: parent?.session, parentId: parent?.id });

/** The list holds every session's summary, so that it can filter at once and find forks, and draws only a few. */
export class SessionList {
  #sessions;
  #byName = new Map();
  #choices;
  #isStale = false;
  #doubted;
  #limit = ROWS_AT_A_TIME;
  #count = h("span", { class: "muted", id: "session-count" });
  #rows = h("ul", { class: "sessions" });
  #filter = h("input", { type: "search", placeholder: "Filter by name or rule", "aria-label": "Filter sessions", oninput: () => this.#choose() });
  #order = h("select", { "aria-label": "Order", onchange: () => this.#choose() }, h("option", {}, "Recent"), h("option", {}, "Name"));
  #more = h("button", { type: "button", hidden: true, onclick: () => this.#showMore() }, "Show more");

  constructor(choices, signal) {
    this.#choices = choices;
    const problem = notice();
    this.element = h("nav", { class: "session-list", "aria-label": "Sessions" },
      h("header", {}, h("h1", {}, "Sessions ", this.#count), h("div", { class: "finder" }, this.#filter, this.#order)),
      problem.element, this.#rows, this.#more);
    const report = (message) => {
      this.#isStale = Boolean(message);
      problem.show(message);
      this.#rows.classList.toggle("stale", this.#isStale);
      this.#draw();
    };
    choices.addEventListener("change", () => {
      this.#filter.value = choices.get("filter") ?? "";
      this.#order.value = choices.get("order") === "name" ? "Name" : "Recent";
      this.#draw();
    }, { signal });
    poll({ interval: 2000, signal, report }, () => this.#load(signal));
  }

  get isLoaded() {
    return Boolean(this.#sessions);
  }

  get names() {
    return [...this.#byName.keys()];
  }

  find(name) {
    return this.#byName.get(name);
  }

  /** Returns the row of a described session's parent, if that still exists. */
  parentOf(session) {
    return this.#parentOfRow(kinship(session));
  }

  #parentOfRow(fork) {
    const candidate = this.find(fork.parent);
    return candidate && isParent(candidate, fork) ? candidate : undefined;
  }

  forksOf(session) {
    const parent = kinship(session);
    return (this.#sessions ?? []).filter((row) => isParent(parent, row));
  }

  /** Says whether one session has stopped answering, as it can in a fleet while the list is still served. */
  doubt(name, isStale) {
    this.#doubted = isStale ? name : undefined;
    this.#draw();
  }

  /** Brings one row up to date from a fresher source. */
  refresh(name, changes) {
    Object.assign(this.find(name) ?? {}, changes);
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
        this.#byName = new Map(sessions.map((session) => [session.name, session]));
        this.#draw();
      }
    } while (page);
  }

  #choose() {
    this.#limit = ROWS_AT_A_TIME;
    this.#choices.change({ filter: this.#filter.value || undefined, order: this.#order.value === "Name" ? "name" : undefined });
  }

  #showMore() {
    this.#limit += ROWS_AT_A_TIME;
    this.#draw();
    this.#rows.children[this.#limit - ROWS_AT_A_TIME]?.firstChild.focus();
  }

  #draw() {
    if (!this.#sessions) return;
    const words = this.#filter.value.toLowerCase().split(/\s+/);
    const matches = this.#sessions.filter(({ name, rule }) => words.every((word) => `${name.toLowerCase()} ${ruleLabel(rule)}`.includes(word)));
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
    const state = activity(session, this.#isStale || name === this.#doubted);
    const origin = parent && `fork of ${this.#parentOfRow(session) ? "" : "a former "}${parent}`;
    return h("li", {}, h("a", { href: this.#choices.link(name), "aria-current": name === this.#choices.session && "true" },
      h("span", { class: `dot ${state}` }),
      h("span", { class: "name", title: name }, name),
      h("span", { class: "step" }, rule && [h("small", {}, "step "), whole(step)]),
      h("span", { class: "about" }, [ruleLabel(rule), workers ? plural(workers, "worker") : session.elastic && "elastic", origin, node].filter(Boolean).join(" · ")),
      h("span", { class: `when ${state}` }, state === "idle" ? ago(now() - updated) : state)));
  }
}

const FIRST_RUN = `import optstate.torch

run = optstate.torch.Run(optstate.connect("HOST:PORT"), "first", model=model, optimizer=optimizer)
for epoch in run.epochs(10):
    for x, y in run.batches(loader):
        ...  # your own training step
        run.log(loss=loss)`;

const emptyRow = (total) => h("li", { class: "empty" }, total ? "No session matches." : [
  h("h2", {}, "No sessions yet"),
  h("p", {}, "To start a run, put this around a PyTorch loop. HOST:PORT is the address that the server printed at its start."),
  h("pre", {}, h("code", {}, FIRST_RUN)),
  h("p", {}, "The run appears here at once. Meanwhile, ", h("a", { href: "#/explorer" }, "see what momentum does"), "."),
]);
