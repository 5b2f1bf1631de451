// One step as a timeline, from a simulation of its schedule. predict/schedules.py gives the times of the passes.

const PARTS = {
  forward: "#56b4e9", backward: "#0072b2", "exposed transfers": "#e69f00", optimizer: "#009e73",
  bubble: "#ffffff", memory: "#c9d1d8",
};

// A rank's passes as [kind, stage, micro-batch]. W is the weights' half of a backward pass, where that is put off.
function orderOf({ order, micro_batches: count, virtual, layers_s: { length: ranks } }, rank) {
  const round = virtual > 1 ? count / Math.max(1, Math.floor(count / ranks)) : count;
  const isSplit = order === "zero_bubble";
  const behind = ranks - 1 - rank;
  const all = count * virtual;
  const looped = (virtual - 1) * round + (isSplit ? 1 : 2) * behind;
  const ahead = Math.min(all, order === "gpipe" ? all : virtual > 1 ? looped : behind);
  const pass = (kind, step) => {
    const chunk = Math.floor(step / round) % virtual;
    const batch = Math.floor(step / (round * virtual)) * round + (step % round);
    return [kind, (kind === "F" ? chunk : virtual - 1 - chunk) * ranks + rank, batch];
  };
  const passes = [];
  for (let step = 0; Number.isInteger(round) && step < all + ahead + rank; step++) {
    const back = step - ahead;
    if (step < all) passes.push(pass("F", step));
    if (back >= 0 && back < all) passes.push(pass("B", back));
    if (isSplit && back >= rank) passes.push(pass("W", back - rank));
  }
  return passes;
}

// A pass starts when its rank is free and its input is there. Gives each rank's spans, or nothing if it cannot run.
function simulate(schedule) {
  const { virtual, layers_s, transfers_s, forward_share: share } = schedule;
  const stages = layers_s.length * virtual;
  const isSplit = schedule.order === "zero_bubble";
  const shares = { F: share, B: isSplit ? 1 - 2 * share : 1 - share, W: share };
  const lanes = layers_s.map((_, rank) => ({ waiting: orderOf(schedule, rank).reverse(), clock: 0, held: 0, spans: [] }));
  const ends = new Map();
  for (let moved = true; moved; ) {
    moved = false;
    for (const [rank, lane] of lanes.entries()) {
      while (lane.waiting.length) {
        const [kind, stage, batch] = lane.waiting.at(-1);
        const from = kind === "F" ? stage - 1 : stage + 1;
        const ready = kind === "W" || from < 0 || from === stages ? 0 : ends.get(`${kind}${from} ${batch}`);
        if (ready === undefined) break;
        const own = (stage === 0) * schedule.embedding_s + (stage === stages - 1) * schedule.head_s;
        const start = Math.max(lane.clock, ready);
        const middle = start + (layers_s[rank] / virtual + own) * shares[kind];
        lane.clock = middle + (transfers_s[rank] / virtual) * shares[kind];
        lane.held += kind === "F";
        const held = lane.held;
        lane.held -= kind === (isSplit ? "W" : "B");
        lane.spans.push({ kind, start, middle, end: lane.clock, held, after: lane.held });
        ends.set(`${kind}${stage} ${batch}`, lane.clock);
        lane.waiting.pop();
        moved = true;
      }
    }
  }
  return lanes.every((lane) => lane.spans.length && !lane.waiting.length) && lanes;
}

function laneOf(height, length, draw) {
  const canvas = Object.assign(make("canvas"), { width: 2200, height: 2 * height });
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d");
  // The top edge slopes from `top` to `topAtEnd`.
  draw((part, start, end, top, bottom, topAtEnd = top) => {
    context.fillStyle = PARTS[part];
    context.beginPath();
    for (const [time, level] of [[start, bottom], [start, top], [end, topAtEnd], [end, bottom]]) {
      context.lineTo((time / length) * canvas.width, level * canvas.height);
    }
    context.fill();
  });
  return canvas;
}

// The backward passes with the most activations in flight reach the rank's predicted peak.
function drawRank(box, schedule, lane, rank, passesEnd, fullest) {
  const [lasting, peak] = [schedule.lasting_gib[rank], schedule.peak_gib[rank]];
  const most = lane.spans.reduce((found, span) => Math.max(found, span.held), 1);
  const kept = Math.min(schedule.kept_gib[rank], (peak - lasting) / most);
  const level = (size) => 1 - (0.5 * size) / fullest;
  const memory = (size, start, end, sizeAtEnd = size) => box("memory", start, end, level(size), 1, level(sizeAtEnd));
  const updating = passesEnd + schedule.reduction_s;
  lane.spans.forEach((span, index) => {
    box(span.kind === "F" ? "forward" : "backward", span.start, span.middle, 0, 0.45);
    box("exposed transfers", span.middle, span.end, 0, 0.45);
    const atStart = span.kind === "F" ? lasting + (span.held - 1) * kept : peak - (most - span.held) * kept;
    memory(atStart, span.start, span.end, lasting + span.after * kept);
    memory(lasting + span.after * kept, span.end, lane.spans[index + 1]?.start ?? span.end);
  });
  memory(lasting, 0, updating + schedule.update_s);
  box("exposed transfers", passesEnd, updating, 0, 0.45);
  box("optimizer", updating, updating + schedule.update_s, 0, 0.45);
}

function profiledLane(run, length) {
  let clock = 0;
  const draw = (box) => Object.entries(run.phases).forEach(([part, time]) => box(part, clock, (clock += time), 0, 1));
  return [make("span", "", "profiled"), laneOf(14, length, draw), badge(run.source)];
}

function timelineOf(run, title = "One step", atLeast = 0) {
  const lanes = run.schedule && simulate(run.schedule);
  if (!lanes) return null;
  const { schedule } = run;
  const passesEnd = Math.max(...lanes.map((lane) => lane.clock));
  const step = passesEnd + schedule.reduction_s + schedule.update_s;
  const length = Math.max(step, total(run.phases), atLeast);
  const fullest = Math.max(...schedule.peak_gib);
  const [time, timeUnit] = formatFor(length, TIME_UNITS);
  const [size, sizeUnit] = formatFor(fullest, MEMORY_UNITS);
  const rows = lanes.flatMap((lane, rank) => [
    make("span", "", `rank ${rank}`),
    laneOf(lanes.length > 8 ? 18 : 36, length, (box) => drawRank(box, schedule, lane, rank, passesEnd, fullest)),
    make("span", "n peak", `${size(schedule.peak_gib[rank])} ${sizeUnit}`),
  ]);
  const busiest = Math.max(...lanes.map((lane) => lane.spans.reduce((sum, span) => sum + span.end - span.start, 0)));
  const legend = Object.entries(PARTS).map(([part, colour]) => {
    const swatch = make("i");
    swatch.style.background = colour;
    return make("span", "", swatch, part);
  });
  const phases = Object.entries({ ...run.phases, "transfers within and between them": run.transfers }).filter(([, t]) => t);
  const profiled = run.phases ? ` Profiled, in ${timeUnit}: ${phases.map(([part, t]) => `${part} ${time(t)}`).join(", ")}.` : "";
  const bubble = `The busiest rank waits in the bubble for ${(100 * (passesEnd - busiest) / step).toFixed(0)}% of it.`;
  const words = `The simulated step takes ${time(step)} ${timeUnit}. ${lanes.length > 1 ? bubble : ""}`;
  const grid = make("div", "timeline", rows, run.phases && profiledLane(run, length));
  Object.assign(grid, { role: "img", ariaLabel: words });
  return make("div", "step",
    make("h3", "", `${title}, by pipeline rank `, badge("predicted")), grid,
    make("p", "note legend", legend.flatMap((each) => [each, " "])),
    make("p", "note", `${words} Below each rank's passes is its memory, with its peak at the right.${profiled}`),
  );
}
