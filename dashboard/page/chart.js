// A chart of values over time, with confidence bands. The pointer or the arrow keys read out one
// moment, and a label sums it up for those who cannot see it.

/** @import { Estimate } from "./types.js" */
import { html, onResize, render, svg } from "./dom.js";

/**
 * @typedef {object} Plot
 * @property {number[]} times In order.
 * @property {(Estimate | null)[][]} values For each series, one for each time. Null is a gap.
 * @property {number} from
 * @property {number} to
 * @property {(time: number) => string} tick Labels the time axis.
 * @property {(time: number) => string} when Labels the moment that is read out.
 * @property {string} caption
 * @property {string[]} summary For each series, shown while no moment is chosen.
 * @property {boolean} [unfinished] The last value is still growing.
 */

/**
 * @typedef {object} Options
 * @property {string} title
 * @property {{name: string, tone: string}[]} series
 * @property {(value: number) => string} format
 * @property {number} least The lowest top of the axis, so that a trickle does not look like a flood.
 * @property {number} [base] 1024 makes the axis round in binary units.
 */

const HEIGHT = 164;
const [LEFT, RIGHT, TOP, BOTTOM] = [72, 4, 10, 22];

export class Chart {
  /** @type {Plot?} */
  #plot = null;
  /** A time and not an index, since a live chart slides. @type {number?} */
  #chosen = null;
  #options;
  #legend = html("p", { class: "legend" });
  #area = html("div", { class: "plot", role: "img", tabindex: 0 });
  #spoken = html("p", { class: "unseen", role: "status" });

  /**
   * @param {HTMLElement} parent
   * @param {Options} options
   */
  constructor(parent, options) {
    this.#options = options;
    parent.append(this.#legend, this.#area, this.#spoken);
    onResize(this.#area, () => this.#draw());
    parent.addEventListener("pointermove", (event) => this.#point(event));
    parent.addEventListener("pointerdown", (event) => this.#point(event));
    parent.addEventListener("keydown", (event) => this.#step(event));
    parent.addEventListener("mouseleave", () => this.#choose(null));
    parent.addEventListener("focusout", () => this.#choose(null));
  }

  /** @param {Plot} plot */
  show(plot) {
    this.#plot = plot;
    this.#draw();
  }

  /** @param {number?} time */
  #choose(time) {
    if (time === this.#chosen) return;
    this.#chosen = time;
    this.#draw();
  }

  /** @param {PointerEvent} event */
  #point({ clientX }) {
    if (!this.#plot?.times.length) return;
    const { times, from, to } = this.#plot;
    const { left, width } = this.#area.getBoundingClientRect();
    const time = from + ((clientX - left - LEFT) / (width - LEFT - RIGHT)) * (to - from);
    this.#choose(times.reduce((a, b) => (Math.abs(a - time) < Math.abs(b - time) ? a : b)));
  }

  /** @param {KeyboardEvent} event */
  #step(event) {
    const times = this.#plot?.times ?? [];
    const last = times.length - 1;
    const index = this.#chosen === null ? times.length : times.indexOf(this.#chosen);
    const next = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: last }[event.key];
    if (next === undefined || last < 0 || event.altKey) return;
    event.preventDefault();
    this.#choose(times[Math.max(0, Math.min(last, next))]);
    this.#spoken.textContent = [...this.#legend.children].map((it) => it.textContent).join(", ");
  }

  #draw() {
    const plot = this.#plot;
    if (!plot) return;
    const { title, series, format } = this.#options;
    const index = plot.times.indexOf(this.#chosen ?? NaN);
    const keys = series.map(({ name, tone }, at) => {
      const value = index < 0 ? plot.summary[at] : withInterval(plot.values[at][index], format);
      return html("span", { class: `key ${tone}` }, `${name} `, html("b", {}, value));
    });
    const caption = index < 0 ? plot.caption : plot.when(plot.times[index]);
    render(this.#legend, ...keys, html("span", { class: "caption" }, caption));

    const facts = series.map(({ name }, at) => {
      const peak = Math.max(0, ...plot.values[at].map((it) => it?.estimate ?? 0));
      return `${name} ${plot.summary[at]}, peak ${format(peak)}.`;
    });
    this.#area.setAttribute(
      "aria-label",
      `${title}, ${plot.caption}. ${facts.join(" ")} The arrow keys read each value.`,
    );
    const width = this.#area.clientWidth;
    if (width) render(this.#area, picture(plot, this.#options, width, index));
  }
}

/** @type {(value: Estimate?, format: Options["format"]) => string} */
export function withInterval(value, format) {
  if (!value) return "–";
  const { estimate, lower, upper } = value;
  return lower === upper
    ? format(estimate)
    : `≈ ${format(estimate)} (${format(lower)} to ${format(upper)})`;
}

/** @type {(plot: Plot, options: Options, width: number, chosen: number) => Element} */
function picture(plot, { series, format, least, base = 1000 }, width, chosen) {
  const { times, values, from, to } = plot;
  const top = roundUp(Math.max(least, ...values.flat().map((it) => it?.upper ?? 0)), base);
  /** @param {number} time */
  const x = (time) => LEFT + ((time - from) / (to - from)) * (width - LEFT - RIGHT);
  /** @param {number} value */
  const y = (value) => TOP + (1 - Math.max(0, value) / top) * (HEIGHT - TOP - BOTTOM);

  const grid = [0, top / 2, top].flatMap((value) => [
    svg("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
    svg(
      "text",
      { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" },
      value ? format(value) : "0",
    ),
  ]);
  const ticks = ["start", "middle", "end"].map((anchor, at) => {
    const time = from + ((to - from) * at) / 2;
    return svg("text", { x: x(time), y: HEIGHT - 4, "text-anchor": anchor }, plot.tick(time));
  });

  /** @type {(run: Run, pick: (value: Estimate) => number) => string[]} */
  const trace = (run, pick) =>
    run.map((it) => `${x(it.time).toFixed(1)},${y(pick(it)).toFixed(1)}`);
  /** @param {Run} run */
  const shapes = (run) => {
    const line = trace(run, (it) => it.estimate);
    // A fill under the line would be mistaken for the band, so a chart has one or the other.
    const banded = run.some((it) => it.lower !== it.upper);
    const outline = [
      ...trace(run, (it) => it.upper),
      ...trace(run, (it) => (banded ? it.lower : 0)).reverse(),
    ];
    return [
      svg("polygon", { class: banded ? "band" : "fill", points: outline.join(" ") }),
      svg("polyline", { points: (plot.unfinished ? line.slice(0, -1) : line).join(" ") }),
      plot.unfinished && svg("polyline", { class: "unfinished", points: line.slice(-2).join(" ") }),
    ];
  };
  const marked = chosen < 0 ? times.length - 1 : chosen;
  const layers = series.map(({ tone }, at) => {
    const value = values[at][marked];
    const dot = value && svg("circle", { cx: x(times[marked]), cy: y(value.estimate), r: 3 });
    return svg("g", { class: tone }, ...runs(times, values[at]).flatMap(shapes), dot);
  });
  const cursor =
    chosen >= 0 && svg("path", { class: "cursor", d: `M${x(times[chosen])},${TOP}V${y(0)}` });
  return svg(
    "svg",
    { width, height: HEIGHT, "aria-hidden": "true" },
    ...grid,
    ...ticks,
    ...layers.reverse(),
    cursor,
  );
}

/** A stretch with no gap. @typedef {(Estimate & {time: number})[]} Run */

/** @type {(times: number[], values: (Estimate | null)[]) => Run[]} */
function runs(times, values) {
  /** @type {Run[]} */
  const all = [[]];
  values.forEach((value, index) =>
    value ? all[all.length - 1].push({ ...value, time: times[index] }) : all.push([]),
  );
  return all.filter((run) => run.length);
}

/** The next number that is round, and whose half is too. @type {(value: number, base: number) => number} */
function roundUp(value, base) {
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  const steps = [1, 2, 4, 6, 8, 10, 16, 20, 30, 40, 60, 80, 100, 160, 200, 300, 400, 600, 800];
  return unit * (steps.find((step) => step * unit >= value) ?? base);
}

/** @type {(value: number) => Estimate} */
export const exactly = (value) => ({ estimate: value, lower: value, upper: value });
