// A winner beside those of other systems and GPU counts.

const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999"];
const brief = (value) => value?.toLocaleString("en", { maximumSignificantDigits: 3 }) ?? "";
const hoursOf = (decision) => decision.days && decision.days * 24 * decision.gpus;

// The winners of the same work, on the same number of GPUs where several systems have that.
function systemsOf(shown, decisions) {
  const alike = decisions.filter((each) => each.work && each.work === shown.work && each.batch === shown.batch);
  const hasSystems = (some) => new Set(some.map((each) => each.system)).size > 1;
  const peers = [alike.filter((each) => each.gpus === shown.gpus), alike].find(hasSystems);
  if (!peers) return [];
  const columns = [
    ["System", "", (each) => [each.system, " ", badge(each.source)]],
    ["GPUs", "n", (each) => String(each.gpus)],
    ["Layout", "minor", (each) => each.pair[0].layout],
    ["Tokens/s per GPU", "n", (each) => Math.round(each.rate).toLocaleString("en")],
    ["Ratio", "n", (each) => (each.rate / shown.rate).toFixed(2)],
    shown.days && ["Days", "n", (each) => brief(each.days)],
    shown.days && ["GPU-hours", "n minor", (each) => brief(hoursOf(each))],
    peers.some((each) => each.cost) && ["Cost", "n", (each) => brief(each.cost)],
  ].filter(Boolean);
  const mark = (each, node) => {
    node.dataset.decision = decisions.indexOf(each);
    return Object.assign(node, { tabIndex: 0 });
  };
  return [
    make("h2", "", "The systems side by side"),
    make("div", "scroll", tableOf(columns, peers.toSorted((a, b) => b.rate - a.rate), "listing", mark)),
    make("p", "note", `The ratio is of a GPU's speed to that of ${shown.system}.`, shown.days && ` Days and costs are for ${shown.tokens}.`),
  ];
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}

// The GPU count is on a logarithmic axis, and the value on one that starts at zero.
function chartOf(title, lines, valueOf) {
  const points = lines.flat();
  const counts = [...new Set(points.map((each) => each.gpus))].sort((a, b) => a - b);
  const highest = Math.max(...points.map(valueOf));
  const unit = 10 ** Math.floor(Math.log10(highest / 2));
  const gap = unit * [1, 2, 5].find((factor) => highest / (unit * factor) <= 5);
  const levels = Array.from({ length: Math.ceil(highest / gap) + 1 }, (_, index) => index * gap);
  const x = (gpus) => 85 + (370 * Math.log(gpus / counts[0])) / Math.log(counts.at(-1) / counts[0]);
  const y = (value) => 190 - (175 * value) / levels.at(-1);
  const label = (left, top, anchor, text) => shape("text", { x: left, y: top, "text-anchor": anchor, fill: "#555e66" }, text);
  const ticks = counts.filter((_, index) => index % Math.ceil(counts.length / 10) === 0);
  const svg = shape("svg", { viewBox: "0 0 480 228", role: "img", "aria-label": title },
    levels.flatMap((level) => [
      shape("line", { x1: 72, x2: 470, y1: y(level), y2: y(level), stroke: "#e2e6ea" }),
      label(67, y(level) + 4, "end", brief(level)),
    ]),
    ticks.map((gpus) => label(x(gpus), 207, "middle", gpus.toLocaleString("en"))),
    label(270, 224, "middle", "GPUs"),
    lines.flatMap((line, index) => [
      shape("polyline", { points: line.map((each) => [x(each.gpus), y(valueOf(each))]).join(" "), fill: "none", stroke: COLOURS[index], "stroke-width": 2 }),
      ...line.map((each) => shape("circle", { cx: x(each.gpus), cy: y(valueOf(each)), r: 4, fill: COLOURS[index] },
        shape("title", {}, `${titleOf(each)}: ${brief(valueOf(each))}`))),
    ]),
  );
  return make("div", "", make("h3", "", title), svg);
}

// A line for each system, batch and source, so that no line joins a prediction to a measurement.
function sizesOf(shown, decisions) {
  const alike = decisions.filter((each) => each.days && each.gpus && each.work === shown.work && each.tokens === shown.tokens);
  if (new Set(alike.map((each) => each.gpus)).size < 2) return [];
  const hasBatches = new Set(alike.map((each) => `${each.system} ${each.gpus}`)).size < alike.length;
  const lines = new Map();
  for (const each of alike.toSorted((a, b) => a.gpus - b.gpus)) {
    const name = [each.system, hasBatches && `batch ${each.batch}`, each.source].filter(Boolean).join(", ");
    lines.set(name, [...(lines.get(name) ?? []), each]);
  }
  const drawn = [...lines].slice(0, COLOURS.length);
  const legend = drawn.flatMap(([name], index) => {
    const swatch = make("i");
    swatch.style.background = COLOURS[index];
    return [make("span", "", swatch, name), " "];
  });
  const points = drawn.map(([, line]) => line);
  return [
    make("h2", "", `${shown.model} on ${shown.tokens}, by the number of GPUs`),
    make("div", "charts", chartOf("Days", points, (each) => each.days), chartOf("GPU-hours", points, hoursOf)),
    make("p", "note legend", legend),
  ];
}
