// The terms of the filter: words, and comparisons such as tp=2,4 or mfu >= 30%.

const OTHER_NAMES = {
  mbs: "micro_batch_size", mbz: "micro_batch_size", micro_batch: "micro_batch_size", zero: "zero_stage",
  acc: "batch_accumulation_per_replica", bapr: "batch_accumulation_per_replica", batch: "global_batch_size",
  gpu: "gpus", speed: "tok/s/gpu", "tok/s": "tok/s/gpu", memory: "peak_memory_gib", time: "step_time_s", seq: "seq_len",
};
const RELATIONS = {
  "<": (a, b) => a < b, "<=": (a, b) => a <= b, "≤": (a, b) => a <= b,
  ">": (a, b) => a > b, ">=": (a, b) => a >= b, "≥": (a, b) => a >= b,
};
// A comma ends a value where another comparison follows it.
const TERM = /([\w/]+)\s*([<>!=]=|<>|[<>=≤≥≠])\s*("[^"]*"|(?:(?!,[\w/]+\s*[<>=!≤≥≠])[^\s;&])*(?:\s%)?)|"([^"]*)"|[^\s,;&]+/g;

function asNumber(text) {
  const [, digits, suffix] = text.replace(/,(?=\d{3}(?!\d))/g, "").match(/^([-+]?[\d.]+(?:e[-+]?\d+)?)\s?(%|k|)$/) ?? [];
  return Number(digits) * (suffix === "k" ? 1000 : 1);
}

// A value also matches a whole part of a name, as 8b does playbook-8b and not playbook-80b.
function isEqual(cell, value) {
  if (cell === value || !cell) return cell === value;
  if (!Number.isNaN(asNumber(cell))) return asNumber(cell) === asNumber(value);
  const escaped = value.replace(/[^a-z0-9]/g, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
  return new RegExp(`(^|[^a-z0-9.])${escaped}($|[^a-z0-9.])`).test(cell);
}

// A run without a result is compared by its prediction.
function readerOf(name, columns, constants) {
  const own = (column) => {
    const index = columns.indexOf(column);
    return index >= 0 ? (cells) => cells[index] : Object.hasOwn(constants, column) && (() => constants[column].toLowerCase());
  };
  const [measured, predicted, status] = [name, `predicted_${name.replace("peak_", "")}`, "status"].map(own);
  const hasResult = (cells) => status && /completed|oom|fail|timeout/.test(status(cells));
  if (!measured && !predicted) return null;
  return (cells) => (measured && measured(cells)) || (predicted && !hasResult(cells) && predicted(cells)) || "";
}

// Gives a test of a row's cells, or a sentence on why the term is not understood.
function testFor([term, given, relation, quoted, phrase], columns, constants) {
  if (!relation) {
    if (/[<>=≤≥≠]|^(or|not|\|\|)$/.test(term) && phrase === undefined) return `${term} is not understood.`;
    return (cells) => cells.some((cell) => cell.includes(phrase ?? term));
  }
  const read = readerOf(Object.hasOwn(OTHER_NAMES, given) ? OTHER_NAMES[given] : given, columns, constants);
  const value = quoted.replace(/^"|"$|,$/g, "");
  if (!read) return `${given} is no column; the columns are ${columns.join(", ")}.`;
  if (!value) return `${term} lacks a value.`;
  if (relation in RELATIONS) {
    if (Number.isNaN(asNumber(value))) return `${value} is no number.`;
    return (cells) => RELATIONS[relation](asNumber(read(cells)), asNumber(value));
  }
  const matches = (cells) => [value, ...value.split(",")].some((each) => isEqual(read(cells), each));
  return /[!<≠]/.test(relation) ? (cells) => !matches(cells) : matches;
}

function parseFilter(text, columns, constants) {
  const terms = [...text.toLowerCase().matchAll(TERM)].filter(([term]) => term !== "and");
  const found = terms.map((term) => testFor(term, columns, constants));
  return { tests: found.filter((each) => each.call), problems: found.filter((each) => !each.call) };
}
