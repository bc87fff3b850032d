// Pointing and zooming, by mouse, finger or keyboard.

const DRAG_PIXELS = 6;

/** A drag across the plot calls onZoom([first, last]), and a click or a tap calls onPick with the nearest step. */
export function followPointer(plot, { onZoom, onPick }) {
  const { over } = plot;
  const position = ({ clientX }) => Math.max(0, Math.min(over.clientWidth, clientX - over.getBoundingClientRect().left));
  let start;
  const span = (event) => [start, position(event)].sort((a, b) => a - b);
  const select = (left, right) => plot.setSelect({ left, width: right - left, top: 0, height: over.clientHeight }, false);
  over.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    start = position(event);
    over.setPointerCapture(event.pointerId);
  });
  over.addEventListener("pointermove", (event) => start === undefined || select(...span(event)));
  over.addEventListener("pointerup", (event) => {
    if (start === undefined) return;
    const [left, right] = span(event);
    if (right - left > DRAG_PIXELS) onZoom([Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(right, "x"))]);
    else if (plot.data[0].length) onPick(plot.data[0][plot.posToIdx(left)]);
  });
  over.addEventListener("lostpointercapture", () => {
    start = undefined;
    select(0, 0);
  });
  over.addEventListener("dblclick", () => onZoom());
}

/** Returns the range that a key asks for, around or up to a step, or undefined for a key that does not zoom. */
export function zoomByKey(key, [first, last], step) {
  const scaled = (factor) => [Math.floor(step - (step - first) * factor), Math.ceil(step + (last - step) * factor)];
  return { "+": scaled(0.5), "=": scaled(0.5), "-": scaled(2), "[": [step, last], "]": [first, step], 0: [0, Infinity] }[key];
}
