import { h, update } from "../dom.js";

/** A run's color is its place among those shown. */
export const COLORS = ["accent", "amber", "cyan", "magenta", "green", "slate"];
const MAX_SUGGESTIONS = 50;

/** Chooses the other runs that share a session's charts. Until the visitor has, a fork is shown with its parent. */
export class Overlay {
  #choices;
  #list;
  #others = [];
  #chips = h("span", { class: "contents", onclick: ({ target }) => this.#remove(target.closest("button")?.value) });
  #suggestions = h("datalist", { id: "run-names" });
  #field = h("input", {
    type: "search", list: "run-names", placeholder: "Compare with…", "aria-label": "Compare with another run",
    autocomplete: "off", oninput: () => this.#suggest(), onfocus: () => this.#suggest(), onchange: () => this.#typed(),
  });

  constructor(list, choices) {
    [this.#list, this.#choices] = [list, choices];
    this.element = h("div", { class: "overlay" }, this.#chips, this.#field, this.#suggestions);
  }

  /** Returns the list's rows for the other runs. */
  choose(parent) {
    const names = this.#choices.get("with") === undefined ? [parent?.name] : this.#choices.getAll("with");
    this.#others = [...new Set(names)].filter((name) => name !== this.#choices.session)
      .map((name) => this.#list.find(name)).filter((row) => row && !row.damaged).slice(0, COLORS.length - 1);
    this.#field.hidden = this.#others.length === COLORS.length - 1;
    update(this.#chips, this.#others.length > 0 && h("span", { class: `chip key ${COLORS[0]}` }, this.#choices.session),
      this.#others.map(({ name }, i) => h("span", { class: `chip key ${COLORS[i + 1]}` },
        h("a", { href: this.#choices.link(name) }, name),
        h("button", { type: "button", value: name, "aria-label": `Stop comparing with ${name}` }, "×"))));
    return this.#others;
  }

  add(name) {
    this.#set([...this.#others.map((other) => other.name), name]);
  }

  #remove(name) {
    if (name) this.#set(this.#others.map((other) => other.name).filter((other) => other !== name));
  }

  #set(names) {
    this.#choices.change({ with: names.length ? names : "" }, { undoable: true });
  }

  #suggest() {
    this.#field.setCustomValidity("");
    const names = this.#list.names.filter((name) => name !== this.#choices.session && name.includes(this.#field.value.trim()));
    update(this.#suggestions, names.slice(0, MAX_SUGGESTIONS).map((value) => h("option", { value })));
  }

  #typed() {
    const name = this.#field.value.trim();
    if (this.#list.find(name)) {
      this.#field.value = "";
      this.add(name);
    } else if (name) {
      this.#field.setCustomValidity(`There is no session named ${name}.`);
      this.#field.reportValidity();
    }
  }
}
