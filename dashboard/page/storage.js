// Web storage that never throws. A browser that blocks cookies denies even the property.

/** @typedef {"localStorage" | "sessionStorage"} Area */

/** @type {(area: Area, key: string) => string?} */
export function recall(area, key) {
  try {
    return window[area].getItem(key);
  } catch {
    return null;
  }
}

/** @type {(area: Area, key: string, value: string) => void} */
export function remember(area, key, value) {
  try {
    window[area].setItem(key, value);
  } catch {
    // The value then lasts as long as the page.
  }
}
