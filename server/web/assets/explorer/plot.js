// The plot only turns the server's numbers into pixels.
import { h, svg, update, watchWidth } from "../dom.js";
import { number, ticks } from "../format.js";
import { RULES } from "./presets.js";

const CONTOURS = 11;
// Browsers lose precision, and then whole shapes, far outside the picture.
const FAR = 1e5;

const plus = (a, b) => [a[0] + b[0], a[1] + b[1]];
const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

/** The corners of step k's triangle: where it began, where the carry alone would land, and where it ended. */
const corners = (frames, k) => (k ? [frames[k - 1].x, plus(frames[k - 1].x, frames[k].carry), frames[k].x] : [frames[0].x]);

/** Returns the points that every rule's plot must hold, so that they share a scale. */
export function pointsInView({ runs, center }, step, follow) {
  if (follow && step > 0) return runs.flatMap(({ frames }) => corners(frames, Math.min(step, frames.length - 1)));
  // A run that diverges is allowed to leave the picture, or the rest would shrink to a dot.
  const reach = 3 * Math.max(...runs.flatMap(({ frames }) => frames.slice(0, 2).map(({ x }) => distance(x, center))));
  const all = runs.flatMap(({ frames }) => frames.flatMap((_, k) => corners(frames, k)));
  return [center, ...all.filter((point) => distance(point, center) <= reach)];
}

/** Maps the plane to pixels, at one scale for both axes so that angles are true. */
function fit(points, width, height) {
  const bounds = [0, 1].map((j) => [Math.min(...points.map((point) => point[j])), Math.max(...points.map((point) => point[j]))]);
  const middle = bounds.map(([low, high]) => low / 2 + high / 2);
  const needed = Math.max((bounds[0][1] - bounds[0][0]) / (width - 90), (bounds[1][1] - bounds[1][0]) / (height - 80));
  const unit = Math.max(needed || 4 / width, 1e-5 * Math.hypot(...middle) / width, 1e-300);
  return {
    width, height, unit,
    toPixels([x, y]) {
      const offset = [(x - middle[0]) / unit, (middle[1] - y) / unit].map((pixels) => Math.max(-1e300, Math.min(1e300, pixels)));
      const shrink = Math.min(1, FAR / Math.hypot(...offset));
      return [width / 2 + offset[0] * shrink, height / 2 + offset[1] * shrink];
    },
    fromPixels: ([x, y]) => [middle[0] + (x - width / 2) * unit, middle[1] - (y - height / 2) * unit],
  };
}

function contours(view, { center, curvature }) {
  // In pixels, and with the square root of the loss as the level, which spaces the rings evenly.
  const origin = view.fromPixels([0, 0]);
  const [cx, cy] = [(center[0] - origin[0]) / view.unit, (origin[1] - center[1]) / view.unit];
  const [a, b] = curvature.map(Math.sqrt);
  const lowest = Math.hypot(a * Math.max(0, -cx, cx - view.width), b * Math.max(0, -cy, cy - view.height));
  const highest = Math.hypot(a * Math.max(cx, view.width - cx), b * Math.max(cy, view.height - cy));
  if (!(highest > lowest)) return null;
  return Array.from({ length: CONTOURS }, (_, i) => {
    const level = lowest + ((highest - lowest) * (i + 0.6)) / CONTOURS;
    return svg("ellipse", { class: "contour", cx, cy, rx: a ? level / a : FAR + Math.abs(cx), ry: b ? level / b : FAR + Math.abs(cy) });
  });
}

function axes(view) {
  const [low, high] = [view.fromPixels([40, view.height - 28]), view.fromPixels([view.width - 34, 30])];
  const label = (value) => number(value, 9);
  return [
    ticks(low[0], high[0], view.width / 70).map((value) => {
      const [x] = view.toPixels([value, low[1]]);
      return [svg("path", { class: value ? "rule" : "rule zero", d: `M${x} 0V${view.height - 20}` }), svg("text", { class: "tick middle", x, y: view.height - 7 }, label(value))];
    }),
    ticks(low[1], high[1], view.height / 70).map((value) => {
      const [, y] = view.toPixels([low[0], value]);
      return [svg("path", { class: value ? "rule" : "rule zero", d: `M0 ${y}H${view.width}` }), svg("text", { class: "tick", x: 7, y: y - 4 }, label(value))];
    }),
    svg("text", { class: "axis-name", x: view.width - 16, y: view.height - 7 }, "x"),
    svg("text", { class: "axis-name", x: 8, y: 16 }, "y"),
  ];
}

function arrow(kind, from, to) {
  const length = distance(from, to);
  if (length < 2) return null;
  const head = Math.min(11, length * 0.6);
  const angle = (Math.atan2(to[1] - from[1], to[0] - from[0]) * 180) / Math.PI;
  return svg("g", { class: `arrow ${kind}`, transform: `translate(${from}) rotate(${angle})` },
    svg("path", { class: "shaft", d: `M0 0H${length - head * 0.7}` }),
    svg("path", { class: "head", d: `M${length} 0l${-head} ${head * 0.42}l${head * 0.2} ${-head * 0.42}l${-head * 0.2} ${-head * 0.42}z` }));
}

const dot = (kind, [cx, cy], r) => svg("circle", { class: kind, cx, cy, r });
const line = (kind, points) => svg("polyline", { class: kind, points: points.join(" ") });

function picture(view, trace, run, step) {
  const path = run.frames.map(({ x }) => view.toPixels(x));
  const [from, carried, to] = corners(run.frames, step).map(view.toPixels);
  const [cx, cy] = view.toPixels(trace.center);
  return [
    svg("g", {}, contours(view, trace)),
    svg("g", {}, axes(view)),
    svg("path", { class: "minimum", d: `M${cx - 5} ${cy}h10M${cx} ${cy - 5}v10` }),
    svg("g", { class: "ahead" }, line("path", path.slice(step)), path.slice(step + 1).map((point) => dot("state", point, 2))),
    svg("g", {}, line("path", path.slice(0, Math.max(1, step))), path.slice(1, step).map((point) => dot("state", point, 3))),
    dot("start", path[0], 5.5),
    dot("halo", path[step], 11),
    dot("state", path[step], 4),
    svg("g", {}, step > 0 && [
      arrow("displacement", from, to), arrow("carry", from, carried), arrow("gradient", carried, to),
      run.rule === "nesterov" && dot("probe", view.toPixels(run.frames[step].probe), 4.5),
    ]),
  ];
}

/** One rule's path over the contours. The mouse calls onStart with a new start, as text. */
export class Plot {
  #image = svg("svg", { role: "img" });
  #content;
  #width;
  #view;
  #dragging = false;

  constructor(onStart, signal) {
    const moveStart = (event) => {
      if (!this.#dragging) return;
      const { left, top } = this.#image.getBoundingClientRect();
      // Round numbers keep the fractions short.
      const grain = 10 ** Math.floor(Math.log10(this.#view.unit * 15));
      const point = this.#view.fromPixels([event.clientX - left, event.clientY - top]);
      onStart(point.map((value) => String(Number((Math.round(value / grain) * grain).toPrecision(12)))));
    };
    this.element = h("div", {
      class: "plot",
      onpointerdown: (event) => {
        // A finger on the plot is more likely scrolling the page.
        this.#dragging = event.pointerType !== "touch" && event.button === 0 && Boolean(this.#view);
        if (this.#dragging) this.element.setPointerCapture(event.pointerId);
        moveStart(event);
      },
      onpointermove: moveStart,
      onlostpointercapture: () => {
        this.#dragging = false;
        this.#draw();
      },
    }, this.#image);
    watchWidth(this.element, signal, (width) => {
      this.#width = width;
      this.#draw();
    });
  }

  show(trace, run, step, points) {
    this.#content = { trace, run, step, points };
    this.#draw();
  }

  #draw() {
    if (!this.#width || !this.#content) return;
    const { trace, run, step, points } = this.#content;
    // The plane holds still under the pointer.
    if (!this.#dragging) this.#view = fit(points, this.#width, this.element.clientHeight);
    this.#image.ariaLabel = `The path of ${RULES[run.rule].title}, at (${run.frames[step].x.map((x) => number(x)).join(", ")}) after step ${step}`;
    update(this.#image, picture(this.#view, trace, run, step));
  }
}
