// Light or dark. The page follows the system unless the toggle has chosen the other one.

import { byId } from "./dom.js";
import { recall, remember } from "./storage.js";

const KEY = "farspan-theme";
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const system = () => (prefersDark.matches ? "dark" : "light");
let chosen = recall("localStorage", KEY) ?? "";

function apply() {
  document.documentElement.dataset.theme = chosen;
  byId("theme").setAttribute("aria-pressed", String((chosen || system()) === "dark"));
}

byId("theme").addEventListener("click", () => {
  const next = (chosen || system()) === "dark" ? "light" : "dark";
  chosen = next === system() ? "" : next;
  remember("localStorage", KEY, chosen);
  apply();
});
prefersDark.addEventListener("change", apply);
apply();
