// Polls the node's status, and starts the other panels once it has answered.

/** @import { Status } from "./types.js" */
import { explain, get } from "./requests.js";
import { byId, render } from "./dom.js";
import { startHistory } from "./history.js";
import { showLive } from "./live.js";
import { startMesh } from "./mesh.js";
import { showPostgres } from "./postgres.js";
import { repeat } from "./schedule.js";
import { startSearch } from "./search.js";
import { showServices } from "./services.js";
import { startShield } from "./shield.js";
import { startTail } from "./tail.js";
import { setState } from "./widgets.js";

const POLL_MS = 2000;

repeat(POLL_MS, () => get("status").then(showStatus, showOutage));

/** @param {Status} status */
function showStatus(status) {
  document.title = `${status.node} · farspan`;
  render(byId("node"), status.node);
  render(byId("about"), `farspan ${status.version} · worker ${status.pid} · times are local`);
  setState("connection", "good", "Live");
  banner("unreachable", null);
  banner("records-error", status.records.error && `Flow records: ${status.records.error}`);
  if (byId("panels").hidden) {
    byId("panels").hidden = false;
    startMesh();
    startHistory();
    startShield();
    startSearch();
    startTail();
  }
  showLive(status);
  showServices(status);
  showPostgres(status);
}

/** @param {unknown} error */
function showOutage(error) {
  setState("connection", "bad", "Unreachable");
  banner("unreachable", `${explain(error)} This page keeps trying, and is out of date until then.`);
  showLive(null);
}

/** @type {(id: string, text: string?) => void} */
function banner(id, text) {
  byId(id).hidden = !text;
  render(byId(id), text);
}
