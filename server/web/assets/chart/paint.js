// What a chart draws beside uPlot's lines.
import uPlot from "../vendor/uplot/uPlot.esm.js";

export const FONT = "Inter, system-ui, sans-serif";
export const token = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

function clipped({ ctx, bbox }, paint) {
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  ctx.clip();
  paint(ctx);
  ctx.restore();
}

/** Shades the range of the steps that each point of a line stands for. */
export function paintBand(plot, { steps, min, max }, scale, color) {
  const y = (value) => plot.valToPos(scale.to(value) ?? plot.scales.y.min, "y", true);
  clipped(plot, (ctx) => {
    ctx.fillStyle = `${token(color)}38`;
    const width = Math.min(4 * uPlot.pxRatio, Math.max(1, plot.bbox.width / steps.length));
    ctx.beginPath();
    steps.forEach((step, i) => {
      if (scale.to(max[i]) !== null) ctx.rect(plot.valToPos(step, "x", true) - width, y(max[i]), width, y(min[i]) - y(max[i]));
    });
    ctx.fill();
  });
}

/** Shades the stretches of steps whose values are not finite. */
export function paintBroken(plot, stretches) {
  clipped(plot, (ctx) => {
    for (const [first, last] of stretches) {
      const [left, right] = [first, last].map((step) => plot.valToPos(step, "x", true));
      ctx.fillStyle = `${token("red")}1c`;
      ctx.fillRect(left, plot.bbox.top, right - left, plot.bbox.height);
      ctx.fillStyle = token("red");
      ctx.fillRect(left - uPlot.pxRatio, plot.bbox.top, uPlot.pxRatio, plot.bbox.height);
    }
  });
}

/** Draws a dashed line at each mark, and with `labelled` the labels that do not collide. */
export function paintMarks(plot, marks, labelled) {
  const [{ ctx, bbox }, ratio] = [plot, uPlot.pxRatio];
  let taken = -Infinity;
  ctx.save();
  Object.assign(ctx, { font: `500 ${11 * ratio}px ${FONT}`, textAlign: "left", textBaseline: "bottom", lineWidth: ratio });
  ctx.setLineDash([3 * ratio, 3 * ratio]);
  for (const { step, label, color } of marks.toSorted((a, b) => a.step - b.step)) {
    const x = Math.round(plot.valToPos(step, "x", true));
    if (x < bbox.left - 1 || x > bbox.left + bbox.width + 1) continue;
    ctx.strokeStyle = ctx.fillStyle = token(color);
    ctx.globalAlpha = labelled ? 0.8 : 0.4;
    ctx.beginPath();
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
    ctx.stroke();
    if (!labelled || !label) continue;
    const { width } = ctx.measureText(label);
    const left = Math.min(x - width / 2, bbox.left + bbox.width - width);
    if (left < taken) continue;
    ctx.globalAlpha = 1;
    ctx.fillText(label, left, bbox.top - 3 * ratio);
    taken = left + width + 8 * ratio;
  }
  ctx.restore();
}
