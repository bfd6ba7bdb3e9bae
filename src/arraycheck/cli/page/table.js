// The table of tensors, a page of rows at a time, and its filter.
const PAGE = 300;
const TEXT = /finding|name|operation|kind|pass|phase|dtype|source|has/;
// The reason and the phase are in a row's details.
const headings = Object.keys(columns).filter((name) => !["reason", "phase", "pass"].includes(name));
if (columns.pass) headings.splice(headings.findIndex((name) => /step|shape/.test(name)), 0, "pass");
const searched = Object.keys(columns).filter((name) => TEXT.test(name) || /reason|step|rank/.test(name));
const haystacks = everyRow.map((row) => searched.map((name) => columns[name][row]).join(" "));
let listed = [];

// A number matches whole, so that "h.2" is not "h.21". A path also starts at the start of a part,
// so that it is not "depth.2".
function pattern(word) {
  const start = /^[^\W_].*\./.test(word) ? "(?<![a-z0-9])" : /^\d/.test(word) ? "(?<!\\d)" : "";
  const end = /\d$/.test(word) ? "(?!\\d)" : "";
  return new RegExp(start + word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + end, "i");
}

function matchingRows() {
  const patterns = byId("filter").value.split(/\s+/).map(pattern);
  const all = !byId("only-findings").checked;
  return everyRow.filter((row) => (all || data.found[row]) && patterns.every((p) => p.test(haystacks[row])));
}

function fill(table, header, rows, isText) {
  table.replaceChildren();
  const attributes = (i) => ({ class: isText(i) ? "text" : "number", "data-column": header[i] });
  const head = add(add(table, "thead"), "tr");
  header.forEach((text, i) => add(head, "th", attributes(i), text));
  const body = add(table, "tbody");
  return rows.map((cells) => {
    const line = add(body, "tr");
    cells.forEach((text, i) => add(line, "td", attributes(i), text));
    return line;
  });
}

// Shows the page that has the selected row. Rows that are already there stay as they are, so that
// text which the reader has marked in them does too.
function drawTable(select) {
  const place = view.shown.indexOf(view.selected);
  const start = Math.floor(Math.max(place, 0) / PAGE) * PAGE;
  const rows = view.shown.slice(start, start + PAGE);
  const table = byId("rows");
  if (String(rows) !== String(listed)) {
    listed = rows;
    const cells = rows.map((row) => headings.map((name) => columns[name][row]));
    fill(table, headings, cells, (i) => TEXT.test(headings[i])).forEach((line, i) => {
      line.classList.toggle("found", Boolean(data.found[rows[i]]));
      line.onclick = () => select(rows[i]);
    });
  }
  // Only the selected row is a stop for the Tab key.
  [...(table.tBodies[0]?.rows ?? [])].forEach((line, i) => {
    line.classList.toggle("selected", start + i === place);
    line.tabIndex = start + i === place ? 0 : -1;
  });
  const [line, frame] = [table.querySelector(".selected"), table.parentElement];
  if (line && Math.abs(line.offsetTop - frame.scrollTop - frame.clientHeight / 2) > frame.clientHeight / 2 - 10) {
    frame.scrollTop = line.offsetTop - 100;
  }

  byId("count").textContent = `${whole(view.shown.length)} of ${whole(everyRow.length)}`;
  byId("pages").hidden = view.shown.length <= PAGE;
  byId("page").textContent = `rows ${whole(start + 1)} to ${whole(start + rows.length)}`;
  for (const [id, to] of [["previous", start - PAGE], ["next", start + PAGE]]) {
    byId(id).disabled = !(to in view.shown);
    byId(id).onclick = () => select(view.shown[to]);
  }
}

function drawTallies() {
  for (const [title, header, rows, total] of data.tables) {
    const section = add(byId("tallies"), "section");
    const heading = total > rows.length ? `${title}, the first ${rows.length}` : title;
    add(add(section, "div", { class: "bar" }), "h2", {}, heading);
    fill(add(add(section, "div", { class: "scroll" }), "table"), header, rows, (i) => i === 0);
  }
}
