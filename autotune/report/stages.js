// Draws a row for each pipeline stage of the baseline and of the selected config, on the same scales.
const LAYER_COLOURS = ["#0b62a8", "#c47a00", "#2e8b6a", "#8d5bb0", "#b3261e", "#7c8896"];

function layerCell(part) {
  const isLayer = typeof part === "number";
  const cell = element("span", isLayer ? "" : { embedding: "E", "output and loss": "L" }[part] ?? "M", isLayer ? "layer" : "layer end");
  cell.title = isLayer ? study.layers[part] : part;
  if (isLayer) cell.style.background = LAYER_COLOURS[part % LAYER_COLOURS.length];
  return cell;
}

function stageTable(title, point, most) {
  const table = element("table", "", "stages");
  table.createTHead().insertRow().append(...["Stage", "Layers", "Allocated", "Busy"].map((text) => element("th", text)));
  const body = table.createTBody();
  point.stages.forEach((stage, number) => {
    const layers = element("td", "");
    const count = stage.chunks.flat().filter((part) => typeof part === "number").length;
    layers.append(element("span", count, "count"));
    for (const chunk of stage.chunks) layers.appendChild(element("span", "", "chunk")).append(...chunk.map(layerCell));
    const bar = (text, share) => {
      const cell = element("td", text);
      cell.appendChild(element("span", "", "bar")).style.width = `${100 * share}%`;
      return cell;
    };
    const busy = `${stage.seconds.toPrecision(3)} s`;
    body.insertRow().append(element("td", number), layers, bar(size(stage.memory), stage.memory / most.memory), bar(busy, stage.seconds / most.seconds));
  });
  const scroll = element("div", "", "scroll limited");
  scroll.append(table);
  const column = element("div", "");
  column.append(element("h3", title), element("p", point.label, "small"), scroll);
  return column;
}

function drawStages(selected) {
  if (!byId("stages")) return;
  const baseline = study.points.find((point) => point.names.includes("baseline"));
  const shown = [[selected?.winner ? "Winner" : "Selected", selected], ["Baseline", baseline === selected ? null : baseline]].filter(([, point]) => point?.stages);
  const largest = (key) => Math.max(...shown.flatMap(([, point]) => point.stages.map((stage) => stage[key])));
  const most = { memory: largest("memory"), seconds: largest("seconds") };
  byId("stages").replaceChildren(...shown.map(([title, point]) => stageTable(title, point, most)));
  const parts = new Set(shown.flatMap(([, point]) => point.stages.flatMap((stage) => stage.chunks.flat())));
  byId("layer-key").replaceChildren(
    ...[...parts].sort().map((part) => {
      const entry = element("span", ` ${study.layers[part] ?? part}`, "chunk");
      entry.prepend(layerCell(part));
      return entry;
    }),
  );
}
