// The view lives in the address, so that a reload, a link and Back all give the same page.

const VIEW = ["model", "gpus", "case", "filter", "sort", "square", "run"];

function readView() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(VIEW.map((name) => [name, given.get(name) ?? ""]));
}

function start(data) {
  const [model, gpus, choice, dialog] = ["model", "gpus", "case", "run"].map(byId);
  const hasModel = (item) => !model?.value || item.model === model.value;
  const isChosen = (item) => hasModel(item) && (!gpus?.value || item.gpus === Number(gpus.value));
  const isRowChosen = (row) => isChosen(data.runs[row.dataset.run] ?? data.decisions[row.dataset.decision]);
  let shown = {};

  function go(changes, replaces = false) {
    const hash = `#${new URLSearchParams(Object.entries({ ...readView(), ...changes }).filter(([, value]) => value))}`;
    if (hash !== (location.hash || "#")) history[replaces ? "replaceState" : "pushState"](null, "", hash);
    show();
  }

  // Only what has an answer is offered, so no choice leaves the page empty.
  function offerChoices(view) {
    model.value = data.decisions.some((each) => each.model === view.model) ? view.model : "";
    const counts = [...new Set(data.decisions.filter(hasModel).map((each) => each.gpus))].filter(Boolean).sort((a, b) => a - b);
    gpus.replaceChildren(new Option("All", ""), ...counts.map((each) => new Option(each, each)));
    gpus.value = counts.includes(Number(view.gpus)) ? view.gpus : "";
    const cases = [...data.decisions.entries()].filter(([, each]) => isChosen(each));
    choice.replaceChildren();
    for (const [index, each] of cases) choice.append(new Option(titleOf(each), index));
    const having = (count) => cases.find(([, each]) => each.pair?.length === count);
    choice.value = (cases.find(([, each]) => titleOf(each) === view.case) ?? having(2) ?? having(1) ?? cases[0])[0];
    byId("case-label").hidden = cases.length < 2;
  }

  function showDecision() {
    const decision = data.decisions[choice.value];
    byId("decision").replaceChildren(...decisionOf(decision, data));
    byId("map").replaceChildren(mapOf(decision));
    byId("systems").replaceChildren(...systemsOf(decision, data.decisions));
    byId("sizes").replaceChildren(...sizesOf(decision, data.decisions));
    for (const row of document.querySelectorAll("table:not(#all-runs, .listing) tr:is([data-run], [data-decision])")) {
      row.hidden = !isRowChosen(row);
    }
    for (const row of document.querySelectorAll("tr[data-decision]")) {
      row.classList.toggle("current", row.dataset.decision === choice.value);
    }
  }

  function showFigures() {
    const figures = [...document.querySelectorAll("#why figure")];
    const name = figures.some((figure) => figure.dataset.model) ? model.value : "";
    for (const figure of figures) figure.hidden = (figure.dataset.model ?? "") !== name && figure.id !== "network";
    const hasOthers = !name && model.options.length > 2;
    const why = model.value ? "since the table is too large for figures of each" : "until you choose one above";
    byId("figures-note")?.replaceChildren(hasOthers ? `These show all models, ${why}.` : "");
  }

  function showDialog(view) {
    const decision = data.decisions[choice?.value];
    const square = decision?.map.find(({ tp, pp }) => `${tp}x${pp}` === view.square);
    const run = /^\d+$/.test(view.run) && data.runs[view.run - 1];
    if (!run && !square) return dialog.close();
    dialog.lastElementChild.replaceChildren(...(run ? runOf(run, data) : squareRunsOf(decision, square, data)));
    if (!dialog.open) dialog.showModal();
  }

  function show() {
    const view = readView();
    const differs = (...names) => names.some((name) => view[name] !== shown[name]);
    if (model && differs("model", "gpus", "case")) {
      offerChoices(view);
      showFailures(data, isChosen);
      showDecision();
      showFigures();
    }
    if (byId("all-runs") && differs("sort") && (view.sort || shown.sort)) {
      const header = [...byId("all-runs").tHead.rows[0].cells].find((cell) => cell.textContent === view.sort.replace(/^-/, ""));
      sortTable(byId("all-runs"), header, view.sort.startsWith("-") ? -1 : 1);
    }
    if (byId("all-runs") && differs("model", "gpus", "filter")) {
      if (byId("filter").value !== view.filter) byId("filter").value = view.filter;
      filterRuns(view.filter, isRowChosen, data.constants);
    }
    if (differs("run", "square")) showDialog(view);
    shown = view;
  }

  function sortBy(header) {
    const table = header.closest("table");
    const isAscending = header.getAttribute("aria-sort") === "ascending";
    if (table.id === "all-runs") go({ sort: (isAscending ? "-" : "") + header.textContent });
    else sortTable(table, header, isAscending ? -1 : 1);
  }

  function open(target) {
    const { run, decision, square } = target.closest("[data-run], [data-decision], [data-square]")?.dataset ?? {};
    if (run) go({ run: String(Number(run) + 1) });
    else if (square) go({ square });
    else if (decision) {
      const chosen = data.decisions[decision];
      go({ case: titleOf(chosen), ...(!isChosen(chosen) && { model: model.value && chosen.model, gpus: "" }) });
      byId("answer").scrollIntoView();
    }
  }

  document.addEventListener("click", (event) => {
    const { target } = event;
    if (target === dialog) target.close();
    else if (target.matches("nav a")) {
      // Following the link would put the section's name in place of the view.
      event.preventDefault();
      byId(target.hash.slice(1)).scrollIntoView();
    } else if (target.closest(".sortable th")) sortBy(target.closest("th"));
    // Dragging over a cell is for copying its text.
    else if (target.closest("button") || getSelection().isCollapsed) open(target);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !event.target.matches("tr")) return;
    // The same key would otherwise press the button that closes the run.
    event.preventDefault();
    open(event.target);
  });
  dialog.addEventListener("close", () => dialog.open || go({ run: "", square: "" }));
  // All the keys of one filter are one step for Back.
  let isTyping = false;
  byId("filter")?.addEventListener("input", ({ target }) => {
    go({ filter: target.value }, isTyping);
    isTyping = true;
  });
  byId("filter")?.addEventListener("blur", () => (isTyping = false));
  for (const name of new Set(data.decisions.map((each) => each.model))) model.append(new Option(name, name));
  const hasCount = (each) => hasModel(each) && String(each.gpus) === gpus.value;
  model?.addEventListener("change", () => go({ model: model.value, ...(!data.decisions.some(hasCount) && { gpus: "" }) }));
  gpus?.addEventListener("change", () => go({ gpus: gpus.value }));
  choice?.addEventListener("change", () => go({ case: titleOf(data.decisions[choice.value]) }));
  addEventListener("popstate", () => {
    isTyping = false;
    show();
  });
  addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((group) => (group.open = true)));
  show();
  document.body.classList.add("ready");
  byId(location.hash.slice(1))?.scrollIntoView();
}

readData().then(start);
