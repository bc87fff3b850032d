import { h, update, watchWidth } from "../dom.js";
import { exactly, number, ticks, whole } from "../format.js";
import uPlot from "../vendor/uplot/uPlot.esm.js";
import { followPointer, zoomByKey } from "./gestures.js";
import { FONT, paintBand, paintBroken, paintMarks, token } from "./paint.js";
import { ceiling, linearScale, logScale, sizes } from "./scales.js";

const largestOf = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const extremes = ({ values, mean, min, max }) => (mean ? [...min, ...max] : values);

/**
 * A card with lines over steps. The pointer or the arrow keys read values off it, and off the other charts too.
 * A series is {color, label, dash}, where color names a CSS variable.
 *
 * `steering` makes it a chart of a run, which can be zoomed. With `tamesPeaks`, a blow-up does not flatten it. Its onZoom
 * gets [first, last] or nothing, onPoint the step under the pointer or nothing, onPick a chosen step, and onScale whether
 * the scale is now logarithmic.
 */
export class Chart {
  #readout = h("span", { class: "readout" });
  #flags = h("span", { class: "flags" });
  #logToggle;
  #peaksToggle;
  #canvas;
  #series;
  #steering;
  #labelsMarks;
  #plot;
  #scale = logScale;
  #logarithmic;
  #showsPeaks = false;
  #limit = Infinity;
  #content = { lines: [], marks: [] };

  constructor({ title, series, height, labelsMarks = false, logarithmic = false, steering, signal }) {
    [this.#series, this.#labelsMarks, this.#logarithmic, this.#steering] = [series, labelsMarks, logarithmic, steering];
    this.#canvas = h("div", {
      class: "chart-canvas", tabindex: 0, role: "group",
      "aria-label": `Chart of ${title}. The arrow keys move along it${steering ? ", and plus and minus zoom" : ""}.`,
      onkeydown: (event) => this.#onKey(event),
      onblur: () => this.#plot?.setCursor({ left: -10, top: -10 }, true, true),
      onfocus: () => (this.#readout.ariaLive = "polite"),
      onfocusout: () => (this.#readout.ariaLive = null),
    });
    this.#canvas.style.height = `${height}px`;
    const toggle = (text, label, flip) => h("button", {
      class: "toggle", type: "button", "aria-label": label,
      onclick: () => {
        flip();
        this.#draw();
      },
    }, text);
    this.#logToggle = toggle("log", `Log scale for ${title}`, () => {
      this.#logarithmic = !this.#logarithmic;
      steering?.onScale(this.#logarithmic);
    });
    this.#peaksToggle = toggle("peaks", `Show the peaks of ${title}`, () => (this.#showsPeaks = !this.#showsPeaks));
    this.#peaksToggle.hidden = true;
    this.element = h("section", { class: "card chart" },
      h("header", {}, h("h2", {}, title), h("span", {}, this.#peaksToggle, this.#logToggle), this.#readout), this.#canvas, this.#flags);
    watchWidth(this.#canvas, signal, (width) => {
      if (this.#plot) return this.#plot.setSize({ width, height });
      this.#plot = new uPlot({ width, height, ...this.#options() }, [[], ...series.map(() => [])], this.#canvas);
      if (steering) followPointer(this.#plot, steering);
      this.#draw();
    });
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#plot?.redraw(), { signal });
    signal.addEventListener("abort", () => this.#plot?.destroy());
  }

  /**
   * Shows a line for each series, within a range of steps. A line is {steps, values}. If each point stands for many
   * steps it also has their {mean, min, max}, and `broken` lists the [first, last] of stretches that are not finite.
   * Marks are {step, label, color}, and `current` is the step to read when nothing is pointed at, by default the last.
   */
  show({ lines, range, marks = [], current, logarithmic = this.#logarithmic }) {
    [this.#content, this.#logarithmic] = [{ lines, range, marks, current }, logarithmic];
    this.#draw();
  }

  #draw() {
    const { lines, range } = this.#content;
    if (!this.#plot || !range) return;
    const ceilings = lines.map((line) => (this.#steering?.tamesPeaks ? ceiling(line.mean ?? line.values, extremes(line), this.#logarithmic) : Infinity));
    const blowsUp = ceilings.some(Number.isFinite);
    const largest = largestOf(lines.map((line, i) => Math.min(largestOf(sizes(extremes(line))), this.#showsPeaks ? Infinity : ceilings[i])));
    this.#limit = blowsUp && !this.#showsPeaks ? largest : Infinity;
    this.#scale = this.#logarithmic ? logScale : linearScale(largest);
    this.#plot.setData(uPlot.join(lines.map(({ steps, values, mean }) => [steps, (mean ?? values).map(this.#scale.to)])));
    [this.#logToggle.ariaPressed, this.#peaksToggle.ariaPressed, this.#peaksToggle.hidden] = [this.#logarithmic, this.#showsPeaks, !blowsUp];
    update(this.#flags, lines.map((line, i) => this.#flagsOf(line, this.#series[i].label)));
  }

  #flagsOf({ steps, values, mean, min, max, broken = [] }, label) {
    const size = (i) => (mean ? Math.max(-min[i], max[i]) : Math.abs(values[i]));
    const beyond = steps.find((_, i) => Number.isFinite(size(i)) && size(i) > this.#limit);
    const whose = label ? `${label} is` : "It is";
    return [
      beyond !== undefined && h("span", { class: "beyond" }, `${whose} off the scale ${mean ? "by" : "at"} step ${whole(beyond)}. `),
      broken.length > 0 && h("span", { class: "broken" }, `${whose} first not finite at step ${whole(broken[0][0])}. `),
    ];
  }

  #yRange() {
    const plotted = this.#content.lines.flatMap(extremes).filter(Number.isFinite)
      .map((value) => this.#scale.to(Math.max(-this.#limit, Math.min(this.#limit, value)))).filter((value) => value !== null);
    if (!plotted.length) return [0, 1];
    const [min, max] = [Math.min(...plotted), Math.max(...plotted)];
    const margin = max - min > 1e-9 ? (max - min) * 0.06 : 0.5;
    return [min >= 0 && !this.#logarithmic ? Math.max(0, min - margin) : min - margin, max + margin];
  }

  get #pointedStep() {
    return this.#plot?.data[0][this.#plot.cursor.idx ?? -1];
  }

  /** Every figure is one step's own value, never a mean, so that it can be checked against the command line. */
  #read() {
    const step = this.#pointedStep ?? this.#content.current ?? Infinity;
    const found = this.#content.lines.map(({ steps }) => steps.findLastIndex((candidate) => candidate <= step));
    const latest = Math.max(...found.map((index, i) => this.#content.lines[i].steps[index] ?? -1));
    update(this.#readout, latest >= 0 && [
      this.#content.lines.map(({ steps, values }, i) => h("span", {},
        this.#series[i].label && h("span", { class: `key ${this.#series[i].color}` }, this.#series[i].label),
        h("b", {}, found[i] < 0 ? "none" : exactly(values[found[i]])),
        steps[found[i]] < latest && h("span", { class: "muted" }, ` (step ${whole(steps[found[i]])})`))),
      h("span", { class: "muted" }, `at step ${whole(latest)}`),
    ]);
  }

  #onKey(event) {
    const steps = this.#plot?.data[0];
    if (!steps?.length || event.altKey || event.metaKey || event.ctrlKey) return;
    const step = this.#pointedStep ?? this.#content.current ?? Infinity;
    const from = Math.max(0, steps.findLastIndex((candidate) => candidate <= step));
    const stride = event.shiftKey ? Math.ceil(steps.length / 20) : 1;
    const move = { ArrowLeft: -stride, ArrowRight: stride, Home: -Infinity, End: Infinity }[event.key];
    const range = this.#steering && zoomByKey(event.key, this.#content.range, steps[from]);
    if (!move && !range) return;
    event.preventDefault();
    if (range) {
      this.#plot.setCursor({ left: -10, top: -10 }, true, true);
      return this.#steering.onZoom(range);
    }
    const to = steps[Math.max(0, Math.min(steps.length - 1, from + move))];
    this.#plot.setCursor({ left: this.#plot.valToPos(to, "x"), top: 1 }, true, true);
    this.#steering?.onPick(to);
  }

  #paintBehind(plot) {
    this.#content.lines.forEach((line, i) => {
      if (line.mean) paintBand(plot, line, this.#scale, this.#series[i].color);
      paintBroken(plot, line.broken ?? []);
    });
  }

  #options() {
    const axis = { stroke: () => token("muted"), font: `11px ${FONT}`, ticks: { show: false }, grid: { stroke: () => token("grid"), width: 1 } };
    const yLabels = (_, splits) => {
      const labels = (digits) => splits.map((split) => number(this.#scale.from(split), digits));
      return labels([3, 5, 7].find((digits) => new Set(labels(digits)).size === splits.length) ?? 11);
    };
    return {
      legend: { show: false },
      padding: [this.#labelsMarks ? 20 : 8, () => 4 + 3.5 * whole(this.#content.range?.[1] ?? 0).length, 0, 0],
      cursor: {
        y: false,
        points: { size: 7 },
        bind: { mousedown: () => null, dblclick: () => null },
        sync: { key: "steps", filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
      },
      scales: { x: { time: false, range: () => this.#content.range ?? [0, 1] }, y: { range: () => this.#yRange() } },
      axes: [
        {
          ...axis, size: 26, grid: { show: false },
          splits: (plot, _, min, max) => ticks(min, max, Math.min(max - min, Math.max(2, plot.width / (50 + 7 * whole(max).length)))),
          values: (_, splits) => splits.map(whole),
        },
        {
          ...axis, values: yLabels, space: 1,
          splits: (plot, _, min, max) => this.#scale.splits(min, max, Math.max(4, plot.height / 42)),
          size: (_, labels) => 14 + 6.5 * Math.max(4, ...(labels ?? []).map((label) => label.length)),
        },
      ],
      series: [{}, ...this.#series.map(({ color, dash }) => ({
        stroke: () => token(color), width: 1.3, dash: dash?.map((length) => length * uPlot.pxRatio),
        points: { size: 4, space: 14, fill: () => token(color) },
      }))],
      hooks: {
        drawAxes: [(plot) => this.#paintBehind(plot)],
        draw: [(plot) => paintMarks(plot, this.#content.marks, this.#labelsMarks), () => this.#read()],
        setCursor: [() => this.#read(), () => this.#canvas.matches(":hover") && this.#steering?.onPoint(this.#pointedStep)],
        ready: [({ over }) => over.addEventListener("pointerleave", () => this.#steering?.onPoint())],
      },
    };
  }
}
