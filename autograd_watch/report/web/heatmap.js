// Draws the heat map of layers by steps. Only the rows in view are drawn, so any model is quick. A
// "map" is one of the stream's heat maps from content.py. An "incident" is the unthinned steps
// around a finding. A "row" is a node of the Tree in tree.js: a tensor, or a folded module whose
// `members` are its tensors.

const MAP_HEIGHT = 600;
const LEADS = 4; // How many layers are suggested as the first to look at.
const NO_COMMON_TENSOR = "The two runs have no tensor of the same name.";
const DOUBLE_CLICK = 500; // The longest that one takes, in milliseconds.

let shownMap = null; // What was last drawn.
let jumpTimer = null;
let activeRow = null; // The row that keys act on.

const chosenMap = () => view.stream.maps[byId("measure").selectedIndex];

// Returns the tree of a map's rows. `map.rows` is "names" for parameters, or "outputs".
function treeOf(map) {
  return remembered(
    view.stream,
    map.rows,
    () => new Tree(view.stream[map.rows], view.stream.separator),
  );
}

// Returns an incident that covers all the steps in view, if any. They can overlap, so the one that
// the reader chose last is preferred.
function incidentInView() {
  const [first, last] = view.range;
  const covering = view.stream.incidents.filter(
    (each) => each.first[0] <= first && last <= each.last.at(-1),
  );
  return covering.find(({ step }) => step === view.incidentStep) ?? covering[0];
}

// Returns whether a name in a finding, which can be a module's, covers this tensor or output.
const covers = (place, name) => name === place || name.startsWith(place + view.stream.separator);

// Returns the row that shows a layer's dead units. A finding names the layer, but the zeros are in
// the output of its activation, up to two rows later.
function deadRow(map, place) {
  const own = view.stream.outputs.indexOf(place);
  const near = own < 0 ? [] : [0, 1, 2].map((after) => own + after);
  return near.find((row) => rowOf(map, row).at(-1) >= 0.5);
}

// Returns, for each tensor of a map, the severity of the first finding that names it, if any.
function severities(map) {
  const isNamed = (finding, name, row) =>
    finding.where.some((place) =>
      map.key === "dead" && finding.code === "dead-units"
        ? deadRow(map, place) === row
        : covers(place, name),
    );
  return remembered(map, "severities", () =>
    view.stream[map.rows].map(
      (name, row) => view.findings.find((finding) => isNamed(finding, name, row))?.severity,
    ),
  );
}

// Fills the list of the stream's heat maps, and keeps the reader's choice if it is among them.
function buildMap() {
  const chosen = byId("measure").value;
  const measure = emptied("measure");
  view.stream.maps.forEach((map) => element("option", measure, map.label));
  if (view.stream.maps.some((map) => map.label === chosen)) measure.value = chosen;
  activeRow = null;
}

// Works out `shownMap` from the controls: its cells, rows, colour levels and size.
function prepareMap() {
  const map = chosenMap();
  const names = view.stream[map.rows];
  const against = byId("against");
  against.hidden = map.scale !== "log";
  against.options[1].disabled = !remembered(map, "has peers", () => peerGroups(names).length);
  if (against.selectedOptions[0].disabled) against.value = "nothing";
  const zoomed = isZoomed() || byId("span").selectedIndex > 0;
  const cells = (map.everyStep && zoomed && incidentInView()) || map;
  const query = byId("search").value.trim();
  const rows = query ? treeOf(map).find(query) : treeOf(map).rows();
  const tallest = Math.min(MAP_HEIGHT, Math.max(280, innerHeight - 90));
  const rowHeight = clamp(Math.floor(tallest / rows.length), 15, 22);
  const height = Math.min(rows.length * rowHeight, tallest);
  const levels = levelsOf(cells, names, map.scale, against.hidden ? "nothing" : against.value);
  shownMap = { map, names, cells, rows, rowHeight, height, query, ...levels };
  byId("rows").style.height = byId("rows-window").style.height = height + "px";
  byId("rows-length").style.height = rows.length * rowHeight + "px";
  byId("rows-window").style.width = byId("overview").clientWidth + "px";
  byId("no-rows").hidden = rows.length > 0;
  const why = view.data.changes ? NO_COMMON_TENSOR : "No layer is included.";
  byId("no-rows").textContent = query ? "No layer has that in its name." : why;
}

// Returns a function that gives the index of the cell at a pixel, or -1. Of the cells that share a
// pixel, it gives the one with the highest `claim`. A folded row has a stripe for each tensor.
function cellFinder(axis) {
  const { cells, rows, rowHeight, levels, centre } = shownMap;
  const columns = cells.first.length;
  // The first and last column under each pixel. A column extends until the next one begins.
  const spans = Array.from({ length: axis.width }, (_, x) => {
    const ends = [x + 0.01, x + 0.99].map(
      (place) => countUpTo(cells.first, axis.step(axis.left + place)) - 1,
    );
    return [Math.max(0, ends[0]), ends[1]];
  });
  return (x, y) => {
    const members = rows[Math.floor(y / rowHeight)]?.members ?? [];
    const [inside, lines] = [y % rowHeight, rowHeight - 1];
    if (inside === lines) return -1; // The gap between two rows.
    const first = Math.floor((inside * members.length) / lines);
    const end = Math.max(first + 1, Math.floor(((inside + 1) * members.length) / lines));
    let [best, highest] = [-1, -Infinity];
    for (let member = first; member < Math.min(end, members.length); member++) {
      for (let column = spans[x][0]; column <= spans[x][1]; column++) {
        const at = members[member] * columns + column;
        const strength = claim(levels[at], centre);
        if (strength > highest) [best, highest] = [at, strength];
      }
    }
    return best;
  };
}

const scrolled = () => Math.round(byId("rows").scrollTop);
// The painted cells, which are kept until something that affects them changes.
const picture = document.createElement("canvas");

// Draws the cells that are scrolled into view, the cursor and the rows' labels.
function drawCells() {
  const { levels, scale, height, rows } = shownMap;
  const axis = stepAxis();
  const { pen } = surface(byId("cells"));
  const [find, top] = [(shownMap.find = cellFinder(axis)), scrolled()];
  const key = [view.range, axis.width, top, height, isDark(), rows.length, shownMap.query].join();
  if (height && (picture.key !== key || picture.levels !== levels)) {
    paintLevels(picture, axis.width, height, palette(scale), (x, y) => levels[find(x, top + y)]);
    Object.assign(picture, { key, levels });
  }
  pen.imageSmoothingEnabled = false;
  if (height) pen.drawImage(picture, axis.left, 0);
  drawCursor(pen, axis, 0, height);
  drawLabels(pen, axis);
}

// Creates the label of each row in view, and outlines the active row.
function drawLabels(pen, axis) {
  const { map, names, rows, rowHeight, height, query } = shownMap;
  const labels = emptied("labels");
  const first = Math.floor(scrolled() / rowHeight);
  const [chosen, flags] = [names.indexOf(view.layer), severities(map)];
  if (!rows.includes(activeRow)) activeRow = rows.find((row) => row.members.includes(chosen));
  labels.style.top = first * rowHeight - scrolled() + "px";
  byId("rows").removeAttribute("aria-activedescendant");
  rows.slice(first, first + Math.ceil(height / rowHeight) + 1).forEach((row, at) => {
    const label = element("div", labels);
    label.style.height = rowHeight + "px";
    label.title = shownName(row.path);
    label.setAttribute("role", "treeitem");
    label.setAttribute("aria-label", label.title);
    label.setAttribute("aria-selected", row === activeRow);
    if (row.children) label.setAttribute("aria-expanded", false);
    if (row === activeRow) {
      byId("rows").setAttribute("aria-activedescendant", (label.id = "active-row"));
      pen.strokeStyle = colour("ink");
      pen.strokeRect(
        axis.left - 0.5,
        (first + at) * rowHeight - scrolled() - 0.5,
        axis.width + 1,
        rowHeight,
      );
    }
    element("span", label, row.children ? "▸" : "", "twist");
    const path = element("span", label, "", "path");
    const holder = treeOf(map).holder(row);
    const room = Math.round(gutter()) - 34; // Less the fold arrow and the finding's flag.
    const [holders, own] = labelOf(treeOf(map), row, holder, room);
    if (holders) {
      const parent = element("span", path, "", "parent");
      element("bdi", parent, holders);
      parent.title = "Fold " + holder.path;
      if (!query) parent.onclick = (event) => (event.stopPropagation(), fold(row));
    }
    element("span", path, shownName(own), "own");
    if (row.children) element("small", label, `(${whole(row.members.length)})`);
    const severity = Object.keys(SEVERITIES).find((each) =>
      row.members.some((m) => flags[m] === each),
    );
    if (severity) element("span", label, "!", "flag " + severity).title = "Named in a finding";
    label.onclick = () => (row.children ? unfold(row) : chooseLayer(row.path, { jump: true }));
  });
}

// Shows a folded module's contents.
function unfold(row) {
  row.open = true;
  activeRow = treeOf(shownMap.map).rows(row)[0];
  update();
}

// Folds the module that contains this row.
function fold(row) {
  const holder = treeOf(shownMap.map).holder(row);
  if (!holder || shownMap.query) return;
  holder.open = false;
  activeRow = holder;
  update();
  scrollToActiveRow();
}

function scrollToActiveRow() {
  const { rows, rowHeight, height } = shownMap;
  const top = rows.indexOf(activeRow) * rowHeight;
  if (top < 0 || (top >= scrolled() && top + rowHeight <= scrolled() + height)) return;
  byId("rows").scrollTop = top - height / 2;
  drawCells();
}

// Selects a layer, and applies any other `changes` to the view. `reveal` unfolds the heat map down
// to the layer, and `jump` scrolls its histograms into view.
function chooseLayer(layer, { reveal, jump, ...changes } = {}) {
  const tree = treeOf(chosenMap());
  if (reveal && tree.names.includes(layer)) {
    tree.reveal(tree.names.indexOf(layer));
    if (!tree.find(byId("search").value).some((leaf) => leaf.path === layer))
      byId("search").value = "";
  }
  activeRow = null;
  byId("lost").textContent = "";
  update({ layer, ...changes });
  scrollToActiveRow();
  if (jump) showLayer();
}

// Scrolls to the layer's histograms. Beside the heat map, they are moved no more than is needed to
// show those of the first kind, of which a comparison has one for each run.
function showLayer() {
  byId("layer").scrollTop = 0;
  if (getComputedStyle(byId("layer")).position !== "sticky") return byId("layer").scrollIntoView();
  const { panels } = shownLayer;
  const wanted = panels.filter(({ panel }) => panel.kind === panels[0].panel.kind);
  for (const { canvas } of wanted.reverse()) canvas.scrollIntoView({ block: "nearest" });
}

// Returns the cell under the pointer, or null.
function cellAt(x, y) {
  const axis = stepAxis();
  const { find, rowHeight, levels, centre } = shownMap;
  const line = Math.floor(y) + scrolled();
  const gap = line % rowHeight === rowHeight - 1;
  // Where a step is narrower than a pixel, the pointer need only be near a spike.
  const reach = view.range[1] - view.range[0] > axis.width ? [0, -1, 1, -2, 2] : [0];
  const at = reach
    .map((shift) =>
      find(clamp(Math.floor(x) + shift - axis.left, 0, axis.width - 1), Math.max(0, line - gap)),
    )
    .reduce((best, other) =>
      claim(levels[other], centre) > claim(levels[best], centre) ? other : best,
    );
  return at < 0 ? null : cellNumbered(at);
}

// Returns the tensor's name and the range of steps of the cell with this index.
function cellNumbered(at) {
  const { cells, names } = shownMap;
  const column = at % cells.first.length;
  const name = names[Math.floor(at / cells.first.length)];
  return { at, name, first: cells.first[column], last: cells.last[column] };
}

// Returns the chosen layer's cell at the chosen step, so that a keyboard can read a value too.
function chosenCell() {
  const { cells, names } = shownMap;
  const [row, column] = [names.indexOf(view.layer), countUpTo(cells.first, view.step) - 1];
  return row < 0 || column < 0 ? null : cellNumbered(row * cells.first.length + column);
}

// Returns a cell's tooltip: its layer, its steps, its value, and its ratio to any baseline.
function describeCell(cell) {
  if (!cell) return "";
  const { map, cells, levels, base } = shownMap;
  const value = cells.values[cell.at];
  const format =
    { share: (share) => percent(share, 2), ratio: times }[map.scale] ?? ((size) => number(size, 2));
  let text = value > 0 || levels[cell.at] >= 0 ? format(value) : STATE_NAMES[levels[cell.at]];
  if (base && usable(value / base[cell.at]))
    text += `, ${times(value / base[cell.at])} ${number(base[cell.at], 2)}`;
  const extreme =
    cell.last > cell.first ? (map.scale === "ratio" ? "furthest of " : "highest of ") : "";
  return `${shownName(cell.name)}\n${extreme}${stepsText(cell.first, cell.last)}\n${map.label}: ${text}`;
}

// Draws the colour ramp and the states in use, and writes the hint and the notes on thinning.
function drawMapLegend() {
  const { map, cells, scale, low, high, states, base } = shownMap;
  const [legend, paint] = [emptied("map-legend"), palette(scale)];
  const end = { share: percent, ratio: times }[scale] ?? ((size) => number(size, 2));
  const ends = element("span", legend);
  element("span", ends, (scale === "share" ? "" : "≤ ") + end(low));
  paintLevels(element("canvas", ends, "", "ramp"), 110, 11, paint, (x) => x / 109);
  element("span", ends, (scale === "share" ? "" : "≥ ") + end(high));
  for (const state of [...states].sort((a, b) => a - b)) {
    const item = element("span", legend);
    paintLevels(element("canvas", item), 14, 11, paint, () => state);
    element("span", item, STATE_NAMES[state]);
  }
  const comparisons = {
    peers:
      "Against the median, at that step, of the layers whose names differ only in their numbers.",
    usual: `Against each row's own median${cells === map ? "" : " before the incident"}.`,
  };
  byId("map-hint").textContent = base ? comparisons[byId("against").value] : map.hint;
  const widest = cells.first.reduce(
    (most, first, at) => Math.max(most, cells.last[at] - first + 1),
    1,
  );
  const kept = map.scale === "ratio" ? "furthest from 1" : "highest";
  byId("map-thinned").textContent = [
    widest > 1 ? `Thinned: a cell is the ${kept} of up to ${whole(widest)} steps.` : "",
    map.atSnapshots ? "Measured at snapshots; each is drawn until the next." : "",
    shownMap.rows.some((row) => row.children) ? "A folded row has a stripe for each tensor." : "",
  ]
    .join(" ")
    .trim();
}

// Lists the layers to look at first. In an incident those are the first to move, and otherwise they
// are those furthest from similar layers.
function drawLeads() {
  const { map, cells, names } = shownMap;
  const leads = emptied("leads");
  const moved = cells === map ? null : (cells.firstToMove ?? { rows: [] });
  const rows =
    moved?.rows.map(([row, ratio]) => [row, ratio === null ? "NaN or Inf" : times(ratio)]) ??
    (map.scale === "ratio" ? [] : oddRows(map, names, map.scale));
  if (!rows.length) return;
  if (rows.length > 1 && moved?.rows[0][1] === null) {
    // Several became NaN or Inf at once, so none of them can be singled out.
    const which = rows.length === names.length ? "All" : `${whole(rows.length)} of the`;
    const text = `${which} ${whole(names.length)} tensors became NaN or Inf together`;
    element("b", leads, `${text}, at step ${whole(moved.step)}.`);
    return;
  }
  element(
    "b",
    leads,
    moved ? `First to move, at step ${whole(moved.step)}:` : "Far from like layers:",
  );
  for (const [row, words] of rows.slice(0, LEADS)) {
    const button = element("button", leads, `${shownName(names[row])} ${words}`);
    button.onclick = () =>
      chooseLayer(names[row], { reveal: true, step: moved?.step ?? view.step });
  }
  if (rows.length > LEADS) element("small", leads, ` and ${whole(rows.length - LEADS)} more`);
}

function drawMap() {
  const before = shownMap?.levels;
  prepareMap();
  if (shownMap.levels !== before) drawLeads();
  drawMapLegend();
  byId("map-value").textContent = describeCell(chosenCell()).replaceAll("\n", " · ");
  const { pen } = surface(byId("map-axis"));
  drawStepLabels(pen, stepAxis(), 9);
  drawFindings(pen, stepAxis(), 25);
  drawCells();
}

// Handles the keys of any chart: left and right choose a step, and up and down choose a layer.
function chartKeys(event) {
  const { rows } = shownMap;
  const move = (by) => () => {
    activeRow = rows[clamp(rows.indexOf(activeRow) + by, 0, rows.length - 1)];
    update(activeRow && !activeRow.children ? { layer: activeRow.path } : {});
    scrollToActiveRow();
  };
  stepKeys(event);
  press(event, {
    ArrowUp: move(-1),
    ArrowDown: move(1),
    PageUp: move(-10),
    PageDown: move(10),
  });
}

// Handles the heat map's keys: those of any chart, Enter to open a row, and Backspace to fold it.
function mapKeys(event) {
  chartKeys(event);
  press(event, {
    Enter: () => activeRow && (activeRow.children ? unfold(activeRow) : byId("layer").focus()),
    Backspace: () => activeRow && fold(activeRow),
  });
}

// Attaches the event handlers of the heat map and its controls.
function wireMap() {
  byId("measure").onchange = byId("against").onchange = () => update();
  byId("search").oninput = () => {
    byId("rows").scrollTop = 0;
    update();
  };
  byId("search").onkeydown = (event) =>
    press(event, {
      Enter: () => {
        if (shownMap.query && shownMap.rows.length) chooseLayer(shownMap.rows[0].path);
        byId("rows").focus();
      },
    });
  byId("fold").onclick = () => update(treeOf(chosenMap()).foldLevel());
  byId("unfold").onclick = () => update(treeOf(chosenMap()).unfoldLevel());
  byId("rows").onscroll = drawCells;
  byId("rows").onkeydown = mapKeys;
  pointAt(byId("cells"), {
    describe: (x, y) => describeCell(cellAt(x, y)),
    choose: (x, y) => {
      const cell = cellAt(x, y);
      if (!cell) return;
      chooseLayer(cell.name, { step: clamp(stepAxis().step(x), cell.first, cell.last) });
      // Scrolling at once would take the map from under a second click.
      jumpTimer = setTimeout(showLayer, DOUBLE_CLICK);
    },
  });
  for (const kind of ["pointerdown", "dblclick", "keydown", "wheel"])
    addEventListener(kind, () => clearTimeout(jumpTimer), { capture: true, passive: true });
}

painters.push(drawMap);
