// Ties the parts together: the selection, the filter, and what the page first shows.
function select(row) {
  view.selected = row;
  // Follow the row to its finding. Otherwise stay at the step, to compare tensors there.
  if (data.found[row] && columns.step?.[row]) view.bucket = bucketOf(Number(columns.step[row]));
  drawTable(select);
  pointAtRow(row);
  drawSteps();
}

// Returns the earliest finding among some rows, or else the largest tensor, or null.
function mostTelling(rows) {
  const found = rows.filter((row) => data.found[row]);
  if (found.length) return found.reduce((x, y) => (data.positions[y] < data.positions[x] ? y : x));
  const peaks = rows.map((row) => Math.max(...rangeOf(data.groups[row]).map(({ peak }) => peak)));
  return rows[peaks.indexOf(peaks.reduce((x, y) => Math.max(x, y), 0))] ?? null;
}

function filter() {
  view.shown = matchingRows();
  drawOrder(select);
  select(view.shown.includes(view.selected) ? view.selected : mostTelling(view.shown));
}

// An alert has only a name, which for a module is the start of its parameters' names too.
function rowOfEvent(event) {
  const matching = (test) => mostTelling(everyRow.filter(test));
  if ("group" in event) {
    return matching((row) => data.positions[row] === event.position) ?? matching((row) => data.groups[row] === event.group);
  }
  const names = (event.name && columns.name) || [];
  return matching((row) => names[row] === event.name) ?? matching((row) => names[row]?.startsWith(`${event.name}.`));
}

function showEvent(event) {
  const row = rowOfEvent(event);
  if (row !== null && !view.shown.includes(row)) {
    byId("filter").value = "";
    byId("only-findings").checked = false;
    filter();
  }
  if (row !== null) select(row);
  chooseStep(bucketOf(event.step));
}

function explain() {
  const has = (type) => data.events.some((event) => event.type === type);
  const key = data.sides.map((name, run) => [`side${run}`, "▮", name]);
  key.push(["alarm", "▬", "finding"]);
  if (has("alert")) key.push(["alert", "◆", "alert"]);
  if (has("failure")) key.push(["failure", "◆", "non-finite alert"]);
  key.push(["", "", "A bar runs from the typical magnitude to the largest. Solid lines are float16's limits, and dotted ones float8's."]);
  for (const [name, symbol, text] of key) {
    const item = add(byId("legend"), "span", { class: name });
    if (symbol) add(item, "b", { "aria-hidden": true }, symbol);
    add(item, "span", {}, text);
  }
  const sentences = (...parts) => parts.filter(Boolean).join(" ");
  byId("about").textContent = sentences(
    data.noun === "record" &&
      "A tensor has a row for its first finding of each kind, or else for its largest record of any step or rank.",
    columns.pass && "An extra pass is one that most steps lack, such as validation.",
    "--csv gives every row.",
  );
  const tensors = data.groupSizes.reduce((a, b) => a + b, 0);
  byId("incomplete").textContent = sentences(
    tensors > data.groupSizes.length &&
      `Of ${whole(tensors)} tensors, those without a finding are merged with their neighbours, and the filter sees one of each merger.`,
    data.omitted && `${whole(data.omitted)} later findings are not on this page; --csv has them.`,
    buckets.length > 1 && !data.series.length && "There are too many tensors to draw them over steps.",
  );
}

explain();
drawTallies();
listEvents(showEvent);
byId("tensors").hidden = !everyRow.length;
byId("filter").oninput = byId("only-findings").onchange = filter;
onArrows(byId("steps"), ["ArrowLeft", "ArrowRight"], (by) => chooseStep(view.bucket + by));
onArrows(byId("rows"), ["ArrowUp", "ArrowDown"], (by) => {
  select(view.shown[view.shown.indexOf(view.selected) + by] ?? view.selected);
  byId("rows").querySelector(".selected").focus();
});
window.onresize = () => {
  drawOrder(select);
  pointAtRow(view.selected);
  drawSteps();
};

// Start with the tensor whose growth came first, if there is one, and close up on the failure.
const eventOf = (...types) => data.events.findLast((event) => types.includes(event.type));
if (eventOf("onset")) view.selected = rowOfEvent(eventOf("onset"));
filter();
const firstAlert = ["failure", "alert"].map((type) => data.events.find((event) => event.type === type));
const opening = eventOf("finding") ?? firstAlert.find(Boolean);
if (opening) chooseStep(bucketOf(opening.step));
