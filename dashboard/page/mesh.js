// The mesh panel: the graph, the table of nodes, and the node that is selected in both.

/** @import { Mesh, Peer } from "./types.js" */
import { explain, get } from "./requests.js";
import { byId, html, onPress, onResize, render } from "./dom.js";
import * as format from "./format.js";
import { graph, LOSSY, tone } from "./graph.js";
import { repeat } from "./schedule.js";
import { aside, code, empty, row, state, table, warning } from "./widgets.js";

const POLL_MS = 3000;

/** @type {import("./widgets.js").Columns} */
const COLUMNS = [["Node"], ["Route"], ["Round trip", "number"], ["Loss", "number"]];

/** @type {Mesh?} */
let mesh = null;
/** @type {string?} */
let selected = null;

export function startMesh() {
  onResize(byId("mesh-graph"), draw);
  onPress("node", (name) => {
    selected = name === selected ? null : name;
    draw();
  });
  repeat(POLL_MS, async () => {
    try {
      mesh = /** @type {Mesh} */ (await get("mesh"));
    } catch (error) {
      return render(byId("mesh-empty"), warning(explain(error)));
    }
    mesh.nodes.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
    render(
      byId("mesh-empty"),
      !mesh.nodes.length &&
        empty(
          "No other nodes",
          "Start a mesh with ",
          code("farspan mesh init"),
          ", then add a node with ",
          code("farspan mesh invite NAME"),
          ".",
        ),
    );
    draw();
  });
}

function draw() {
  if (!mesh) return;
  const { nodes } = mesh;
  const peer = nodes.find(({ name }) => name === selected);
  byId("mesh-body").hidden = !nodes.length;
  render(byId("route"), nodes.length > 0 && headline(nodes, peer));
  render(byId("mesh-nodes"), table("nodes", COLUMNS, nodes.map(peerRow)));
  const width = byId("mesh-graph").clientWidth;
  if (width) render(byId("mesh-graph"), graph(mesh, peer?.path ?? [], peer?.name ?? null, width));
}

/** @type {(nodes: Peer[], peer?: Peer) => string} */
function headline(nodes, peer) {
  if (peer) return peer.up ? peer.path.join(" → ") : `no route to ${peer.name}`;
  const up = nodes.filter((it) => it.up).length;
  return `${up} of ${format.plural(nodes.length, "other node")} up · select one to see its route`;
}

/** @param {Peer} peer */
function peerRow(peer) {
  const { name, up, path, transport, rtt_ms, loss, last_error } = peer;
  const button = html(
    "button",
    { type: "button", class: "link", "data-node": name, "aria-pressed": String(name === selected) },
    html("b", {}, name),
  );
  const way = path.length > 2 ? `via ${path.slice(1, -1).join(", ")}` : "direct";
  return row(
    COLUMNS,
    [
      [state(tone(peer), button)],
      up
        ? [way, html("span", { class: "note" }, transport && ` · ${transport}`)]
        : [html("span", { class: "bad" }, "down"), aside(last_error)],
      [rtt_ms === null ? "–" : format.duration(rtt_ms)],
      [
        loss === null
          ? "–"
          : html("span", { class: loss >= LOSSY && "warn" }, format.percent(loss)),
      ],
    ],
    name === selected ? "selected" : undefined,
  );
}
