// Draws the mesh. A node's place depends on names alone, so nothing moves when a route changes.

/** @import { Mesh, Peer } from "./types.js" */
import { svg } from "./dom.js";
import * as format from "./format.js";

/** Loss from which a path is marked: at 1%, TCP already runs well below its rate. */
export const LOSSY = 0.01;

/** @typedef {{x: number, y: number}} Point */

/** @type {(mesh: Mesh, route: string[], selected: string?, width: number) => Element} */
export function graph({ node: here, nodes, links }, route, selected, width) {
  const names = [here, ...nodes.map(({ name }) => name)];
  // Past this many, labels collide on a ring, and spare links hide the routes.
  const crowded = names.length > (width < 480 ? 8 : 14);
  const roomy = !crowded && links.length <= (width < 480 ? 3 : 10);
  const height = names.length <= 2 ? 150 : names.length <= (width < 480 ? 3 : 6) ? 290 : 390;
  const place = crowded ? spiral : ring;
  const places = new Map(
    names.map((name, index) => {
      const { x, y } = place(index, names.length);
      return [name, { x: width / 2 + x * (width / 2 - 56), y: height / 2 + y * (height / 2 - 46) }];
    }),
  );

  const used = new Set(nodes.flatMap(({ path }) => hops(path)));
  const chosen = new Set(hops(route));
  const [lines, costs] = [svg("g"), svg("g")];
  for (const { from, to, cost_ms } of links) {
    const [a, b, key] = [places.get(from), places.get(to), pair(from, to)];
    const style = chosen.has(key) ? "chosen" : used.has(key) ? "used" : "spare";
    if (!a || !b || (crowded && style === "spare")) continue;
    const cost = format.duration(cost_ms);
    lines.append(
      svg(
        "line",
        { class: `edge ${style}`, x1: a.x, y1: a.y, x2: b.x, y2: b.y },
        svg("title", {}, `${from} – ${to}: ${cost}`),
      ),
    );
    const wanted =
      selected && !roomy ? style === "chosen" : roomy || (style === "used" && !crowded);
    if (wanted) {
      // Off the middle, where a ring's diagonals cross.
      const share = names.length > 3 && style === "spare" ? 0.4 : 0.5;
      costs.append(
        tag(cost, style, { x: a.x + (b.x - a.x) * share, y: a.y + (b.y - a.y) * share }),
      );
    }
  }

  const marks = [...places].map(([name, at], index) => {
    const peer = index ? nodes[index - 1] : null;
    const onRoute = name === selected || route.includes(name);
    const labelled = !crowded || onRoute || !peer;
    return svg(
      "g",
      {
        class: `vertex ${tone(peer)}${onRoute ? " chosen" : ""}`,
        transform: `translate(${at.x} ${at.y})`,
        "data-node": peer && name,
      },
      svg("title", {}, `${name}: ${condition(peer)}`),
      svg("circle", { class: "halo", r: labelled ? 15 : 8 }),
      svg("circle", { r: labelled ? 7 : 4 }),
      ...(labelled ? labels(name, condition(peer), at.y < height / 2 - 1) : []),
    );
  });
  const label = `The links between ${names.length} nodes. The table beside it gives each route.`;
  const style = [selected && "selecting", crowded && "crowded"].filter(Boolean).join(" ");
  // What is drawn last is on top, and no dot may cover a label.
  const [named, dots] = [true, false].map((wanted) =>
    marks.filter((mark) => Boolean(mark.querySelector("text")) === wanted),
  );
  return svg(
    "svg",
    { width, height, role: "img", "aria-label": label, class: style },
    lines,
    ...dots,
    costs,
    ...named,
  );
}

/** @type {(text: string, style: string, at: Point) => Element} */
function tag(text, style, { x, y }) {
  const width = text.length * 6.5 + 12;
  return svg(
    "g",
    { class: `cost ${style}`, transform: `translate(${x} ${y})` },
    svg("rect", { x: -width / 2, y: -9, width, height: 18, rx: 9 }),
    svg("text", { y: 4 }, text),
  );
}

/** @type {(name: string, detail: string, above: boolean) => Element[]} */
function labels(name, detail, above) {
  const short = name.length > 14 ? `${name.slice(0, 13)}…` : name;
  return [
    svg("text", { class: "name", y: above ? -33 : 29 }, short),
    svg("text", { y: above ? -19 : 43 }, detail),
  ];
}

/** @param {Peer?} peer */
export function tone(peer) {
  if (!peer) return "here";
  if (!peer.up) return "bad";
  return (peer.loss ?? 0) >= LOSSY ? "warn" : "good";
}

/** @param {Peer?} peer */
function condition(peer) {
  if (!peer) return "this node";
  if (!peer.up) return "down";
  const delay = peer.rtt_ms === null ? "up" : format.duration(peer.rtt_ms);
  return peer.loss && peer.loss >= 0.001 ? `${delay} · ${format.percent(peer.loss)} loss` : delay;
}

/** Within the unit circle, with the first on the left. @type {(index: number, total: number) => Point} */
function ring(index, total) {
  const angle = (2 * Math.PI * index) / total;
  return { x: -Math.cos(angle), y: -Math.sin(angle) };
}

/** Even spacing by the golden angle, with the first in the middle. @type {typeof ring} */
function spiral(index, total) {
  const angle = index * Math.PI * (3 - Math.sqrt(5));
  const radius = index && Math.sqrt(0.1 + (0.9 * index) / total);
  return { x: radius * Math.cos(angle), y: radius * Math.sin(angle) };
}

/** @type {(a: string, b: string) => string} */
const pair = (a, b) => JSON.stringify([a, b].sort());

/** @param {string[]} path */
const hops = (path) => path.slice(1).map((name, index) => pair(path[index], name));
