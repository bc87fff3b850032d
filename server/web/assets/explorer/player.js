import { h, svg, update } from "../dom.js";

const ICONS = {
  first: "M3 3h2v10H3zM13 3v10L6 8z",
  back: "M10 2.5 4.5 8l5.5 5.5 1.4-1.4L7.3 8l4.1-4.1z",
  next: "M6 2.5 11.5 8 6 13.5l-1.4-1.4L8.7 8 4.6 3.9z",
  play: "M4 2.5v11L13.5 8z",
  pause: "M4 3h3v10H4zM9 3h3v10H9z",
};
const icon = (name) => svg("svg", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));

/** Chooses one of a run's stored states, by hand or in replay, and calls onStep. */
export class Player {
  step = 0;
  #last = 0;
  #timer;
  #onStep;
  #position = h("output", { id: "position" });
  #play = h("button", { type: "button", class: "primary", id: "play", onclick: () => (this.#timer ? this.pause() : this.#replay()) });
  #slider = h("input", { type: "range", min: 0, "aria-label": "Step", oninput: () => this.#go(this.#slider.valueAsNumber) });

  constructor(onStep, signal) {
    this.#onStep = onStep;
    const button = (name, label, target) =>
      h("button", { type: "button", id: name, "aria-label": label, title: label, onclick: () => this.#go(target()) }, icon(name));
    this.element = h("div", { class: "player" },
      h("div", { class: "segmented" },
        button("first", "Back to the start", () => 0), button("back", "Previous step", () => this.step - 1), button("next", "Next step", () => this.step + 1)),
      this.#play, this.#slider, this.#position);
    addEventListener("keydown", (event) => {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      const taken = event.defaultPrevented || event.altKey || event.metaKey || event.target.matches("input:not([type=checkbox])");
      if (move && !taken) this.#go(this.step + move);
    }, { signal });
    signal.addEventListener("abort", () => this.pause());
    this.pause();
  }

  /** Goes to a step of a run that ends at `last`. */
  show(step, last = this.#last) {
    [this.step, this.#last] = [Math.max(0, Math.min(step, last)), last];
    Object.assign(this.#slider, { max: last, value: this.step });
    update(this.#position, "Step ", h("b", {}, this.step), ` of ${last}`);
    this.#onStep();
  }

  pause() {
    this.#timer = clearInterval(this.#timer);
    this.#position.ariaLive = "polite";
    update(this.#play, icon("play"), "Replay");
  }

  #go(step) {
    this.pause();
    this.show(step);
  }

  #replay() {
    this.#position.ariaLive = "off";
    update(this.#play, icon("pause"), "Pause");
    if (this.step === this.#last) this.show(0);
    this.#timer = setInterval(() => {
      this.show(this.step + 1);
      if (this.step === this.#last) this.pause();
    }, Math.min(600, 12_000 / this.#last));
  }
}
