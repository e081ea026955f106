"use strict";
// Whatever came from a user or a log goes in through textContent, never as markup.
const byId = (id) => document.getElementById(id);
const [BLUE, GREY, AMBER, RED] = ["#0b62a8", "#7c8896", "#c47a00", "#b3261e"];

let study, selected, UNIT, PER_GIB;
// What the reader has chosen. It outlasts the page's content, which the dashboard replaces.
const chosen = { config: null, tab: null, budget: null, sort: null };

const size = (gib) => (gib < 1 ? `${(gib * 1024).toFixed(1)} MiB` : `${gib.toFixed(1)} GiB`);
const rate = (speed) => `${speed.toLocaleString("en", { maximumFractionDigits: speed < 100 ? 1 : 0 })} tokens/s/GPU`;

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function draw(id, traces, xTitle, yTitle, extra = {}) {
  const axis = (text) => ({ title: { text }, zeroline: false, automargin: true, gridcolor: "#e8ecf1" });
  const layout = {
    margin: { l: 50, r: 10, t: 24, b: 40 },
    font: { family: "system-ui, sans-serif", size: 12 },
    hovermode: "closest",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    showlegend: false,
    ...extra,
    xaxis: { ...axis(xTitle), ...extra.xaxis },
    yaxis: axis(yTitle),
  };
  return Plotly.newPlot(id, traces, layout, { responsive: true, displayModeBar: false });
}

// A long name is wrapped, or a phone would cut it off.
const hoverText = (point) => point.label.replace(/(.{1,28})(?: |$)/g, "$1<br>").replace(/<br>$/, "");

function series(name, points, marker, extra = {}) {
  // A failed trial has no figures, so it sits at zero speed and its predicted memory.
  return {
    name,
    mode: "markers",
    x: points.map((p) => (p.memory ?? p.predicted[1]) * PER_GIB),
    y: points.map((p) => (p.failure ? 0 : p.speed)),
    text: points.map(hoverText),
    customdata: points.map((p) => study.points.indexOf(p)),
    hovertemplate: "%{text}<extra></extra>",
    marker,
    ...extra,
  };
}

const TITLES = { baseline: "baseline", safer: "safer", faster: "faster", fp32: "at full precision" };

function describe(point) {
  const front = point.front && `point ${point.front} of the front`;
  const trial = study.measured && point.trial !== null && `trial ${point.trial}`;
  const wins = point.winsFrom && !point.winner && `the winner from a budget of ${size(point.winsFrom)}`;
  const roles = [point.winner && "winner", ...point.names.map((name) => TITLES[name]), front, trial, wins].filter(Boolean);
  const knobs = element("dl", "", "others");
  for (const [name, value] of Object.entries(point.knobs)) knobs.append(element("dt", name), element("dd", value));
  const within = (share) => (share === undefined ? "" : ` ± ${(100 * share).toFixed(1)}%`);
  const figures = () => [rate(point.speed) + within(point.bands?.[0]), point.mfu && `MFU ${point.mfu}`, size(point.memory) + within(point.bands?.[1])];
  return [
    element("h3", `Selected: ${roles.join(", ") || "a config off the front"}`),
    element("p", point.label, "small"),
    point.failure ? element("p", point.failure, "bad") : element("p", `${[...figures(), point.evidence].filter(Boolean).join(", ")}.`),
    ...point.caveats.map((caveat) => element("p", caveat, "note")),
    knobs,
  ];
}

function markSelected(point) {
  selected = point;
  const plot = byId("front");
  const mark = series("", point ? [point] : []);
  if (plot?.data) Plotly.restyle(plot, { x: [mark.x], y: [mark.y], text: [mark.text], customdata: [mark.customdata] }, [plot.data.length - 2]);
}

function select(point) {
  byId("selected")?.replaceChildren(...(point ? describe(point) : []));
  markSelected(point);
  drawStages(point);
  byId("snippets").hidden = !point?.texts;
  byId("to-text")?.toggleAttribute("hidden", !point?.texts);
  if (!point?.texts) return;
  const tabs = [...document.querySelectorAll("[role=tab]")];
  const open = (tab) => {
    for (const other of tabs) other.setAttribute("aria-selected", other === tab);
    const command = `autotune export . --to ${tab.dataset.target} ${point.selector}`.trim();
    const entry = point.texts[tab.textContent] ?? { text: command, notes: ["Run this in the study's folder. It gives the text, or says why this trainer cannot run the config."] };
    byId("text").textContent = entry.text;
    byId("text").hidden = document.querySelector(".copy").hidden = !entry.text;
    document.querySelector(".copy").textContent = "Copy";
    byId("notes").replaceChildren(...entry.notes.map((note) => element("p", note, "note")));
    byId("command").textContent = command;
  };
  for (const tab of tabs) {
    tab.onclick = () => {
      chosen.tab = tab.textContent;
      open(tab);
    };
  }
  open(tabs.find((tab) => tab.textContent === chosen.tab) ?? tabs[0]);
  byId("copied-config").textContent = point.winner ? "" : `${point.label}: ${[point.speed && rate(point.speed), size(point.memory)].filter(Boolean).join(", ")}`;
  byId("back").hidden = point.winner || !study.points.some((p) => p.winner);
}

function pick(point) {
  chosen.config = point.label;
  select(point);
}

function bestUnder(budget) {
  const choice = study.byBudget.findLast(([least]) => least <= budget);
  return choice && study.points[choice[1]];
}

async function drawFront() {
  // A safer choice may be only predicted, and has no place among measurements.
  const ran = study.points.filter((p) => !p.failure && !(study.measured && p.trial === null));
  const winners = new Set(study.byBudget.map(([, index]) => study.points[index]));
  const best = ran.filter((p) => p.front || winners.has(p)).sort((a, b) => a.memory - b.memory);
  // A budget's winner can be a simpler config just under the front, and the line must not dip to it.
  const front = best.filter((p) => !best.some((other) => other.memory < p.memory && other.speed > p.speed));
  const band = (value) => ({ array: front.map(value), color: GREY, thickness: 1, width: 2 });
  const bands = front.some((p) => p.bands) && {
    error_x: band((p) => (p.bands?.[1] ?? 0) * p.memory * PER_GIB),
    error_y: band((p) => (p.bands?.[0] ?? 0) * p.speed),
  };
  const ring = (symbol, color, size) => ({ symbol, color, size, line: { width: 2 } });
  const traces = [
    series("other", ran.filter((p) => !front.includes(p)), { symbol: "circle-open", color: GREY, size: 8 }),
    series("front", front, { color: BLUE, size: 8 }, { mode: "lines+markers", line: { shape: "hv", width: 1.5 }, ...bands }),
    series("failed (at predicted memory)", study.points.filter((p) => p.failure), { symbol: "x", color: RED, size: 9 }),
    series("baseline", ran.filter((p) => p.names.includes("baseline")), ring("diamond-open", "#1b2430", 14)),
    series("selected", selected ? [selected] : [], ring("circle-open", RED, 24), { hoverinfo: "skip", hovertemplate: null }),
    series("best in budget", [], ring("star-open", AMBER, 20)),
  ];
  const memories = traces.flatMap((trace) => trace.x).map((x) => x / PER_GIB);
  const low = Math.min(...memories, study.budget) * 0.95;
  // A budget far above every config would squeeze them all into a corner.
  const high = Math.max(...memories, Math.min(study.card, 1.25 * Math.max(...memories))) * 1.03;
  const plot = await draw("front", traces, `peak memory (${UNIT})`, "tokens/s/GPU", {
    showlegend: true,
    legend: { orientation: "h", y: -0.18 },
    xaxis: { range: [low * PER_GIB, high * PER_GIB] },
  });
  plot.on("plotly_click", (event) => pick(study.points[event.points[0].customdata]));

  const verb = study.measured ? "is the best of those that ran" : "would win";
  const move = (budget) => {
    const best = bestUnder(budget);
    const x = Math.min(budget, high) * PER_GIB;
    const mark = series("", best ? [best] : []);
    const text = budget > high ? `budget ${size(budget)} →` : "budget";
    if (document.activeElement !== byId("budget-value")) byId("budget-value").value = (budget * PER_GIB).toFixed(1);
    byId("would-win").replaceChildren(
      ...(best
        ? [element("strong", best.label), ` ${verb}: ${rate(best.speed)}, ${size(best.memory)}.`]
        : [study.measured ? "No config that ran fits this budget." : "No config fits this budget."]),
    );
    Plotly.update(
      plot,
      { x: [mark.x], y: [mark.y], text: [mark.text], customdata: [mark.customdata] },
      {
        shapes: [{ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { dash: "dash", color: AMBER } }],
        annotations: [{ x, yref: "paper", y: 1, yanchor: "bottom", xanchor: budget > high ? "right" : "center", text, showarrow: false }],
      },
      [traces.length - 1],
    );
  };
  const slider = Object.assign(byId("budget"), { min: low, max: Math.min(high, study.card) });
  const moveTo = (budget) => {
    slider.value = budget;
    move(budget);
  };
  const setBudget = (budget) => {
    Object.assign(chosen, { budget, config: null });
    moveTo(budget);
    select(bestUnder(budget));
  };
  slider.oninput = () => setBudget(Number(slider.value));
  byId("budget-unit").textContent = UNIT;
  byId("budget-value").oninput = (event) => event.target.valueAsNumber > 0 && setBudget(event.target.valueAsNumber / PER_GIB);
  byId("back").onclick = () => {
    Object.assign(chosen, { budget: null, config: null });
    moveTo(study.budget);
    select(study.points.find((p) => p.winner));
  };
  // After Back, a browser puts its own value in the slider.
  onpageshow = () => setTimeout(() => moveTo(chosen.budget ?? study.budget));
  moveTo(chosen.budget ?? study.budget);
}

function drawEvidence() {
  const ran = study.points.filter((p) => p.speed && p.trial !== null).sort((a, b) => a.trial - b.trial);
  const dots = (x, y) => ({ ...series("", ran, { color: BLUE, size: 7 }), x, y });
  const compare = (id, unit, predicted, measured) => {
    if (!byId(id)) return; // A model that cannot be predicted has no such plot.
    const ends = [Math.min(...predicted, ...measured), Math.max(...predicted, ...measured)];
    const diagonal = { x: ends, y: ends, mode: "lines", line: { dash: "dot", color: GREY }, hoverinfo: "skip" };
    draw(id, ran.length ? [diagonal, dots(predicted, measured)] : [], `predicted ${unit}`, `${study.evidence} ${unit}`);
  };
  compare("speed-accuracy", "tokens/s/GPU", ran.map((p) => p.predicted[0]), ran.map((p) => p.speed));
  compare("memory-accuracy", UNIT, ran.map((p) => p.predicted[1] * PER_GIB), ran.map((p) => p.memory * PER_GIB));
  let best = null;
  const soFar = study.trials.map((t) => (best = t.counts ? Math.max(best, t.speed) : best));
  const numbers = study.trials.map((t) => t.number);
  const line = { x: numbers, y: soFar, mode: "lines", line: { shape: "hv", color: AMBER }, hoverinfo: "skip" };
  const points = study.trials.map((t) => study.points[t.point]);
  const symbol = study.trials.map((t, index) => (points[index].winner ? "star" : t.counts ? "circle" : "circle-open"));
  const trials = { ...series("", points, { color: BLUE, size: 9, symbol }), x: numbers, y: study.trials.map((t) => t.speed) };
  const xaxis = { dtick: Math.ceil((Math.max(0, ...numbers) + 1) / 8) }; // whole trials
  draw("progress", [line, trials], "trial", "tokens/s/GPU", { xaxis });
}

async function copy(button) {
  getSelection().selectAllChildren(byId("text"));
  const copied = await navigator.clipboard?.writeText(byId("text").textContent).then(() => true, () => false);
  button.textContent = copied ? "Copied" : "Selected";
}

function sortBy(header, sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1) {
  chosen.sort = [header.cellIndex, sign];
  const numeric = header.classList.contains("n");
  const body = byId("trials").tBodies[0];
  const cell = (row) => row.cells[header.cellIndex];
  const rows = [...body.rows].map((row) => [numeric ? cell(row).dataset.value : cell(row).textContent, row]);
  // Empty cells go last in both directions.
  rows.sort(([a], [b]) => (a === "") - (b === "") || sign * (numeric ? a - b : a.localeCompare(b)));
  body.append(...rows.map(([, row]) => row));
  for (const other of header.parentElement.cells) other.setAttribute("aria-sort", "none");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}

function start() {
  study = JSON.parse(byId("data").textContent);
  // A study of a small model reads better in MiB.
  const largest = Math.max(...study.points.map((p) => p.memory ?? p.predicted[1]));
  [UNIT, PER_GIB] = largest < 1 ? ["MiB", 1024] : ["GiB", 1];

  const labelled = (label) => study.points.find((p) => p.label === label);
  const onClick = (selector, act) => document.querySelectorAll(selector).forEach((one) => (one.onclick = () => act(one)));
  onClick(".copy", copy);
  onClick("#trials th", sortBy);
  if (chosen.sort && byId("trials")) sortBy(byId("trials").rows[0].cells[chosen.sort[0]], chosen.sort[1]);
  onClick("[data-config]", (button) => pick(labelled(button.dataset.config)));
  select(labelled(chosen.config) ?? (chosen.budget ? bestUnder(chosen.budget) : study.points.find((p) => p.winner)));
  if (byId("front")) drawFront();
  if (study.points.length && study.measured) drawEvidence();
}

start();
