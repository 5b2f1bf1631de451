"use strict";
// Drawing a decision, its map and a run. A table's text only ever becomes a text node.

const byId = (id) => document.getElementById(id);

async function readData() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter(Boolean));
  return node;
}

function opening(number, node) {
  node.dataset.run = number;
  return node;
}

const badge = (source) => make("span", source === "measured" ? "badge plain" : "badge", source);
const total = (terms) => Object.values(terms ?? {}).reduce((sum, value) => sum + value, 0);
const TIME_UNITS = [[1, "seconds"], [1e-3, "ms"]];
const MEMORY_UNITS = [[1, "GiB"], [1 / 1024, "MiB"]];

// One unit and one number of decimals for a whole table, so that its figures line up.
function formatFor(largest, units) {
  const [size, unit] = units.find(([size]) => largest >= size) ?? units.at(-1);
  const digits = largest / size >= 100 ? 0 : largest / size >= 10 ? 1 : 2;
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return [(value) => (value / size).toLocaleString("en", options), unit];
}

// A row for each term and a column for each run. Each of `sums` is a label and a value for each run.
function termTable(title, source, terms, meanings, sums, units, names, labels = {}) {
  const largest = Math.max(...terms.map(total)) || Math.max(...sums.flatMap(([, values]) => values.map((v) => v ?? 0)));
  const [format, unit] = formatFor(largest, units);
  const longest = Math.max(...terms.flatMap((each) => Object.values(each ?? {}).map(Math.abs)));
  const shown = Object.keys(meanings).filter((name) => terms.some((each) => each?.[name]));
  const gap = (name) => (terms.length > 1 && terms.every(Boolean) ? (terms[1][name] ?? 0) - (terms[0][name] ?? 0) : 0);
  const widest = Math.max(...shown.map((name) => Math.abs(gap(name))));
  const rows = shown.map((name) => {
    const label = make("th", "", labels[name] ?? name.replaceAll("_", " "));
    label.title = meanings[name];
    const cells = terms.flatMap((each, side) => {
      const bar = make("div", `bar side-${side}${each?.[name] < 0 ? " negative" : ""}`);
      bar.style.width = `${(100 * Math.abs(each?.[name] ?? 0)) / longest}%`;
      return [make("td", "n", each && format(each[name] ?? 0)), make("td", "track", bar)];
    });
    return make("tr", widest && Math.abs(gap(name)) === widest ? "widest" : "", label, cells);
  });
  const known = sums.filter(([, values]) => values.some(Boolean));
  const footer = known.map(([label, values, notes]) =>
    make("tr", "", make("th", "", label), values.flatMap((value, side) => [
      make("td", "n", value && format(value)),
      make("td", "note", value && notes?.[side]),
    ])),
  );
  const heads = names.map((name, side) => Object.assign(make("th", `key side-${side}`, name), { colSpan: 2 }));
  return make("div", "breakdown",
    make("h3", "", `${title}, in ${unit} `, shown.length > 0 && badge(source)),
    make("table", "", names.length > 1 && make("thead", "", make("tr", "", make("th"), heads)),
      make("tbody", "", rows), make("tfoot", "", footer)),
  );
}

function timeTable(runs, names, meanings) {
  const each = (key) => runs.map((run) => run[key]);
  const real = ["step as run", each("step"), each("source")];
  if (runs[0].time) {
    const sums = [["predicted step", each("time").map(total)], real];
    return termTable("Time of a step", "predicted", each("time"), meanings.time, sums, TIME_UNITS, names, meanings.labels);
  }
  const phases = Object.fromEntries(["forward", "backward", "optimizer"].map((name) => [name, "in a profiled step"]));
  const table = termTable("Time of a step", `profiled, ${runs[0].source}`, each("phases"), phases, [real], TIME_UNITS, names);
  table.append(make("p", "note", runs[0].whyNoTime));
  return table;
}

function memoryTable(runs, names, meanings) {
  const each = (key) => runs.map((run) => run[key]);
  const sums = [
    ["predicted tensors", each("memory").map(total)],
    ["peak as run", each("peak"), each("source")],
    ["overhead on top", each("overhead"), runs.map(() => "predicted")],
    ["the device has", each("capacity")],
  ];
  return termTable("Memory of the fullest GPU", "predicted", each("memory"), meanings.memory, sums, MEMORY_UNITS, names);
}

function breakdownsOf(runs, meanings, names = ["Winner", "Runner-up"].slice(0, runs.length)) {
  const hasMemory = runs.some((run) => run.memory || run.peak);
  return make("div", "breakdowns", timeTable(runs, names, meanings), hasMemory && memoryTable(runs, names, meanings));
}

const gpusOf = (count) => (count ? `${count.toLocaleString("en")} GPU${count > 1 ? "s" : ""}` : "an unknown number of GPUs");
const titleOf = (decision) => `${decision.title}, ${gpusOf(decision.gpus)}`;

function decisionOf(decision, { meanings, runs }) {
  const heading = make("p", "eyebrow", `The fastest layout for ${titleOf(decision)}`);
  const why = make("p", "why", decision.why.join(" "));
  if (!decision.pair) return [heading, why];
  const [best, rival] = decision.pair;
  const link = (run, text) => opening(run.number, make("button", "link", text));
  const tiles = decision.tiles.map(([label, value, note]) =>
    make("div", "tile", make("span", "note", label), make("b", "", value), make("span", "note", note)),
  );
  return [
    heading,
    make("h2", "winner", best.layout, " ", badge(best.source), " ", link(best, "Evidence and export")),
    make("div", "tiles", tiles),
    rival && make("p", "rival", "Runner-up: ", link(rival, rival.layout), " ", rival.source !== best.source && badge(rival.source)),
    why,
    ...decision.cautions.map((text) => make("p", "warning", text)),
    breakdownsOf(decision.pair, meanings),
    timelineOf(runs[best.number]),
  ].filter(Boolean);
}

function squareOf(square) {
  if (!square) return make("td");
  const share = square.share && make("span", "", ` ${Math.floor(100 * square.share + 1e-9)}%`);
  const notes = square.notes.map((note) => make("small", "", note));
  const button = make("button", square.kind, make("span", "", make("b", "", square.text), share), notes);
  if (square.share) {
    // The top of the range gets most of the shades, since that is where a choice is made.
    const strength = Math.min(1, square.share) ** 3;
    button.style.background = `color-mix(in srgb, #4ea8de ${Math.round(6 + 84 * strength)}%, white)`;
  }
  button.dataset.square = `${square.tp}x${square.pp}`;
  return make("td", "", button);
}

function mapOf(decision) {
  const values = (axis) => [...new Set(decision.map.map((square) => square[axis]))].sort((a, b) => a - b);
  const at = (tp, pp) => decision.map.find((square) => square.tp === tp && square.pp === pp);
  const table = make("table", "map",
    make("caption", "", titleOf(decision), " ", decision.pair && badge(decision.source)),
    make("tr", "", make("th"), values("tp").map((tp) => make("th", "", `tp ${tp}`))),
    values("pp").map((pp) => make("tr", "", make("th", "", `pp ${pp}`), values("tp").map((tp) => squareOf(at(tp, pp))))),
  );
  const best = decision.pair && decision.map.find((square) => square.runs.includes(decision.pair[0].number));
  if (best) table.querySelector(`[data-square="${best.tp}x${best.pp}"]`).classList.add("best");
  return table;
}

// `columns` has a heading, a class and a function of a row for each column.
function tableOf(columns, rows, className, mark = (row, node) => node) {
  const heads = columns.map(([name, kind]) => make("th", kind, className === "sortable" ? make("button", "", name) : name));
  const lineOf = (row) => mark(row, make("tr", "", columns.map(([, kind, cell]) => make("td", kind, cell(row)))));
  return make("table", className, make("thead", "", make("tr", "", heads)), make("tbody", "", rows.map(lineOf)));
}

const asOpening = (run, node) => Object.assign(opening(run.number, node), { tabIndex: 0 });

function squareRunsOf(decision, square, data) {
  const speed = ({ facts, outcome }) =>
    facts["tok/s/gpu"] ?? (!outcome && facts["predicted_tok/s/gpu"] ? `${facts["predicted_tok/s/gpu"]}, predicted` : "");
  const columns = [
    ["Layout", "", (run) => run.layout],
    ["Tokens/s per GPU", "n", speed],
    ["What happened", "", (run) => run.outcome ?? run.facts.status ?? "not run"],
  ];
  return [
    make("p", "eyebrow", titleOf(decision)),
    make("h2", "winner", `All runs at tp ${square.tp} and pp ${square.pp}`),
    tableOf(columns, square.runs.map((number) => data.runs[number]), "listing", asOpening),
  ];
}

function runOf(run, data) {
  const facts = Object.entries(run.facts).map(([name, value]) =>
    make("div", value.length > 28 ? "wide" : "", make("dt", "", name), make("dd", "", value)),
  );
  const place = data.hasTable ? "Run this in the folder of this page." : "Save the table as runs.csv, and run this beside it.";
  const lacksSystem = !run.facts.system && !run.command?.includes(" --system ") ? " If it asks, add --system with your cluster." : "";
  const other = run.command?.includes(" --trainer ") ? " The built-in trainer only benchmarks, so this names another." : "";
  return [
    make("p", "eyebrow", `${run.model}, ${gpusOf(run.gpus)}`),
    run.outcome && make("p", "warning outcome", run.outcome),
    make("h2", "winner", run.layout, " ", badge(run.source)),
    breakdownsOf([run], data.meanings),
    timelineOf(run),
    (run.command || !run.outcome) && make("h3", "", "Export"),
    run.command && make("pre", "", run.command),
    run.command ? make("p", "note", place + other + lacksSystem) : !run.outcome && make("p", "note", "The table does not give this run's shape and layout."),
    make("h3", "", "Evidence"),
    make("dl", "", facts),
  ].filter(Boolean);
}
