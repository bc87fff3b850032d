import { h, update } from "../dom.js";
import { whole } from "../format.js";

const SPANS = [["All"], ["Last 1,000", "last1000"], ["Last 100", "last100"]];

/** The controls for the range of steps that all charts share. In the address it is "steps=20-80" or "steps=last100". */
export class Range {
  #choices;
  #end = 0;
  #note = h("span", { class: "muted" });
  #fields = ["First step", "Last step"].map((label) =>
    h("input", { type: "number", min: 0, inputmode: "numeric", "aria-label": label, onchange: () => this.#typed() }));
  #spans = SPANS.map(([label, steps]) => h("button", { type: "button", onclick: () => this.#choose(steps) }, label));

  constructor(choices) {
    this.#choices = choices;
    this.element = h("div", { class: "chart-tools" },
      this.#note,
      h("span", { class: "range-fields" }, this.#fields[0], "to", this.#fields[1]),
      h("div", { class: "segmented", role: "group", "aria-label": "Steps to show" }, this.#spans));
  }

  /** Returns the chosen [first, last], for runs that end at a step. */
  within(end) {
    this.#end = end;
    const [, span, first, last] = this.#choices.get("steps")?.match(/^(?:last(\d{1,15})|(\d{1,15})-(\d{1,15}))$/) ?? [];
    // A rewind may have taken the zoomed steps away.
    if (Number(first) < Math.min(end, Number(last))) return [Number(first), Number(last)];
    return [span ? Math.max(0, end - span + 1) : 0, Math.max(1, end)];
  }

  /** Zooms to a range, or with none to everything. */
  zoom([first, last] = [0, Infinity]) {
    [first, last] = [Math.max(0, first), Math.min(this.#end, last)];
    if (first === 0 && last === this.#end) this.#choose();
    else if (first < last) this.#choose(`${first}-${last}`);
  }

  show([first, last], recordedFrom) {
    const shown = [Math.max(first, recordedFrom), last];
    this.#fields.forEach((field, i) => field === document.activeElement || (field.value = shown[i]));
    this.#spans.forEach((button, i) => (button.ariaPressed = SPANS[i][1] === this.#choices.get("steps")));
    update(this.#note, `Steps ${whole(shown[0])} to ${whole(shown[1])}. Drag across a chart to zoom.`);
  }

  #typed() {
    const [first, last] = this.#fields.map((field) => Math.round(field.valueAsNumber));
    this.zoom([first || 0, last || Infinity].sort((a, b) => a - b));
  }

  #choose(steps) {
    this.#choices.change({ steps }, { undoable: true });
  }
}
