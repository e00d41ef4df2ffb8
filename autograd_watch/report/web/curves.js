// Draws the line charts: the loss, the gradient norm, the learning rate and a framework's metrics.
// The charts' data comes from content.py, and `view` (the reader's choices) from plot.js.

const LINE_COLOURS = ["first", "second"];
const MARK_COLOURS = { nonfinite: "error", skipped: "warning", caveat: "info", redone: "faint" };
const CURVE_MARGIN = { top: 9, bottom: 14 };

let curveFigures = []; // Each chart of the chosen stream, with its elements.

// Creates the elements of the chosen stream's charts, and their legend. Charts that are marked
// `further` go in a section that is folded at first.
function buildCurves() {
  const [charts, further] = [emptied("charts"), emptied("further-charts")];
  const folded = view.stream.charts.filter((chart) => chart.further).map(({ title }) => title);
  byId("further").hidden = !folded.length;
  byId("further").ontoggle = () => update();
  byId("further-names").textContent = `More curves: ${folded.join(", ")}`;
  curveFigures = view.stream.charts.map((chart) => {
    const minor = chart.key !== "loss" && chart.key !== "grad_norm";
    const figure = element(
      "figure",
      chart.further ? further : charts,
      "",
      minor ? "chart minor" : "chart",
    );
    figure.dataset.key = chart.key;
    const canvas = element("canvas", figure);
    canvas.tabIndex = 0;
    canvas.setAttribute("role", "img");
    canvas.setAttribute(
      "aria-label",
      `${chart.title} by step. Arrow keys choose a step and a layer.`,
    );
    canvas.onkeydown = chartKeys;
    pointAt(canvas, {
      describe: (x) => describeCurves(chart, stepNear(chart, x)),
      choose: (x) => update({ step: stepNear(chart, x) }),
    });
    const side = element("div", figure, "", "side");
    element("b", side, chart.title);
    const values = chart.lines.map((_, at) => {
      const value = element("span", side, "", "value");
      value.style.color = `var(--${LINE_COLOURS[at]})`;
      return value;
    });
    const toggle = element("button", side, "", "link");
    toggle.title = "Switch between a log and a linear axis";
    toggle.onclick = () => {
      chart.log = toggle.textContent !== "log axis";
      update();
    };
    element("figcaption", figure, chart.hint, "hint");
    return { chart, canvas, values, toggle };
  });
  const legend = emptied("marks");
  for (const mark of view.stream.marks) {
    const item = element("span", legend);
    element("span", item, "", "swatch").style.background = `var(--${MARK_COLOURS[mark.kind]})`;
    element("span", item, mark.label);
  }
  if (view.stream.restarts?.length) element("span", legend, "║ restart");
  if (view.findings.length) element("span", legend, "▼ finding");
  if (view.stream.epochs.length) element("span", legend, "│ end of an epoch");
  byId("curves-thinned").textContent = view.stream.thinned.curves ?? "";
  if (view.stream.thinned.metrics) element("p", further, view.stream.thinned.metrics, "hint");
}

// Returns the step of the highest point within three pixels of `x`, so that a spike is easy to
// point at.
function stepNear(chart, x) {
  const axis = stepAxis();
  const { steps, values } = chart.lines[0];
  const end = countUpTo(steps, axis.step(x + 3));
  let best = null;
  for (let at = countUpTo(steps, axis.step(x - 3) - 1); at < end; at++) {
    if (values[at] > (values[best] ?? -Infinity)) best = at;
  }
  return best === null ? axis.step(x) : steps[best];
}

// Returns a line's value at a step, as text, which names another step if the line lacks that one. A
// thinned line gives its nearest. A sampled line gives its last sample so far, even if that is NaN.
function valueAt({ steps, values, sampled }, step) {
  const at = (sampled ? atOrBefore : nearest)(steps, step);
  const isNaN = Number.isNaN(values[at]);
  if (!(step >= steps[0]) || (isNaN && !sampled)) return "n/a";
  const text = isNaN ? "NaN or Inf" : number(values[at], 4);
  return steps[at] === step ? text : `${text} at ${whole(steps[at])}`;
}

// Returns the text for a line at a step: its value, or "NaN or Inf", and its label. Thinning can
// join ranges of NaN steps over sound ones, so a finite value at the step overrides the ranges.
function readOut(chart, line, step) {
  const at = nearest(line.steps, step);
  const isFinite = line.steps[at] === step && !Number.isNaN(line.values[at]);
  const broken = line.broken ?? chart.broken ?? [];
  const isBroken = !isFinite && broken.some(([first, last]) => first <= step && step <= last);
  return `${isBroken ? "NaN or Inf" : valueAt(line, step)} ${line.label}`.trim();
}

// Returns a chart's tooltip for a step: each line's value, and whatever happened at that step.
function describeCurves(chart, step) {
  const covers = ([first, last]) => first <= step && step <= last;
  const { epochs, marks } = view.stream;
  const epoch = epochs.find(([end]) => end === step);
  return [
    stepsText(step, step),
    ...chart.lines.map((line) => readOut(chart, line, step)),
    ...(epoch ? [`end of epoch ${number(epoch[1], 6)}`] : []),
    ...(chart.abandoned ?? [])
      .filter(({ steps }) => covers([steps[0], steps[steps.length - 1]]))
      .map((line) => `${valueAt(line, step)} before the restart`),
    ...(view.stream.restarts?.includes(step) ? ["restarted here"] : []),
    ...marks.filter((mark) => mark.ranges.some(covers)).map((mark) => `among ${mark.label}`),
    ...view.findings.filter((finding) => finding.step === step).map((finding) => finding.code),
  ].join("\n");
}

// Draws the ends of epochs, the restarts, and the marked ranges of steps, such as skipped ones.
function drawMarks(pen, axis, top, height) {
  pen.fillStyle = colour("rule");
  const epochs = view.stream.epochs.filter(([step]) => inRange(step));
  const crowded = epochs.length > axis.width / 12;
  for (const [step] of epochs) {
    pen.fillRect(
      Math.round(axis.x(step + 0.5)),
      crowded ? top + height - 5 : top,
      1,
      crowded ? 5 : height,
    );
  }
  pen.fillStyle = colour("faint");
  for (const step of (view.stream.restarts ?? []).filter(inRange)) {
    const x = Math.round(axis.x(step - 0.5));
    pen.fillRect(x - 1, top, 1, height);
    pen.fillRect(x + 1, top, 1, height);
  }
  for (const mark of [...view.stream.marks].reverse()) {
    const band = new Path2D();
    const foot = new Path2D();
    for (const [first, last] of mark.ranges) {
      const x = axis.x(first - 0.5);
      const width = Math.max(1.5, axis.x(last + 0.5) - x);
      band.rect(x, top, width, height);
      foot.rect(x, top + height - 3, width, 3);
    }
    pen.fillStyle = colour(MARK_COLOURS[mark.kind]);
    pen.fill(foot);
    pen.globalAlpha = mark.kind === "nonfinite" ? 0.16 : 0;
    pen.fill(band);
    pen.globalAlpha = 1;
  }
}

// Writes each epoch's number at its end, leaving out those that would overlap.
function drawEpochNumbers(pen, axis, top) {
  pen.fillStyle = colour("faint");
  pen.textAlign = "right";
  let taken = axis.left;
  view.stream.epochs.forEach(([step, epoch]) => {
    const [x, text] = [axis.x(step + 0.5) - 3, (taken === axis.left ? "epoch " : "") + epoch];
    if (!inRange(step) || x - pen.measureText(text).width < taken + 8) return;
    pen.fillText(text, x, top + 7);
    taken = x;
  });
}

// Draws one chart for the steps in view, and updates the values beside it.
function drawCurve({ chart, canvas, values: readOuts, toggle }) {
  const { pen, height: full } = surface(canvas);
  const axis = stepAxis();
  const top = CURVE_MARGIN.top;
  const height = full - top - CURVE_MARGIN.bottom;
  // Each line keeps one point beyond each end of the view, so that it reaches the edges. Only the
  // values `inside` the view set the axis.
  const lines = chart.lines.map(({ steps, values }) => {
    const from = countUpTo(steps, view.range[0] - 1);
    const to = countUpTo(steps, view.range[1]);
    const wider = [Math.max(0, from - 1), to + 1];
    const inside = to - from > 1 ? values.subarray(from, to) : values.subarray(...wider);
    return { steps: steps.subarray(...wider), values: values.subarray(...wider), inside };
  });
  const finite = lines.flatMap((line) => [...line.inside].filter(Number.isFinite));
  const [low, high] = [quantile(finite, 0), quantile(finite, 1)];
  const log = low > 0 && (chart.log ?? (chart.key !== "lr" && high > 30 * low));
  const scale = valueAxis(low, high, log, height > 50 ? 4 : 2);
  const y = (value) => top + height - 4 - clamp(scale.height(value) || 0, -9, 9) * (height - 8);
  toggle.textContent = log ? "log axis" : "linear axis";
  toggle.hidden = !(low > 0 && high > low);
  chart.lines.forEach((line, at) => (readOuts[at].textContent = readOut(chart, line, view.step)));

  pen.fillStyle = colour("plot");
  pen.fillRect(axis.left, top, axis.width, height);
  pen.textAlign = "right";
  const ticks = finite.length ? spacedOut(scale.ticks, y) : [];
  tickLabels(ticks).forEach((label, at) => {
    pen.fillStyle = colour("faint");
    pen.fillText(label, axis.left - 4, y(ticks[at]));
    pen.fillStyle = colour("paper");
    pen.fillRect(axis.left, Math.round(y(ticks[at])), axis.width, 1);
  });
  drawStepLabels(pen, axis, full - 6);
  drawFindings(pen, axis, top);

  pen.save();
  pen.clip(new Path2D(`M${axis.left} ${top} h${axis.width} v${height} h${-axis.width} z`));
  drawMarks(pen, axis, top, height);
  if (chart === view.stream.charts[0]) drawEpochNumbers(pen, axis, top);
  drawCursor(pen, axis, top, height);
  for (const line of chart.abandoned ?? []) drawLine(pen, line, axis, y, colour("faint"));
  lines.forEach((line, at) => drawLine(pen, line, axis, y, colour(LINE_COLOURS[at])));
  pen.restore();
}

// Draws a line, with a break at each NaN. Points that share a pixel column are drawn as one
// vertical stroke from their lowest to their highest, which is fast and loses no extreme.
function drawLine(pen, { steps, values }, axis, y, ink) {
  pen.strokeStyle = pen.fillStyle = ink;
  [pen.lineWidth, pen.lineJoin] = [1.2, "round"];
  pen.beginPath();
  const sparse = steps.length < axis.width / 8;
  for (let at = 0, joined = false; at < steps.length;) {
    if (Number.isNaN(values[at])) {
      [at, joined] = [at + 1, false];
      continue;
    }
    const x = axis.x(steps[at]);
    let [low, high] = [values[at], values[at]];
    pen[joined ? "lineTo" : "moveTo"](x, y(low));
    while (++at < steps.length && !Number.isNaN(values[at]) && axis.x(steps[at]) < x + 1) {
      [low, high] = [Math.min(low, values[at]), Math.max(high, values[at])];
    }
    if (high > low) [low, high, values[at - 1]].forEach((value) => pen.lineTo(x, y(value)));
    if (sparse || (!joined && !Number.isFinite(values[at])))
      pen.fillRect(x - 1.5, y(high) - 1.5, 3, 3);
    joined = true;
  }
  pen.stroke();
}

painters.push(() =>
  curveFigures.filter(({ chart }) => !chart.further || byId("further").open).forEach(drawCurve),
);
