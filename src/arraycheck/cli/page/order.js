// The chart of the tensors that the filter leaves, in the order of execution, and a row's details.
let moveOrderCursor;

function drawOrder(select) {
  const svg = byId("order");
  // A tensor has a row for each kind of finding, but one bar.
  const rows = view.shown.filter((row, i) => data.groups[row] !== data.groups[view.shown[i - 1]]);
  const isWide = svg.getBoundingClientRect().width > 600;
  const chart = new Chart(svg, rows.map((row) => rangeOf(data.groups[row])), {
    height: 290,
    margin: isWide ? 150 : 18,
    always: data.limits.float16,
  });
  const { left, right, bottom } = chart;
  const slot = (right - left) / Math.max(rows.length, 1);
  const x = (i) => left + (i + 0.5) * slot;
  if (isWide) drawTypes(chart);
  for (let i = 0; i < rows.length; i += Math.ceil(70 / slot)) {
    chart.text(x(i), bottom + 40, whole(data.groups[rows[i]] + 1));
  }
  chart.drawRanges(x, slot);

  const rowAt = (event) => rows[Math.floor((chart.xOf(event) - left) / slot)] ?? view.selected;
  svg.onpointermove = (event) => pointAtRow(rowAt(event));
  svg.onpointerleave = () => pointAtRow(view.selected);
  svg.onclick = (event) => select(rowAt(event));
  const cursor = chart.path("cursor", "");
  moveOrderCursor = (row) => {
    const i = rows.findIndex((other) => data.groups[other] === data.groups[row]);
    cursor.setAttribute("d", i < 0 ? "" : chart.vertical(x(i)));
  };
}

// Draws the range of each narrow type beside the chart, with its subnormals paler.
function drawTypes(chart) {
  Object.entries(data.limits).forEach(([name, limits], i) => {
    const [smallest, normal, largest] = limits.map((limit) => chart.y(limit));
    const at = chart.right + 30 + 46 * i;
    chart.box("span", at - 6, at + 6, smallest, normal);
    chart.box("span normal", at - 6, at + 6, normal, largest);
    chart.text(at, largest - 5, limits[2]);
    chart.text(at, smallest + 12, limits[0].toExponential(0));
    name.split("_").forEach((word, line) => chart.text(at, chart.bottom + 28 + 12 * line, word));
  });
}

function pointAtRow(row) {
  moveOrderCursor(row);
  const readout = byId("readout");
  readout.replaceChildren();
  if (row === null) {
    add(readout, "span", {}, "No tensor matches the filter.");
    return;
  }
  const remark = columns.reason[row] || columns.finding[row];
  const figures = Object.entries(columns)
    .filter(([name, cells]) => !/^(name|operation|kind|pass|finding|reason)$/.test(name) && cells[row])
    .map(([name, cells]) => `${name} ${cells[row]}`);
  add(readout, "b", {}, describe(row));
  add(readout, "span", {}, remark && `: ${remark}`);
  add(readout, "br");
  add(readout, "span", { class: "quiet" }, figures.join(", "));
}
