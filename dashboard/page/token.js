// The admin token: keeps it for this tab, and asks for it when the node refuses a request.

import { byId, control } from "./dom.js";
import { recall, remember } from "./storage.js";

const KEY = "farspan-token";
let token = recall("sessionStorage", KEY);

/** Shared by every refused request, so that the form shows once. @type {Promise<void>?} */
let asking = null;

/** The value of the Authorization header, if there is a token. */
export function authorization() {
  // A header is a string of bytes, and fetch throws on any wider character.
  return token && `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
}

/** Resolves when the user has entered a token. @returns {Promise<void>} */
export function askForToken() {
  return (asking ??= new Promise((resolve) => {
    const [form, input] = [byId("login"), control("token")];
    byId("login-error").textContent = token ? "The node refused that token." : "";
    form.hidden = false;
    input.focus();
    form.onsubmit = (event) => {
      event.preventDefault();
      token = input.value.trim();
      remember("sessionStorage", KEY, token);
      input.value = "";
      form.hidden = true;
      asking = null;
      resolve();
    };
  }));
}
