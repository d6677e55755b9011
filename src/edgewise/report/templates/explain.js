"use strict";
// Names come from users' files, so they only ever enter the page as text nodes.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const SIDE = 600, ATTENTION = "#6a3fc8", RAISES = "217, 72, 40", LOWERS = "36, 110, 200";
const CROWDED = 30; // more labels than this would cover one another

function add(parent, tag, attributes = {}, text = "") {
  const made = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(text);
  return parent.appendChild(made);
}
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1;
const number = (value) => (value === null ? "gap" : String(Number(value.toPrecision(3))));
const short = (text) => (text.length > 14 ? text.slice(0, 13) + "…" : text);
const tint = (share) => `rgba(${share > 0 ? RAISES : LOWERS}, ${0.8 * Math.abs(share)})`;
const chosen = (id) => $(id).selectedIndex;
const ofHead = (heads) => (chosen("head") ? heads[chosen("head") - 1] : sum(heads) / heads.length);

function offer(id, names) {
  for (const name of names) add($(id), "option", {}, name);
  $(id).parentElement.hidden = !names.length;
  $(id).addEventListener("change", draw);
}

function pick(element, node) {
  element.classList.add("pick");
  element.addEventListener("click", () => { $("node").selectedIndex = node; draw(); });
}

function table(id, header) {
  $(id).replaceChildren();
  const row = add($(id), "tr");
  for (const title of header) add(row, "th", {}, title);
  return $(id);
}

function bar(row, value, most, colour = tint(Math.sign(value))) {
  const cell = add(row, "td");
  if (value === undefined) return;
  add(cell, "span", { class: "bar", style: `width: ${70 * Math.abs(value) / most}px; background: ${colour}` });
  cell.append(number(value));
}

// For each source, the weight that `node` gives it. Repeated edges add up.
function attentionOf(node) {
  const weights = new Map(), layer = data.layers[chosen("layer")];
  layer?.edges.forEach(([source, target], edge) => {
    if (target === node) weights.set(source, (weights.get(source) ?? 0) + ofHead(layer.weights[edge]));
  });
  return weights;
}

function drawGraph(node, weights, scores) {
  const svg = $("graph"), at = data.points.map(([x, y]) => [x * SIDE, y * SIDE]);
  const line = (from, to, style) =>
    add(svg, "line", { x1: at[from][0], y1: at[from][1], x2: at[to][0], y2: at[to][1], ...style });
  svg.replaceChildren();
  if (!data.picture) for (const [from, to] of data.links) line(from, to, { stroke: "#d9dee5" });
  const strongest = largest([...weights.values()]), most = largest(scores);
  for (const [source, weight] of weights) {
    const width = 1 + 8 * weight / strongest;
    line(source, node, { class: "attention", stroke: ATTENTION, opacity: 0.5, "stroke-width": width, "stroke-linecap": "round" });
  }
  const radius = at.length > 60 ? 8 : 13;
  at.forEach(([cx, cy], index) => {
    if (!data.picture) add(svg, "circle", { cx, cy, r: radius, fill: "white", stroke: "#9aa5b1" });
    const ring = index === node ? { stroke: ATTENTION, "stroke-width": 3 } : {};
    const circle = add(svg, "circle", { class: "node", cx, cy, r: radius, fill: tint(scores[index] / most), ...ring });
    add(circle, "title", {}, `${data.labels[index]}: score ${number(scores[index])}`);
    pick(circle, index);
  });
  if (data.picture) {
    const href = "data:image/svg+xml," + encodeURIComponent(data.picture);
    add(svg, "image", { href, width: SIDE, height: SIDE, "pointer-events": "none" });
    at.forEach(([x, y], index) => add(svg, "text", { x: x + radius, y: y + radius + 6, opacity: 0.6 }, data.labels[index].replace(/\D+/, "")));
    return;
  }
  at.forEach(([x, y], index) => {
    if (at.length <= CROWDED || index === node || weights.has(index))
      add(svg, "text", { x, y: y - radius - 4, "text-anchor": "middle" }, short(data.labels[index]));
  });
}

function drawTables(node, weights, target) {
  const rank = (index) => weights.get(index) ?? -1, size = (index) => Math.abs(target.scores[index]);
  const order = [...data.labels.keys()].sort((a, b) => rank(b) - rank(a) || size(b) - size(a));
  const sources = table("sources", ["Node", `Attention of ${short(data.labels[node])}`, "Gradient score"]);
  for (const index of order) {
    const row = add(sources, "tr");
    add(row, "td", { class: "name" }, data.labels[index]);
    bar(row, weights.get(index), largest([...weights.values()]), ATTENTION);
    bar(row, target.scores[index], largest(target.scores));
    pick(row, index);
  }
  $("own").hidden = !target.columns.length;
  const columns = table("columns", ["Column", "Gradient score"]);
  for (const [name, score] of target.columns) {
    const row = add(columns, "tr");
    add(row, "td", { class: "name" }, name);
    bar(row, score, largest(target.columns.map((column) => column[1])));
  }
}

function drawChart(node) {
  const { times, readings, forecast } = data.series, svg = $("chart"), past = readings[node].length;
  const values = [...readings[node], ...forecast[node]], known = values.filter((value) => value !== null);
  const low = Math.min(...known), high = Math.max(...known);
  const x = (step) => 60 + 520 * step / (values.length - 1);
  const y = (value) => 225 - 195 * (value - low) / (high - low || 1);
  svg.replaceChildren();
  add(svg, "rect", { x: x(past - 0.5), y: 20, width: 592 - x(past - 0.5), height: 215, fill: "#f1edfb" });
  add(svg, "text", { x: 60, y: 12 }, data.labels[node]);
  add(svg, "text", { x: 592, y: 12, "text-anchor": "end" }, "forecast");
  for (const value of [low, high]) add(svg, "text", { x: 50, y: y(value) + 4, "text-anchor": "end" }, number(value));
  add(svg, "text", { x: 60, y: 253 }, times[0]);
  add(svg, "text", { x: 592, y: 253, "text-anchor": "end" }, times.at(-1));
  values.forEach((value, step) => {
    if (value === null) return;
    const colour = step < past ? "#1c2430" : ATTENTION, before = values[step - 1] ?? null;
    if (before !== null) add(svg, "line", { x1: x(step - 1), y1: y(before), x2: x(step), y2: y(value), stroke: colour });
    add(add(svg, "circle", { cx: x(step), cy: y(value), r: 3.5, fill: colour }), "title", {}, `${times[step]}: ${number(value)}`);
  });
}

function drawHeat() {
  const { times, readings } = data.series, scores = data.series.scores[chosen("target")], svg = $("heat");
  const most = largest(scores.flat()), past = scores[0].length, width = 480 / past, height = 15;
  const size = (node) => sum(scores[node].map(Math.abs));
  const rows = [...scores.keys()].sort((a, b) => size(b) - size(a)).slice(0, CROWDED);
  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 600 ${20 + height * rows.length}`);
  add(svg, "text", { x: 120, y: 12 }, times[0]);
  add(svg, "text", { x: 600, y: 12, "text-anchor": "end" }, times[past - 1]);
  rows.forEach((node, row) => {
    const y = 20 + height * row;
    add(svg, "text", { x: 114, y: y + 12, "text-anchor": "end" }, short(data.labels[node]));
    scores[node].forEach((score, step) => {
      // The square root keeps small scores visible beside the node's own last reading.
      const fill = tint(Math.sign(score) * Math.sqrt(Math.abs(score) / most));
      const cell = add(svg, "rect", { x: 120 + width * step, y, width, height, fill, stroke: "#eef1f4" });
      add(cell, "title", {}, `${times[step]}: reading ${number(readings[node][step])}, score ${number(score)}`);
      pick(cell, node);
    });
  });
}

function drawMemory(node) {
  const steps = data.memory.weights[node], times = data.series.times;
  const slots = steps[0].map((_, slot) => `slot ${slot + 1}`);
  const reads = table("reads", ["Readings", "Reader", "New readings", ...slots]);
  data.memory.spans.forEach(([first, last], step) => steps[step].forEach((weights, slot) => {
    const row = add(reads, "tr");
    add(row, "td", {}, slot ? "" : `${times[first]} to ${times[last]}`);
    add(row, "td", {}, slots[slot]);
    for (const weight of [weights.at(-1), ...weights.slice(0, -1)]) bar(row, weight, 1.6, ATTENTION);
  }));
}

function drawSlots() {
  const reads = table("slot-reads", ["Layer", "Slot", "Nodes and their weights"]);
  for (const layer of data.slots) layer.weights.forEach((nodes, slot) => {
    const top = nodes.map((heads, node) => [ofHead(heads), node]).sort((a, b) => b[0] - a[0]).slice(0, 6);
    const text = top.map(([weight, node]) => `${data.labels[node]} (${number(weight)})`).join(", ");
    const row = add(reads, "tr");
    for (const cell of [layer.name, slot + 1, text]) add(row, "td", {}, cell);
  });
}

function draw() {
  const node = chosen("node"), target = data.targets[chosen("target")], weights = attentionOf(node);
  $("prediction").textContent = `Predicted ${target.name}: ${target.prediction}`;
  $("legend").textContent =
    `The gradient score (gradient × input) estimates how much a node's inputs raise (red) or lower (blue) ${target.unit}. ` +
    (data.layers.length ? "Attention (purple) shows where the chosen node looked; click another to change it. " : "This network has no attention. ") +
    (data.labels.length < data.total ? `Shown: ${data.labels.length} of ${data.total} nodes. ` : "") +
    (data.members > 1 ? "Attention is that of the ensemble's first member." : "");
  drawGraph(node, weights, target.scores);
  drawTables(node, weights, target);
  if (data.series) { drawChart(node); drawHeat(); }
  if (data.memory) drawMemory(node);
  if (data.slots.length) drawSlots();
}

const heads = data.layers.find((layer) => layer.weights.length)?.weights[0].length ?? 0;
offer("target", data.targets.map((target) => target.name));
offer("node", data.labels);
offer("layer", data.layers.map((layer) => layer.name));
offer("head", heads ? ["mean", ...Array.from({ length: heads }, (_, head) => String(head + 1))] : []);
if (!data.centred) {
  const sizes = data.targets[0].scores.map(Math.abs);
  $("node").selectedIndex = sizes.indexOf(Math.max(...sizes));
}
$("series").hidden = !data.series;
$("memory").hidden = !data.memory;
$("slots").hidden = !data.slots.length;
draw();
