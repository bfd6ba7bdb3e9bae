// The timeline: the selected tensor over the whole run and close up, with the findings and alerts.
const CLOSE_UP = 48; // buckets
const buckets = data.firstSteps.map((_, bucket) => bucket);
const hasTimeline = data.series.length > 0 || data.events.some((event) => "message" in event);
const bucketOf = (step) => Math.max(data.firstSteps.findLastIndex((first) => first <= step), 0);
let stepCursors = [];

function pointsAt(bucket) {
  return view.selected === null ? [] : seriesAt(data.groups[view.selected] * buckets.length + bucket);
}

function drawSteps() {
  byId("over-steps").hidden = !hasTimeline;
  if (!hasTimeline) return;
  byId("chosen").textContent = view.selected === null || !data.series.length ? "" : describe(view.selected);
  const hasCloseUp = buckets.length > CLOSE_UP;
  byId("close-up").classList.toggle("absent", !hasCloseUp);
  const start = clamp(view.bucket - CLOSE_UP / 2, 0, buckets.length - CLOSE_UP);
  const near = hasCloseUp ? buckets.slice(start, start + CLOSE_UP) : [];
  stepCursors = [drawBuckets(byId("steps"), buckets, near)];
  if (hasCloseUp) stepCursors.push(drawBuckets(byId("close-up"), near, []));
  pointAtStep(view.bucket);
}

// Draws some buckets on an axis that is linear in steps. Returns a function that moves its cursor.
function drawBuckets(svg, chosen, shaded) {
  const chart = new Chart(svg, chosen.map(pointsAt), { height: everyRow.length ? 250 : 110, margin: 18 });
  const { left, right, top, bottom } = chart;
  const [first, last] = [data.firstSteps[chosen[0]], data.lastSteps[chosen.at(-1)]];
  const pad = (last - first) / Math.max(chosen.length - 1, 1) / 2 || 1;
  const xOfStep = (step) => left + ((step - first + pad) / (last - first + 2 * pad)) * (right - left);
  const x = (bucket) => xOfStep((data.firstSteps[bucket] + data.lastSteps[bucket]) / 2);

  if (shaded.length) chart.box("window", x(shaded[0]), x(shaded.at(-1)), top, bottom);
  const stride = roundUp(((last - first) * (30 + 8 * String(last).length)) / (right - left));
  for (let i = 0, start = Math.ceil(first / stride); i < 50 && (start + i) * stride <= last; i++) {
    chart.text(xOfStep((start + i) * stride), bottom + 47, (start + i) * stride, "middle", "step");
  }
  chart.text(2, bottom + 47, "step", "start");
  chart.drawRanges((i) => x(chosen[i]), (right - left) / chosen.length);
  data.sides.forEach((_, run) => {
    const corners = chosen.filter((_, i) => chart.items[i][run]?.peak);
    const line = corners.map((bucket) => `${x(bucket).toFixed(1)} ${chart.y(pointsAt(bucket)[run].peak).toFixed(1)}`);
    if (line.length) chart.path(`curve side${run}`, `M${line.join("L")}`);
  });
  for (const event of data.events.filter(({ step }) => step >= first && step <= last)) {
    drawEvent(chart, event, xOfStep(event.step));
  }

  const nearest = (event) => {
    const at = chart.xOf(event);
    return chosen.reduce((a, b) => (Math.abs(x(b) - at) < Math.abs(x(a) - at) ? b : a));
  };
  svg.onpointermove = (event) => pointAtStep(nearest(event));
  svg.onpointerleave = () => pointAtStep(view.bucket);
  svg.onclick = (event) => chooseStep(nearest(event));
  const cursor = chart.path("cursor", "");
  return (bucket) => cursor.setAttribute("d", chosen.includes(bucket) ? chart.vertical(x(bucket)) : "");
}

function drawEvent(chart, event, x) {
  if (event.type === "onset") {
    chart.path("onset", `M${x} 14V${chart.bottom}`, 1.5);
    chart.text(clamp(x, 75, chart.right - 60), 10, `growth begins, step ${event.step}`, "middle", "onset-label");
  } else if (event.type !== "finding") {
    chart.path(`mark ${event.type}`, `M${x} ${chart.bottom + 25}l5 5l-5 5l-5 -5z`);
  }
}

function eventText(event) {
  const name = "group" in event ? describe(data.groups.indexOf(event.group)) : event.name;
  return [event.label, name, event.message].filter(Boolean).join(": ");
}

function pointAtStep(bucket) {
  for (const moveCursor of stepCursors) moveCursor(bucket);
  const [first, last] = [data.firstSteps[bucket], data.lastSteps[bucket]];
  const values = pointsAt(bucket).map(({ peak, typical, nan, inf }, run) => {
    const parts = [nan && "NaN", inf && "Inf"];
    if (peak !== null) parts.push(`largest ${nan || inf ? "finite " : ""}${formatted(peak)}`);
    if (typical !== null) parts.push(`typical ${formatted(typical)}`);
    return (data.sides.length > 1 ? `${"ab"[run]}: ` : "") + (parts.filter(Boolean).join(", ") || "no record");
  });
  const readout = byId("step-readout");
  readout.replaceChildren();
  add(readout, "b", {}, first === last ? `step ${first}` : `steps ${first} to ${last}`);
  add(readout, "span", {}, ` ${values.join("; ")}`);
  add(readout, "br");
  const here = data.events.filter(({ step }) => step >= first && step <= last).map(eventText);
  const more = here.length > 2 ? [`and ${here.length - 2} more`] : [];
  add(readout, "span", { class: "quiet" }, [...here.slice(0, 2), ...more].join("; "));
}

function chooseStep(bucket) {
  view.bucket = clamp(bucket, 0, buckets.length - 1);
  drawSteps();
}

// Lists the events. The list is one stop for the Tab key, however long it is.
function listEvents(show) {
  const buttons = data.events.map((event, i) => {
    const button = add(add(byId("events"), "li"), "button", { class: event.type, tabindex: i ? -1 : 0 });
    add(button, "b", {}, `step ${event.step}`);
    add(button, "span", {}, ` ${eventText(event)}`);
    button.onclick = () => show(event);
    button.onfocus = () => buttons.forEach((other) => (other.tabIndex = other === button ? 0 : -1));
    onArrows(button, ["ArrowUp", "ArrowDown"], (by) => buttons[i + by]?.focus());
    return button;
  });
}
