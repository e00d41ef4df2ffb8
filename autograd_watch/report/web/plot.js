// What all the charts share: the reader's choices, the axes, zooming and the keys.

const RIGHT_MARGIN = 14; // Room for the heat map's scroll bar, so that all charts line up.
const FONT = "10px system-ui, sans-serif";

// Everything that the reader has chosen. Change it through `update`.
const view = {
  stream: null,
  findings: [],
  range: [0, 0],
  step: 0,
  layer: null,
  incidentStep: null,
};
const painters = []; // The functions that draw the page. Each script adds its own.

// Applies changes to the view, and draws the page again.
function update(changes = {}) {
  Object.assign(view, changes);
  painters.forEach((paint) => paint());
}

// Returns a colour of the current theme, from its CSS variable.
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue("--" + name);
// Returns the width of the labels on the left of the charts. It must equal --gutter in the CSS.
const gutter = () => clamp(0.19 * innerWidth, 150, 240);

// Clears a canvas and sizes it for the screen. Returns its context, `pen`, and its size, both in
// CSS pixels.
function surface(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  const ratio = window.devicePixelRatio || 1;
  [canvas.width, canvas.height] = [Math.round(width * ratio), Math.round(height * ratio)];
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = FONT;
  pen.textBaseline = "middle";
  return { pen, width, height };
}

// Returns the horizontal axis of all charts: `x(step)` gives the middle of a step's column, and
// `step(x)` gives the step at a pixel.
function stepAxis() {
  const left = Math.round(gutter());
  const width = Math.max(1, byId("overview").clientWidth - left - RIGHT_MARGIN);
  const [first, last] = view.range;
  const perStep = width / (last - first + 1);
  return {
    left,
    width,
    right: left + width,
    x: (step) => left + (step - first + 0.5) * perStep,
    step: (x) => clamp(Math.floor((x - left) / perStep) + first, first, last),
  };
}

// Returns round values from `low` to `high`, with at most `most` gaps between them.
function roundTicks(low, high, most) {
  const rough = high / most - low / most;
  if (!(rough > 1e-300)) return [low];
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return Array.from({ length: most + 1 }, (_, at) => (first + at) * gap).filter((t) => t <= high);
}

// Returns a vertical axis: `height(value)` runs from 0 to 1, and `ticks` are the values to label.
function valueAxis(low, high, log, most) {
  const to = log ? Math.log10 : (value) => value / 2; // Halved, so that no difference overflows.
  const [bottom, top] = [to(low), to(high)];
  const height = (value) => (top > bottom ? (to(value) - bottom) / (top - bottom) : 0.5);
  if (!log) {
    const tries = [most, most + 2, most + 4].map((count) => roundTicks(low, high, count));
    return { height, ticks: tries.find((ticks) => ticks.length > 1) ?? tries[0] };
  }
  const stride = Math.max(1, Math.ceil((top - bottom) / most));
  const ticks = [];
  for (let power = Math.floor(top); power >= bottom; power -= stride) ticks.push(10 ** power);
  return {
    height,
    ticks: ticks.length > 1 ? ticks : [low, high].map((v) => Number(v.toPrecision(2))),
  };
}

// Returns the ticks whose labels do not overlap, at the heights that `y` gives.
function spacedOut(ticks, y) {
  const kept = [];
  for (const tick of ticks) {
    if (!kept.length || Math.abs(y(tick) - y(kept.at(-1))) >= 11) kept.push(tick);
  }
  return kept;
}

// Returns the ticks' labels, with the fewest digits that show them exactly, and at most five.
function tickLabels(ticks) {
  for (let digits = 2; ; digits++) {
    const labels = ticks.map((tick) => number(tick, digits));
    const exact = labels.every(
      (label, at) => Math.abs(label - ticks[at]) <= 1e-7 * Math.abs(ticks[at]),
    );
    if (exact || digits > 4) return labels;
  }
}

function drawStepLabels(pen, axis, y) {
  pen.fillStyle = colour("faint");
  pen.textAlign = "center";
  for (const step of roundTicks(...view.range, Math.max(2, Math.floor(axis.width / 60)))) {
    if (!Number.isInteger(step)) continue;
    const half = pen.measureText(whole(step)).width / 2;
    pen.fillText(whole(step), Math.min(axis.x(step), axis.right + RIGHT_MARGIN - half), y);
  }
}

const inRange = (step) => view.range[0] <= step && step <= view.range[1];

// Draws a triangle for each finding in view, with its tip at `y`.
function drawFindings(pen, axis, y) {
  for (const finding of [...view.findings].reverse()) {
    const step = clamp(finding.step, ...wholeRun()); // A crash comes after the last step.
    if (!inRange(step)) continue;
    const x = axis.x(step);
    pen.fillStyle = colour(finding.severity);
    pen.fill(new Path2D(`M${x} ${y} l-5 -8 h10 z`));
  }
}

// Draws a vertical line at the chosen step.
function drawCursor(pen, axis, top, height) {
  if (!inRange(view.step)) return;
  const x = Math.min(Math.floor(axis.x(view.step)), axis.right - 1);
  pen.fillStyle = colour("ink");
  // Dashed, so that it hides no spike.
  for (let y = top; y < top + height; y += 6) pen.fillRect(x, y, 1, Math.min(2, top + height - y));
}

const wholeRun = () => [view.stream.first, view.stream.last];

const isZoomed = () => view.range.join() !== wholeRun().join();

// Returns a range of steps of this length around `centre`, moved to lie inside the run.
function rangeAbout(centre, length) {
  const [first, last] = wholeRun();
  const size = Math.round(Math.min(Math.max(length, 4), last - first));
  const start = clamp(Math.round(centre - size / 2), first, last - size);
  return [start, start + size];
}

// Chooses a step, and moves the range in view if the step lies outside it.
function goToStep(wanted, changes = {}) {
  const step = clamp(wanted, ...wholeRun());
  const range = inRange(step) ? view.range : rangeAbout(step, view.range[1] - view.range[0]);
  update({ step, range, ...changes });
}

// Handles the keys that move between steps and zoom. Outside a chart `withEnds` is false, so that
// Home and End still scroll the page.
function stepKeys(event, withEnds = true) {
  const length = view.range[1] - view.range[0];
  const stride = Math.ceil((length + 1) / (event.shiftKey ? 10 : 400));
  const zoom = (factor) => () => update({ range: rangeAbout(view.step, length * factor) });
  press(event, {
    ArrowLeft: () => goToStep(view.step - stride),
    ArrowRight: () => goToStep(view.step + stride),
    ...(withEnds && { Home: () => goToStep(-Infinity), End: () => goToStep(Infinity) }),
    "+": zoom(0.5),
    "=": zoom(0.5),
    "-": zoom(2),
    0: zoom(Infinity),
  });
}

// Calls the entry of `actions` for the key that was pressed, unless it has been handled already or
// Ctrl, Cmd or Alt is down.
function press(event, actions) {
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey) return;
  if (!Object.hasOwn(actions, event.key)) return;
  event.preventDefault();
  actions[event.key]();
}

let dragEnded = Promise.resolve();

// Resolves once no pointer is down on a chart. Newer data would replace the chart under it.
const afterAnyDrag = () => dragEnded;

// Attaches a chart's pointer handlers. Hovering shows `describe(x, y)` as a tooltip, and a click
// calls `choose(x, y)`. Dragging zooms in, and a double click zooms out.
function pointAt(canvas, { describe, choose }) {
  let from = null;
  const dragged = (event) => from !== null && Math.abs(event.offsetX - from) > 5;
  const steps = (event) => [from, event.offsetX].map(stepAxis().step).sort((a, b) => a - b);
  canvas.onpointerdown = (event) => {
    if (event.button || event.offsetX < stepAxis().left) return;
    from = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
    dragEnded = new Promise((resolve) => (canvas.onlostpointercapture = resolve));
  };
  canvas.onpointermove = (event) => {
    if (!dragged(event)) {
      showTip(event, event.offsetX >= stepAxis().left && describe(event.offsetX, event.offsetY));
      return;
    }
    update();
    const pen = canvas.getContext("2d");
    pen.fillStyle = "#8885";
    pen.fillRect(from, 0, event.offsetX - from, canvas.clientHeight);
    showTip(event, "Zoom to " + stepsText(...steps(event)));
  };
  canvas.onpointerup = (event) => {
    showTip(event, "");
    if (dragged(event)) {
      const [first, last] = steps(event);
      update({ range: rangeAbout((first + last) / 2, last - first) });
    } else if (from !== null) choose(event.offsetX, event.offsetY);
    from = null;
  };
  canvas.onpointercancel = () => (from = null);
  canvas.onpointerleave = (event) => showTip(event, "");
  canvas.ondblclick = () => update({ range: wholeRun() });
}
