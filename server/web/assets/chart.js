import { h, update, watchWidth } from "./dom.js";
import { number, ticks, whole } from "./format.js";
import { linearScale, logScale } from "./scales.js";
import uPlot from "./vendor/uplot/uPlot.esm.js";

const FONT = "Inter, system-ui, sans-serif";
const token = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** Returns the index of the first of some ascending steps that is at least `step`. */
function indexFrom(steps, step) {
  let [low, high] = [0, steps.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Returns [step, mean] for each of `count` equal runs of values. A run of nulls has the mean null. */
function means(steps, values, count) {
  const size = Math.ceil(steps.length / count);
  const points = [];
  for (let from = 0; from < steps.length; from += size) {
    const present = values.slice(from, from + size).filter((value) => value !== null);
    const middle = (steps[from] + steps[Math.min(from + size, steps.length) - 1]) / 2;
    points.push([middle, present.length ? present.reduce((sum, value) => sum + value) / present.length : null]);
  }
  return points;
}

/**
 * A card with lines over steps. The pointer or the arrow keys read values off it, and off the other charts too.
 * A series is {color, label, dash}, where color names a CSS variable. Dragging calls onZoom([first, last]), and
 * a double click calls it with nothing.
 */
export class Chart {
  #readout = h("span", { class: "readout" });
  #canvas;
  #series;
  #plot;
  #scale = logScale;
  #logarithmic = false;
  #labelsMarks;
  #content = { steps: [], columns: [] };
  #visible = this.#content;

  constructor({ title, series, height, labelsMarks = false, logarithmic = false, onZoom, signal }) {
    [this.#series, this.#labelsMarks, this.#logarithmic] = [series, labelsMarks, logarithmic];
    this.#canvas = h("div", {
      class: "chart-canvas", tabindex: 0, role: "group", "aria-label": `Chart of ${title}. The arrow keys move along it.`,
      onkeydown: (event) => this.#onKey(event),
      onblur: () => this.#plot?.setCursor({ left: -10, top: -10 }, true, true),
      onfocus: () => (this.#readout.ariaLive = "polite"),
      onfocusout: () => (this.#readout.ariaLive = null),
      ondblclick: () => onZoom?.(),
    });
    this.#canvas.style.height = `${height}px`;
    const toggle = h("button", {
      class: "toggle", type: "button", "aria-pressed": String(logarithmic), "aria-label": `Log scale for ${title}`,
      onclick: () => {
        toggle.ariaPressed = this.#logarithmic = !this.#logarithmic;
        this.#draw();
      },
    }, "log");
    this.element = h("section", { class: "card chart" }, h("header", {}, h("h2", {}, title), toggle, this.#readout), this.#canvas);
    watchWidth(this.#canvas, signal, (width) => {
      if (this.#plot) return this.#plot.setSize({ width, height });
      this.#plot = new uPlot({ width, height, ...this.#options(onZoom) }, [[], ...series.map(() => [])], this.#canvas);
      this.#draw();
    });
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#plot?.redraw(), { signal });
    signal.addEventListener("abort", () => this.#plot?.destroy());
  }

  /**
   * Shows a column of values for each series, within a range of steps. Marks are {step, label, color}, and
   * `current` is the step to read when nothing is pointed at, by default the last.
   */
  show({ steps, columns, range, marks = [], current }) {
    this.#content = { steps, columns, range, marks, current };
    this.#draw();
  }

  #draw() {
    const { steps, columns, range } = this.#content;
    if (!this.#plot || !range) return;
    const [from, to] = [indexFrom(steps, range[0]), indexFrom(steps, range[1] + 0.5)];
    this.#visible = { steps: steps.slice(from, to), columns: columns.map((column) => column.slice(from, to)) };
    this.#scale = this.#logarithmic ? logScale : linearScale(this.#visible.columns);
    this.#plot.setData([this.#visible.steps, ...this.#visible.columns.map((column) => column.map(this.#scale.to))]);
  }

  #read(index) {
    const { steps, columns } = this.#visible;
    index = Math.min(index ?? indexFrom(steps, this.#content.current ?? Infinity), steps.length - 1);
    update(this.#readout, index >= 0 && [
      this.#series.map(({ label, color }, i) => h("span", {},
        label && h("span", { class: `key ${color}` }, label),
        h("b", {}, columns[i][index] == null ? "none" : number(columns[i][index])))),
      h("span", { class: "muted" }, `at step ${whole(steps[index])}`),
    ]);
  }

  #onKey(event) {
    const { steps } = this.#visible;
    const stride = event.shiftKey ? Math.ceil(steps.length / 20) : 1;
    const move = { ArrowLeft: -stride, ArrowRight: stride, Home: -Infinity, End: Infinity }[event.key];
    if (!move || !steps.length || event.altKey || event.metaKey) return;
    event.preventDefault();
    const index = Math.max(0, Math.min(steps.length - 1, (this.#plot.cursor.idx ?? steps.length - 1) + move));
    this.#plot.setCursor({ left: this.#plot.valToPos(steps[index], "x"), top: 1 }, true, true);
  }

  /** With more steps than pixels a line is a solid block, so it is drawn pale, under the line of its means. */
  get #crowded() {
    return this.#series.length === 1 && this.#visible.steps.length > this.#canvas.clientWidth;
  }

  #drawMeans(plot) {
    if (!this.#crowded) return;
    const { ctx, data: [steps, values] } = plot;
    ctx.save();
    Object.assign(ctx, { strokeStyle: token(this.#series[0].color), lineWidth: 1.5 * uPlot.pxRatio, lineJoin: "round" });
    ctx.beginPath();
    means(steps, values, plot.width / 3).forEach(([step, mean], i, all) => {
      if (mean !== null) ctx[all[i - 1]?.[1] === null ? "moveTo" : "lineTo"](plot.valToPos(step, "x", true), plot.valToPos(mean, "y", true));
    });
    ctx.stroke();
    ctx.restore();
  }

  #drawMarks({ ctx, bbox }) {
    const ratio = uPlot.pxRatio;
    let taken = -Infinity;
    ctx.save();
    Object.assign(ctx, { font: `500 ${11 * ratio}px ${FONT}`, textAlign: "left", textBaseline: "bottom", lineWidth: ratio });
    ctx.setLineDash([3 * ratio, 3 * ratio]);
    for (const { step, label, color } of this.#content.marks ?? []) {
      const x = Math.round(this.#plot.valToPos(step, "x", true));
      if (x < bbox.left - 1 || x > bbox.left + bbox.width + 1) continue;
      ctx.strokeStyle = ctx.fillStyle = token(color);
      ctx.globalAlpha = this.#labelsMarks ? 0.8 : 0.4;
      ctx.beginPath();
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
      ctx.stroke();
      if (!this.#labelsMarks || !label) continue;
      const { width } = ctx.measureText(label);
      const left = Math.min(x - width / 2, bbox.left + bbox.width - width);
      if (left < taken) continue;
      ctx.globalAlpha = 1;
      ctx.fillText(label, left, bbox.top - 3 * ratio);
      taken = left + width + 8 * ratio;
    }
    ctx.restore();
  }

  #options(onZoom) {
    const axis = { stroke: () => token("muted"), font: `11px ${FONT}`, ticks: { show: false }, grid: { stroke: () => token("grid"), width: 1 } };
    const yRange = (_, min, max) => {
      if (min == null) return [0, 1];
      const margin = max - min > 1e-9 ? (max - min) * 0.06 : 0.5;
      return [min >= 0 && !this.#logarithmic ? Math.max(0, min - margin) : min - margin, max + margin];
    };
    const yLabels = (_, splits) => {
      const labels = (digits) => splits.map((split) => number(this.#scale.from(split), digits));
      return labels([3, 5, 7].find((digits) => new Set(labels(digits)).size === splits.length) ?? 11);
    };
    const setSelect = (plot) => {
      const { left, width } = plot.select;
      const range = [Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x"))];
      plot.setSelect({ width: 0, height: 0 }, false);
      if (width > 4) onZoom(range);
    };
    return {
      legend: { show: false },
      padding: [this.#labelsMarks ? 20 : 8, () => 4 + 3.5 * whole(this.#content.range?.[1] ?? 0).length, 0, 0],
      cursor: {
        y: false,
        points: { size: 7 },
        drag: { x: Boolean(onZoom), setScale: false },
        sync: { key: "steps", filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
      },
      scales: { x: { time: false, range: () => this.#content.range ?? [0, 1] }, y: { range: yRange } },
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
        stroke: () => token(color) + (this.#crowded ? "40" : ""), width: 1.3, dash: dash?.map((length) => length * uPlot.pxRatio),
        points: { size: 4, space: 14, fill: () => token(color) },
        fill: this.#series.length === 1 ? () => `${token(color)}14` : undefined,
        fillTo: (plot) => plot.scales.y.min,
      }))],
      hooks: {
        draw: [(plot) => this.#drawMeans(plot), (plot) => this.#drawMarks(plot), (plot) => this.#read(plot.cursor.idx)],
        setCursor: [(plot) => this.#read(plot.cursor.idx)],
        setSelect: onZoom ? [setSelect] : [],
      },
    };
  }
}
