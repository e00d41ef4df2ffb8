// The page's entry point. It shows the verdict and the findings, and handles the choice of a stream
// and of a range of steps. An "incident" is the unthinned steps around a finding. `view` and
// `update` are in plot.js.

const FINDINGS_AT_FIRST = 4;
const CHANGES_AT_FIRST = 4;
const SEVERITIES = { error: "Error", warning: "Warning", info: "Note" };

let showsAllFindings = false;
const explained = new Set(); // The codes whose explanations are unfolded.

// Returns the first tensor or output of a stream that a finding names, if any.
function layerOf(finding, stream = view.stream) {
  const { names, outputs, separator } = stream;
  for (const place of finding.where) {
    const found =
      names.find((name) => name === place || name.startsWith(place + separator)) ??
      outputs.find((name) => name === place);
    if (found !== undefined) return found;
  }
  return undefined;
}

const rangeOf = (incident) => [incident.first[0], incident.last.at(-1)];

// Sets the view to an incident's steps, against their usual values, or else to the whole run.
function showSteps(incident) {
  if (incident) byId("measure").selectedIndex = 0;
  byId("span").selectedIndex = 1 + view.stream.incidents.indexOf(incident);
  byId("against").value = incident ? "usual" : "nothing";
  view.incidentStep = incident?.step ?? null;
  view.range = incident ? rangeOf(incident) : wholeRun();
}

// Opens a finding's stream, at its step and layer.
function goToFinding(finding) {
  if (view.stream !== view.data.streams[finding.stream]) chooseStream(finding.stream);
  const { incidents } = view.stream;
  const own = incidents.find(({ code, step }) => code === finding.code && step === finding.step);
  showSteps(own ?? incidents.find((each) => each.first.includes(finding.step)));
  // A layer that is in no optimizer has no record, and its panel says so.
  const layer = layerOf(finding) ?? finding.where[0];
  const step = clamp(finding.step, ...wholeRun());
  if (layer !== undefined) {
    chooseLayer(layer, { step, reveal: true, jump: true });
    byId("layer").focus({ preventScroll: true });
  } else {
    update({ step });
    byId("curves").scrollIntoView();
  }
}

// Adds what a finding's code means, and an example, in a section that is folded at first.
function explain(finding, item) {
  const details = element("details", item);
  details.open = explained.has(finding.code);
  details.ontoggle = () => explained[details.open ? "add" : "delete"](finding.code);
  element("summary", details, "What this means");
  const text = element("p", details);
  finding.text.split("`").forEach((part, at) => element(at % 2 ? "code" : "span", text, part));
  if (finding.message.includes("The origin was"))
    element("p", details, "An observed origin was seen in the values. An inferred one is likely.");
  if (!finding.example) return;
  element("p", details, "An example of the mistake (-) and of its cure (+), not from this run:");
  const lines = element("pre", details);
  for (const line of finding.example.split("\n"))
    element("div", lines, line, { "-": "removed", "+": "added" }[line[0]]);
}

// Lists the findings as buttons. All but the first few are hidden until the reader asks.
function listFindings({ findings, streams }) {
  const list = emptied("findings");
  const items = findings.map((finding, at) => {
    const item = element("li", list, "", finding.severity);
    item.hidden = at >= FINDINGS_AT_FIRST && !showsAllFindings;
    const button = element("button", item);
    element("b", button, finding.title ?? `${SEVERITIES[finding.severity]}: ${finding.code}`);
    // A finding may name a module and its tensors too, and those count as one.
    const isInside = (name) => finding.where.some((other) => name.startsWith(other + "."));
    const count = finding.where.filter((name) => !isInside(name)).length;
    const others = count > 1 ? ` and ${whole(count - 1)} more` : "";
    const place = [
      streams.length > 1 && streams[finding.stream]?.name,
      finding.where.length && shownName(finding.where[0]) + others,
      finding.source,
      stepsText(finding.step, finding.step),
    ];
    button.disabled = finding.stream === null;
    element(
      "span",
      button,
      place.filter(Boolean).join(" · ") + (button.disabled ? "" : " →"),
      "place",
    );
    const opensWithName = finding.where.some((name) => finding.message.startsWith(name + " "));
    element("span", button, opensWithName ? finding.message : capital(finding.message), "message");
    element("span", button, finding.advice, "advice");
    if (finding.text) explain(finding, item);
    button.onclick = () => goToFinding(finding);
    return item;
  });
  byId("more").hidden = findings.length <= FINDINGS_AT_FIRST || showsAllFindings;
  byId("more").textContent = `Show ${whole(findings.length - FINDINGS_AT_FIRST)} more`;
  byId("more").onclick = () => {
    items.forEach((item) => (item.hidden = false));
    byId("more").hidden = showsAllFindings = true;
    items[FINDINGS_AT_FIRST].firstChild.focus();
  };
}

// Lists the run's warnings. One that marks steps of this stream is shown with their count.
function listNotices() {
  const caveats = (view.stream?.marks ?? []).filter((mark) => mark.kind === "caveat");
  const others = view.data.notices.filter((text) => !caveats.some((mark) => mark.reason === text));
  const texts = [
    ...caveats.map((mark) => [mark.label, mark.reason].filter(Boolean).join(": ")),
    ...others,
  ];
  const list = emptied("notices");
  texts.forEach((text) => element("li", list, capital(text)));
}

// Lists a comparison's differences in set-up. All but the first few are hidden at first.
function listChanges(most = CHANGES_AT_FIRST) {
  const changes = view.data.changes ?? [];
  const list = emptied("changes");
  changes.slice(0, most).forEach((text) => element("li", list, `Set-up: ${text}`));
  byId("more-changes").hidden = changes.length <= most;
  byId("more-changes").textContent = `Show all ${whole(changes.length)} differences in set-up`;
  byId("more-changes").onclick = () => listChanges(Infinity);
}

// Says which checks could not run, in a section that is folded at first.
function listChecksNotRun() {
  const { summary = "", lines = [] } = view.data.notRun ?? {};
  byId("not-run").hidden = !lines.length;
  byId("not-run-summary").textContent = summary;
  const list = emptied("not-run-lines");
  lines.forEach((text) => element("p", list, text));
}

// Lists the script's settings, in a section that is folded at first.
function listSettings() {
  const settings = view.data.settings ?? [];
  byId("settings").hidden = !settings.length;
  const list = emptied("setting-list");
  for (const [name, value] of settings) {
    element("dt", list, name);
    element("dd", list, value);
  }
}

// Writes the line that describes the chosen stream and its run.
function describeRun() {
  const { script, began, ending, status, title } = view.data;
  const run = [script !== title && script, began && dateText(began), ending ?? status];
  byId("about").textContent = [...view.stream.about, ...run].filter(Boolean).join(" · ");
}

// Shows a stream. With `keep`, the step, the zoom and the layer stay as they are, as far as this
// stream has them. Otherwise it opens at the first finding that names a layer.
function chooseStream(index, keep = false) {
  const was = keep && { ...view, zoomed: isZoomed() };
  const stream = view.data.streams[index];
  const findings = view.data.findings.filter((finding) => finding.stream === index);
  Object.assign(view, { stream, findings, range: [stream.first, stream.last] });
  byId("stream").selectedIndex = index;
  describeRun();
  const span = emptied("span");
  element("option", span, "Whole run");
  stream.incidents.forEach(({ step, code }) =>
    element("option", span, `Around step ${whole(step)}${code && ", " + code}`),
  );
  element("option", span).hidden = true;
  if (!keep) byId("against").value = "nothing";
  listNotices();
  buildCurves();
  buildMap();
  const named = findings.find((finding) => layerOf(finding) !== undefined);
  let layer = named ? layerOf(named) : (stream.names[0] ?? null);
  if (was && [...stream.names, ...stream.outputs].includes(was.layer)) layer = was.layer;
  if (was.zoomed) {
    const [first, last] = was.range;
    view.range = rangeAbout((first + last) / 2, last - first);
  }
  chooseLayer(layer, { step: clamp(was.step ?? named?.step ?? stream.last, ...wholeRun()) });
}

// Updates the bar at the top. Its list of ranges selects the range in view if it has that range,
// and otherwise its last entry is rewritten to give the steps.
function drawBar() {
  const span = byId("span");
  const ranges = [wholeRun(), ...view.stream.incidents.map(rangeOf)].map(String);
  if (ranges[span.selectedIndex] !== String(view.range)) {
    span.lastChild.textContent = capital(stepsText(...view.range));
    span.selectedIndex = [...ranges, String(view.range)].indexOf(String(view.range));
  }
  byId("cursor").textContent = stepsText(view.step, view.step);
  // In a narrow window the bar has several lines, and what is scrolled to must be below them all.
  document.body.style.setProperty("--bar-height", `${byId("bar").offsetHeight}px`);
}

// Stores a setting if `value` is given, and returns the setting. MLflow's frame allows no storage,
// and then `value` is only passed back.
function stored(name, value) {
  try {
    if (value !== undefined) localStorage.setItem("autograd_watch." + name, value);
    return localStorage.getItem("autograd_watch." + name);
  } catch {
    return value ?? null;
  }
}

function setTheme(dark) {
  document.documentElement.classList.toggle("dark", dark);
  if (view.stream) update();
}

// Shows newer data of the same run, keeping the reader's place and the unfolded modules. `earlier`
// is the stream that was shown before.
function carryOn(earlier) {
  const index = view.data.streams.findIndex(({ name }) => name === earlier.name);
  const stream = view.data.streams[Math.max(0, index)];
  for (const rows of ["names", "outputs"]) {
    if (String(stream[rows]) === String(earlier[rows]) && earlier.known?.[rows])
      remembered(stream, rows, () => earlier.known[rows]);
  }
  stream.charts.forEach((chart) => {
    chart.log = earlier.charts.find(({ key }) => key === chart.key)?.log;
  });
  if (view.step === earlier.last) view.step = stream.last;
  const [top, focused] = [scrolled(), document.activeElement.closest(".chart")?.dataset.key];
  chooseStream(Math.max(0, index), true);
  byId("rows").scrollTop = top;
  curveFigures.find(({ chart }) => chart.key === focused)?.canvas.focus({ preventScroll: true });
}

// Shows the data, when the page loads and after each live update.
function present(data) {
  const earlier = view.data?.began === data.began ? view.stream : null; // Or it is another run.
  view.data = data;
  document.title = [data.verdict, data.title].filter(Boolean).join(" · ");
  byId("verdict").textContent = data.verdict;
  byId("verdict").className = data.health;
  byId("title").textContent = data.title;
  listFindings(data);
  listChanges();
  listChecksNotRun();
  listSettings();
  showAge();
  if (!data.streams.length) {
    byId("about").textContent = "No steps have been recorded.";
    listNotices();
    return;
  }
  byId("bar").hidden = document.querySelector("main").hidden = false;
  const list = emptied("stream");
  data.streams.forEach(({ name }) => element("option", list, name));
  list.hidden = data.streams.length < 2;
  if (earlier && hasMoved) return carryOn(earlier);
  // A note on a side stream, such as a temperature's, is no reason to open there.
  const worst = data.findings.find((each) => each.stream !== null && each.severity !== "info");
  chooseStream(worst?.stream ?? data.main ?? data.findings[0]?.stream ?? 0);
  followAddress();
}

// Attaches all the page's event handlers.
function wire() {
  byId("stream").onchange = () => chooseStream(byId("stream").selectedIndex, true);
  byId("span").onchange = () => {
    const incident = view.stream.incidents[byId("span").selectedIndex - 1];
    showSteps(incident);
    update({ step: incident?.step ?? view.step });
  };
  byId("theme").onclick = () => setTheme(stored("theme", isDark() ? "light" : "dark") === "dark");
  for (const button of byId("jumps").children)
    button.onclick = () => byId(button.dataset.to).scrollIntoView();
  document.onkeydown = (event) => {
    if (!view.stream || event.target.matches("input[type=search], #link")) return;
    press(event, { "/": () => byId("search").focus() });
    if (event.target === byId("layer")) chartKeys(event); // As after a click on a finding.
    if (!event.target.matches("input, select")) stepKeys(event, false);
  };
  wireMap();
  wireLayer();
  wirePlace();
  wireLive();
  painters.unshift(drawBar);
  // Not `onresize`: a scroll bar that appears changes the width too.
  let width = null;
  new ResizeObserver(() => {
    if (view.stream && width !== byId("overview").clientWidth)
      requestAnimationFrame(() => update());
    width = byId("overview").clientWidth;
  }).observe(byId("overview"));
}

const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const followScheme = () =>
  setTheme(stored("theme") ? stored("theme") === "dark" : darkScheme.matches);
darkScheme.onchange = followScheme;
followScheme();

unpack(byId("data").textContent)
  .then((data) => {
    wire();
    present(data);
  })
  .catch((error) => {
    byId("verdict").textContent = "This report could not be drawn: " + error;
    throw error;
  });
