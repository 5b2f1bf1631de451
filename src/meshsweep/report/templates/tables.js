// Sorting and filtering the tables.

const FAILURES_SHOWN = 200;
const firstOrder = new WeakMap();

// Without a header, the rows go back to their first order.
function sortTable(table, header, sign) {
  const body = table.tBodies[0];
  if (!firstOrder.has(table)) firstOrder.set(table, Array.from(body.rows));
  for (const other of table.tHead.rows[0].cells) other.removeAttribute("aria-sort");
  header?.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const compare = header?.classList.contains("n")
    ? (a, b) => asNumber(a) - asNumber(b)
    : new Intl.Collator("en", { numeric: true }).compare;
  const keyed = firstOrder.get(table).map((row) => [header ? row.cells[header.cellIndex].textContent : "", row]);
  // Empty cells go last in both directions.
  keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * compare(a, b));
  body.replaceChildren();
  for (const [, row] of keyed) body.append(row);
}

function filterRuns(text, isChosen, constants) {
  const table = byId("all-runs");
  const textsOf = (row) => Array.from(row.cells, (cell) => cell.textContent.toLowerCase());
  const { tests, problems } = parseFilter(text, textsOf(table.tHead.rows[0]), constants);
  const passes = (cells) => tests.every((test) => test(cells));
  const rows = Array.from(table.tBodies[0].rows);
  for (const row of rows) row.hidden = !isChosen(row) || (tests.length > 0 && !passes(textsOf(row)));
  byId("shown").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} runs`;
  byId("not-understood").hidden = !problems.length;
  byId("not-understood").textContent = `Left out of the filter: ${problems.join(" ")}`;
}

function showFailures(data, isChosen) {
  const columns = [
    ["model", "", (run) => run.model],
    ["gpus", "n", (run) => String(run.gpus ?? "")],
    ["layout", "prose", (run) => run.layout],
    ["attempts", "n", (run) => run.facts.attempts],
    ["evidence", "prose", (run) => run.facts.evidence],
  ];
  document.querySelectorAll("#failures details").forEach((group, index) => {
    const all = data.failures[index];
    const runs = all.map((number) => data.runs[number]).filter(isChosen);
    const filled = columns.filter(([, , cell]) => runs.some(cell));
    group.lastElementChild.replaceChildren(tableOf(filled, runs.slice(0, FAILURES_SHOWN), "sortable", asOpening));
    const notes = [runs.length < all.length && `${runs.length} of this choice`, runs.length > FAILURES_SHOWN && `the first ${FAILURES_SHOWN} are listed`];
    group.querySelector("output").value = notes.some(Boolean) ? `(${notes.filter(Boolean).join("; ")})` : "";
  });
}
