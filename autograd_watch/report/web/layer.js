// Shows the chosen layer: its histograms over time, and its statistics at one snapshot. There is a
// panel for each kind of snapshot, such as gradients or weights.

const LAYER_HINTS = {
  density: "A column is a snapshot, and a stronger colour holds more values.",
  bands: "A column is a snapshot: the median, the middle half, 5–95% and the whole range.",
  log: "Height is size, whatever the sign; a band that sinks is vanishing.",
  linear: "Values beyond the axis gather at its ends.",
};

let shownLayer = null; // What `buildLayer` last built.

// Returns the name under which a panel has this layer, if it has it. A parameter is shown with the
// output of its module, and a module with its first parameter.
function nameIn(panel, layer) {
  if (panel.names.includes(layer)) return layer;
  const moduleOf = (name) => name.slice(0, Math.max(0, name.lastIndexOf(view.stream.separator)));
  if (panel.kind === "activation") return panel.names.find((name) => name === moduleOf(layer));
  return view.stream.names.includes(layer)
    ? undefined
    : panel.names.find((name) => moduleOf(name) === layer);
}

// Creates the elements of each panel that has the chosen layer.
function buildLayer() {
  const { stream, layer } = view;
  const holder = emptied("panels");
  byId("layer-name").textContent = layer === null ? "No layer" : shownName(layer);
  byId("layer-detail").textContent = stream.details[stream.names.indexOf(layer)] ?? "";
  const panels = (layer === null ? [] : stream.panels).flatMap((panel) => {
    const name = nameIn(panel, layer);
    if (name === undefined) return [];
    const figure = element("figure", holder, "", "panel " + panel.kind);
    figure.style.setProperty("--tone", `var(--${panel.tone ?? panel.kind})`);
    const caption = element("figcaption", figure);
    const canvas = element("canvas", figure);
    const history = historyOf(panel, panel.names.indexOf(name));
    const columnOf = (event) => columnAt(canvas, event.offsetX, panel.steps.length);
    canvas.setAttribute("role", "img");
    canvas.setAttribute("aria-label", `${panel.label} histograms of ${shownName(name)} over time`);
    canvas.onclick = (event) => goToStep(panel.steps[columnOf(event)]);
    canvas.onpointerleave = (event) => showTip(event, "");
    canvas.onpointermove = (event) => {
      const at = columnOf(event);
      const figures = history[at]?.figures;
      const norm = finiteOnly(figures) ? "NaN or Inf" : `norm ${number(figures?.norm ?? NaN)}`;
      showTip(event, `step ${whole(panel.steps[at])}\n${norm}`);
    };
    return [
      {
        panel,
        name,
        history,
        caption,
        canvas,
        caution: element("p", figure, "", "finite-only"),
        list: element("dl", figure),
        table: element("table", figure),
      },
    ];
  });
  if (!panels.length) element("p", holder, whyNoHistograms(stream, layer));
  const steps = [...new Set(panels.flatMap(({ panel }) => panel.steps))].sort((a, b) => a - b);
  byId("slider").max = Math.max(0, steps.length - 1);
  shownLayer = { stream, layer, panels, steps };
}

// Returns the text that stands in for a layer's histograms.
function whyNoHistograms(stream, layer) {
  if (layer === null && view.data.changes) return NO_COMMON_TENSOR;
  if (layer === null || stream.names.includes(layer))
    return "No histograms have been recorded for it.";
  return "It is not on record. We record the chosen tensors that the optimizer holds.";
}

// Says whether the update of this step was skipped, as a loss scaler does after an overflow.
const wasSkipped = (step) =>
  view.stream.marks.some(
    ({ kind, ranges }) => kind === "skipped" && ranges.some(([a, b]) => a <= step && step <= b),
  );

// Returns a caution if a tensor has NaN or Inf, which its statistics leave out, or else "".
function finiteOnly(figures) {
  if (!figures?.nans && !figures?.infs) return "";
  const finite = figures.numel - figures.nans - figures.infs;
  if (!finite) return "No value is finite.";
  return `These figures cover only the finite values: ${whole(finite)} of ${whole(figures.numel)}.`;
}

// Fills a list with a tensor's statistics at one snapshot.
function listFigures(list, figures) {
  list.replaceChildren();
  if (!figures) return;
  const entries = ["norm", "mean", "std", "min", "median", "max"].map((name) => [
    name,
    number(figures[name]),
  ]);
  entries.push(["zeros", `${percent(figures.zeros / figures.numel)} (${whole(figures.zeros)})`]);
  if ("update_ratio" in figures) entries.push(["update ratio", number(figures.update_ratio)]);
  for (const name of ["dead", "saturated"]) {
    if (figures[name] >= 0) entries.push([name, percent(figures[name])]);
  }
  for (const [name, text] of entries) {
    const entry = element("div", list);
    element("dt", entry, name);
    element("dd", entry, text);
  }
}

// Fills a table with the share of values that would underflow or overflow in each narrow format.
// The share is a range where a format's limit cuts through a bin.
function listPrecision(table, figures, scale) {
  table.replaceChildren();
  if (!figures || Number.isNaN(figures.max)) return;
  const formats = Object.keys(view.data.formats);
  const head = element("tr", table);
  element(
    "th",
    head,
    scale === 1 ? "If cast to" : `If scaled by ${scale > 1 ? whole(scale) : number(scale)}, in`,
  );
  formats.forEach((format) => element("th", head, format));
  for (const end of ["under", "over"]) {
    const row = element("tr", table, "", end);
    element("th", row, `would ${end}flow`);
    for (const format of formats) {
      const [certain, maybe] = [figures[`${format} ${end}`], figures[`${format} maybe ${end}`]];
      const ends = [certain, certain + maybe].map((count) => percent(count / figures.numel));
      element("td", row, ends[0] === ends[1] ? ends[0] : ends.join("–"));
    }
  }
}

// Draws the chosen layer's panels, at the last snapshot up to the chosen step.
function drawLayer() {
  if (shownLayer?.stream !== view.stream || shownLayer.layer !== view.layer) buildLayer();
  const { panels, steps } = shownLayer;
  const [axis, style] = [byId("axis").value, byId("style").value];
  const at = atOrBefore(steps, view.step); // A later one may hold a NaN that had not yet come.
  const label = steps.length ? stepsText(steps[at], steps[at]) : "";
  byId("slider").value = at;
  byId("slider").setAttribute("aria-valuetext", label);
  byId("step").textContent = label;
  byId("layer-hint").textContent = [
    LAYER_HINTS[style],
    LAYER_HINTS[axis],
    "The bars on the right are the chosen step.",
    panels.some(({ history }) => history.some((each) => each?.figures.nans || each?.figures.infs))
      ? "A bar above a column marks NaN or Inf."
      : "",
    view.stream.thinned.histograms ?? "",
  ].join(" ");
  for (const { panel, name, history, caption, canvas, caution, list, table } of panels) {
    const chosen = atOrBefore(panel.steps, steps[at]);
    const [step, scale, figures] = [
      panel.steps[chosen],
      panel.scales[chosen],
      history[chosen]?.figures,
    ];
    caption.parentElement.classList.toggle("skipped", wasSkipped(step)); // It is no cause for alarm.
    caption.replaceChildren();
    element("b", caption, panel.label);
    element(
      "small",
      caption,
      [
        name === view.layer ? "" : `of ${shownName(name)}`,
        figures ? "" : "none",
        `at step ${whole(step)}` +
          (step < view.step ? `, the last snapshot before ${whole(view.step)}` : "") +
          (step > view.step ? ", the first snapshot" : ""),
      ]
        .join(" ")
        .trim(),
    );
    if (figures?.nans || figures?.infs) {
      element("strong", caption, `${whole(figures.nans)} NaN, ${whole(figures.infs)} Inf`, "alarm");
      if (wasSkipped(step)) element("small", caption, " in an update that was skipped");
    }
    const [under, over] = view.data.formats.fp16;
    const limits = [
      [under / scale, "fp16 underflow"],
      [over / scale, "fp16 overflow"],
    ];
    const drawing = {
      log: axis === "log",
      bands: style === "bands",
      ink: colour(panel.tone ?? panel.kind),
      limits,
      // In a comparison, both runs' histograms of one kind share their axis.
      sharing: panels
        .filter((each) => each.panel.kind === panel.kind)
        .map((each) => ({
          history: each.history,
          chosen: atOrBefore(each.panel.steps, steps[at]),
        })),
    };
    drawHistograms(canvas, { history, steps: panel.steps, chosen, ...drawing });
    caution.textContent = finiteOnly(figures);
    listFigures(list, figures);
    listPrecision(table, figures, scale);
  }
}

// Attaches the event handlers of the layer's controls.
function wireLayer() {
  byId("axis").onchange = byId("style").onchange = () => update();
  byId("slider").oninput = () => goToStep(shownLayer.steps[byId("slider").value] ?? view.step);
}

painters.push(drawLayer);
