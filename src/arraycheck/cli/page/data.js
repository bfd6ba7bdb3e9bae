"use strict";
// The page's data, and the helpers that all its scripts share. render.py joins the scripts in order.
//
// A "row" is an index into the table's columns. Its "group" is the tensor, or the merged tensors,
// that it stands for. A "bucket" is one step, or several that were merged. See ranges.py.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const everyRow = data.positions.map((_, row) => row);
const whole = (n) => n.toLocaleString("en");

const columns = { [data.noun]: data.positions.map(whole) };
for (const [name, cells] of Object.entries(data.columns)) {
  columns[name] = cells.codes?.map((code) => cells.texts[code]) ?? cells;
}

// What the reader has chosen. `selected` is null if the filter leaves no row.
const view = { shown: everyRow, selected: null, bucket: 0 };

// Text from a log reaches the page through textContent and attributes alone.
function add(parent, tag, attributes = {}, text = "") {
  const child = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

// Returns a function from an index to that point of each run. A magnitude is null if there is none.
function pointReader(encodedRuns) {
  const runs = encodedRuns.map((text) => atob(text));
  return (index) =>
    runs.map((bytes) => {
      const byte = (offset) => bytes.charCodeAt(7 * index + offset);
      const magnitude = (offset) => {
        const code = byte(offset) + (byte(offset + 1) << 8) + (byte(offset + 2) << 16) - 2;
        if (code < 0) return code === -1 ? 0 : null;
        const value = Number(`${1000 + (code % 9000)}e${Math.floor(code / 9000) - 327}`);
        return Math.min(value, Number.MAX_VALUE); // which four digits round up
      };
      const flags = byte(6);
      return { peak: magnitude(0), typical: magnitude(3), nan: flags & 1, inf: flags & 2, found: flags & 4 };
    });
}
const rangeOf = pointReader(data.ranges);
const seriesAt = pointReader(data.series);

function formatted(value) {
  const plain = value === 0 || (value >= 1e-3 && value < 1e4);
  return plain ? String(value) : value.toExponential().replace("e+", "e");
}

function describe(row) {
  const parts = ["name", "operation", "kind"].map((name) => columns[name]?.[row]);
  if (columns.pass?.[row]) parts.push("extra pass");
  const others = data.groupSizes[data.groups[row]] - 1;
  const text = [...new Set(parts.filter(Boolean))].join(" · ") || `${data.noun} ${columns[data.noun][row]}`;
  return others ? `${text} and ${whole(others)} beside it` : text;
}

// Calls `move` with -1 or 1 for two arrow keys. Every other key is left to the browser.
function onArrows(element, keys, move) {
  element.addEventListener("keydown", (event) => {
    if (!keys.includes(event.key) || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    move(event.key === keys[0] ? -1 : 1);
  });
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
