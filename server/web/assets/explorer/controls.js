import { h } from "../dom.js";
import { RULES } from "./presets.js";

/** The form of a problem's settings. It calls onChange as the visitor edits them. */
export class Controls {
  #form;
  #problem;

  constructor({ onChange, onReset, problem }) {
    this.#problem = problem;
    const text = (name, label) => h("input", { name, type: "text", "aria-label": label, autocomplete: "off", spellcheck: "false" });
    const slider = (name, label, min, max, step) => h("div", { class: "field" },
      h("label", {}, h("span", {}, label), text(name, label)),
      h("input", {
        type: "range", min, max, step, "data-for": name, "aria-label": `${label}, slider`,
        oninput: ({ target }) => (this.#inputs(name)[0].value = target.value),
      }));
    const vector = (name, label) => h("div", { class: "vector" }, h("span", {}, label), text(name, `${label}, x`), text(name, `${label}, y`));
    this.element = this.#form = h("form", { class: "card controls", "aria-label": "Settings", oninput: onChange, onsubmit: (event) => event.preventDefault() },
      h("header", {}, h("h2", {}, "Settings"), h("button", { type: "button", id: "reset", onclick: onReset }, "Reset")),
      h("fieldset", { class: "rules" }, h("legend", {}, "Rules, side by side"), Object.entries(RULES).map(([rule, { title, color }]) =>
        h("label", { class: color }, h("input", { type: "checkbox", name: "rule", value: rule }), title))),
      slider("lr", "Learning rate η", 0.01, 1.2, 0.01),
      slider("momentum", "Momentum β", 0, 0.99, 0.01),
      slider("steps", "Steps", 1, 200, 1),
      h("div", { class: "vectors" },
        h("span"), h("var", {}, "x"), h("var", {}, "y"),
        vector("start", "Start θ₀"), vector("velocity", "Velocity v₀"), vector("curvature", "Curvature a"), vector("center", "Center c")),
      h("p", { class: "muted" }, "The loss is ", h("span", { class: "math" }, "½ Σ a(θ − c)²"), ". Type decimals or fractions. ",
        h("span", { class: "pointer-hint" }, "Click or drag in a plot to move the start.")));
  }

  #inputs(name) {
    return [...this.#form.querySelectorAll(`[name="${name}"]`)];
  }

  get settings() {
    const data = new FormData(this.#form);
    return Object.fromEntries(["rule", ...data.keys()].map((name) => [name, data.getAll(name)]));
  }

  set settings(settings) {
    for (const [name, values] of Object.entries(settings)) {
      this.#inputs(name).forEach((input, i) => {
        if (input.type === "checkbox") input.checked = values.includes(input.value);
        else input.value = values[i] ?? "";
      });
    }
  }

  /** Moves the sliders to the numbers that the server read from the text. */
  showParsed(values) {
    for (const slider of this.#form.querySelectorAll("[data-for]")) {
      if (slider !== document.activeElement) slider.value = values[slider.dataset.for];
    }
  }

  /** Marks the input that an error message begins with, such as "start[1]", and puts the message next to it. */
  blame(message = "") {
    for (const input of this.#form.elements) input.ariaInvalid = null;
    const [, name, index = 0] = message.match(/^([a-z]+)(?:\[(\d)\])?/) ?? [];
    const input = this.#inputs(name)[index];
    if (input) input.ariaInvalid = true;
    const row = input?.closest(".field, .rules, .vector") ?? this.#form.firstChild;
    if (row.nextSibling !== this.#problem) row.after(this.#problem);
    if (this.#form.contains(document.activeElement) && message) this.#problem.scrollIntoView({ block: "nearest" });
  }
}
