// A chart of magnitudes on a logarithmic axis, which always reaches the largest and the least of them.
// Each item is a list of points, one for each run.
class Chart {
  // `always` are magnitudes that the axis takes in, whatever the items.
  constructor(svg, items, { height, margin, always = [] }) {
    this.svg = svg;
    this.items = items;
    const width = svg.getBoundingClientRect().width;
    Object.assign(this, { left: 54, right: width - margin, top: 36, bottom: height - 50 });
    svg.replaceChildren();
    svg.setAttribute("height", height);

    const magnitudes = items.flat().flatMap(({ peak, typical }) => [peak, typical]);
    const levels = [...magnitudes, ...always].filter(Boolean).map(Math.log10);
    this.hasAxis = levels.length > 0;
    if (!this.hasAxis) levels.push(0);
    this.low = Math.floor(levels.reduce((a, b) => Math.min(a, b)) - 0.05);
    this.high = Math.ceil(levels.reduce((a, b) => Math.max(a, b)) + 0.05);
    if (this.hasAxis) this.#drawAxis();
    this.text(this.left - 4, this.top - 9, "NaN, Inf", "end");
    this.text(this.left - 6, this.bottom + 16, "all 0", "end");
  }

  y(magnitude) {
    return this.#yOfLevel(Math.log10(magnitude));
  }

  #yOfLevel(level) {
    return this.bottom - ((level - this.low) / (this.high - this.low)) * (this.bottom - this.top);
  }

  path(name, d, width = 1) {
    return add(this.svg, "path", { class: name, d, "stroke-width": width });
  }

  text(x, y, words, anchor = "middle", name = "") {
    return add(this.svg, "text", { x, y, "text-anchor": anchor, class: name }, words);
  }

  box(name, from, to, y0, y1) {
    this.path(name, `M${from} ${y0}H${to}V${y1}H${from}z`);
  }

  vertical(x) {
    return `M${x} ${this.top - 4}V${this.bottom + 4}`;
  }

  xOf(event) {
    return event.clientX - this.svg.getBoundingClientRect().left;
  }

  #drawAxis() {
    const { left, right, top, bottom } = this;
    const stride = roundUp(((this.high - this.low) * 18) / (bottom - top));
    for (let level = Math.ceil(this.low / stride) * stride; level <= this.high; level += stride) {
      const y = this.#yOfLevel(level);
      this.path("grid", `M${left} ${y}H${right}`);
      this.text(left - 6, y + 4, level ? `1e${level}` : "1", "end", "level").dataset.y = y;
    }
    const [smallest, , largest] = data.limits.float16.map((limit) => clamp(this.y(limit), top, bottom));
    this.box("outside", left, right, top, largest);
    this.box("outside", left, right, smallest, bottom);
    for (const [name, limits] of Object.entries(data.limits)) {
      for (const y of [this.y(limits[0]), this.y(limits[2])]) {
        if (y >= top && y <= bottom) this.path(`limit ${name}`, `M${left} ${y}H${right}`);
      }
    }
  }

  // Draws item i at x(i), in a slot of this width.
  drawRanges(x, slot) {
    const runs = data.sides.length;
    // Where two bars do not fit side by side, the second run is a dash at its peak.
    const apart = slot >= 5;
    const thickness = apart ? Math.min((0.8 * slot) / runs, 14) : Math.max(slot, 1);
    const r = clamp(thickness / 2, 2.5, 5);
    for (let run = 0; run < runs; run++) {
      let [bars, alarms, zeros] = ["", "", ""];
      this.items.forEach((item, i) => {
        if (!item.length) return;
        const { peak, typical, nan, inf } = item[run];
        const at = (x(i) + (run - (runs - 1) / 2) * thickness * apart).toFixed(1);
        if (peak) {
          const end = Math.max(this.y(((apart || !run) && typical) || peak), this.y(peak) + 2);
          bars += `M${at} ${this.y(peak).toFixed(1)}V${end.toFixed(1)}`;
        }
        if (nan || inf) alarms += `M${at} ${this.top - 13 - r}l${r} ${2 * r}h${-2 * r}z`;
        else if (peak === 0) zeros += `M${at} ${this.bottom + 12 - r}a${r} ${r} 0 1 0 .01 0`;
      });
      this.path(`range side${run}`, bars, thickness);
      this.path(`mark side${run}`, alarms);
      this.path(`hollow side${run}`, zeros);
    }
    const ticks = this.items.map((item, i) => (item[0]?.found ? `M${x(i).toFixed(1)} ${this.bottom + 19}v5` : ""));
    this.path("alarm", ticks.join(""), clamp(slot, 2, 40));
  }
}

// Returns the least of 1, 2, 5, 10, 20... that is at least `value`.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 5, 10].map((factor) => factor * power).find((round) => round >= value);
}
