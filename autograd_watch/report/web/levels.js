// Turns a heat map's values into colour levels, and finds the layers that stand out. `cells.values`
// has a row for each tensor and a column for each entry of `cells.first`, which is the column's
// first step. Negative values mark absent ones. An incident, the steps around a finding, also has
// the finding's `step`.

const RATIO_DECADES = 1.5; // The ramp for ratios spans this many powers of ten on each side of 1.
const FEWEST_PEERS = 3;
const ODD_RATIO = 5; // A layer stands out if it is this many times above or below its peers.

// Returns whether a value can be placed on a log scale.
const usable = (value) => value > 0 && value < Infinity;
const rowOf = (cells, row) =>
  cells.values.subarray(row * cells.first.length, (row + 1) * cells.first.length);

// Returns the groups of rows that are peers: their names differ only in their numbers.
function peerGroups(names) {
  const groups = new Map();
  names.forEach((name, row) => {
    const key = name.replace(/\d+/g, "0");
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(row);
  });
  return [...groups.values()].filter((rows) => rows.length >= FEWEST_PEERS);
}

// Returns, for each cell, the median of its peers at that step. `counts` says which values to use.
function peerMedians(cells, names, counts = usable) {
  const columns = cells.first.length;
  const medians = new Float64Array(cells.values.length).fill(NaN);
  for (const rows of peerGroups(names)) {
    for (let column = 0; column < columns; column++) {
      const median = quantile(
        rows.map((row) => cells.values[row * columns + column]).filter(counts),
        0.5,
      );
      for (const row of rows) medians[row * columns + column] = median;
    }
  }
  return medians;
}

// Returns, for each cell, its row's median. In an incident, only the steps before the finding
// count.
function ownMedians(cells, names) {
  const columns = cells.first.length;
  const calm = countUpTo(cells.first, (cells.step ?? Infinity) - 1) || 1;
  const medians = new Float64Array(cells.values.length);
  names.forEach((_, row) => {
    const median = quantile(rowOf(cells, row).subarray(0, calm).filter(usable), 0.5);
    medians.fill(median, row * columns, (row + 1) * columns);
  });
  return medians;
}

// Returns the result of `make()`, which is computed once and cached on the object under `key`.
function remembered(cells, key, make) {
  cells.known ??= {};
  return (cells.known[key] ??= make());
}

// Returns what each cell is divided by, or null. `against` is "nothing", "peers" or "usual".
function baseline(cells, names, against) {
  if (against === "nothing") return null;
  return remembered(cells, against, () =>
    (against === "peers" ? peerMedians : ownMedians)(cells, names),
  );
}

// Returns each cell's colour level, with what the legend needs: `low` and `high` are the values at
// the ends of the ramp, `centre` is the level of an ordinary cell, and `states` are the special
// states that occur.
function levelsOf(cells, names, ownScale, against) {
  return remembered(cells, "levels " + against, () => {
    const base = baseline(cells, names, against);
    const scale = base ? "ratio" : ownScale;
    const stride = 1 + 2 * Math.floor(cells.values.length / 40000);
    const sample = cells.values.filter((value, at) => at % stride === 0 && usable(value));
    let [low, high] = scale === "share" ? [0, 1] : [10 ** -RATIO_DECADES, 10 ** RATIO_DECADES];
    if (scale === "log" && sample.length) [low, high] = logRange(sample, cells.values);
    const [bottom, span] = [Math.log10(low), Math.log10(high) - Math.log10(low)];
    const place = (value) =>
      clamp(scale === "share" ? value : (Math.log10(value) - bottom) / span, 0, 1);
    const levels = new Float32Array(cells.values.length);
    const states = new Set();
    cells.values.forEach((value, at) => {
      const shown = base ? value / base[at] : value;
      if (Number.isNaN(value)) levels[at] = STATE.nan;
      else if (value === OVERFLOW) levels[at] = STATE.overflow;
      else if (value === NO_GRADIENT) levels[at] = STATE.noGradient;
      else if (value === 0 && ownScale === "log") levels[at] = STATE.zero;
      else levels[at] = shown >= 0 ? place(shown) : STATE.missing;
      if (levels[at] < 0) states.add(levels[at]);
    });
    const centre = { ratio: 0.5, share: 0 }[scale] ?? place(quantile(sample, 0.5) || 1);
    return { levels, base, scale, low, high, centre, states };
  });
}

// Returns the values at the ends of a log ramp. Outliers would take up the whole ramp, so gradients
// that are only rounding errors are left below it. Spikes get a little room at the top, so that
// they are brighter than any ordinary cell.
function logRange(sample, values) {
  const [lower, upper] = [quantile(sample, 0.25), quantile(sample, 0.75)];
  const fence = Math.max(30, (upper / lower) ** 1.5);
  const kept = sample.filter((value) => value >= lower / fence && value <= upper * fence * 10);
  const top = quantile(kept, 0.999);
  const high = values.some((value) => value > 3 * top) ? 3 * top : top;
  return [Math.min(quantile(kept, 0.01), top / 10), high];
}

// Where cells share a pixel, the one with the highest claim is drawn. A level's claim is its
// distance from `centre`. A state's claim is listed here, in the order of STATE in colours.js.
const CLAIMS = [0, -2, -1, 0.3, 2, 3]; // The index is the state, negated.
const claim = (level, centre) => (level < 0 ? CLAIMS[-level] : Math.abs(level - centre));

// Returns the rows that were far from their peers over the last third of the steps, the furthest
// first. Each is [row, its distance in words].
function oddRows(cells, names, scale) {
  return remembered(cells, "odd", () => {
    const share = scale === "share";
    const medians = share
      ? peerMedians(cells, names, (value) => value >= 0)
      : baseline(cells, names, "peers");
    const columns = cells.first.length;
    const from = Math.min(
      columns - 1,
      countUpTo(cells.first, (cells.first[0] + 2 * cells.last[columns - 1]) / 3),
    );
    const scored = names.map((_, row) => {
      const gaps = [];
      for (let at = row * columns + from; at < (row + 1) * columns; at++) {
        const [value, median] = [cells.values[at], medians[at]];
        if (value >= 0 && median >= 0)
          gaps.push(share ? value - median : Math.log10(value / median));
      }
      return [row, quantile(gaps, 0.5)];
    });
    const odd = scored.filter(([, gap]) => Math.abs(gap) >= (share ? 0.3 : Math.log10(ODD_RATIO)));
    odd.sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]) || 0);
    const words = (gap) =>
      share ? `${gap > 0 ? "+" : ""}${Math.round(100 * gap)} points` : times(10 ** gap);
    return odd.map(([row, gap]) => [row, words(gap)]);
  });
}

const times = (ratio) => number(ratio, 2) + "×";
