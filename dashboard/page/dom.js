// Builds and updates elements. A string always becomes a text node, so none is read as markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

/** @param {string} id */
export function byId(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page has no #${id}`);
  return element;
}

/** An input or a select. @param {string} id */
export const control = (id) => /** @type {HTMLInputElement} */ (byId(id));

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => Element} */
export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

/** @type {typeof html} */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * Makes `parent` hold `children`, changing only what differs, so that focus, scrolling and
 * selected text survive a refresh. Listeners are not carried over: use `onPress`.
 * @param {Element} parent
 * @param {...Child} children
 */
export function render(parent, ...children) {
  const old = [...parent.childNodes];
  const fresh = nodes(children);
  fresh.forEach((node, index) => (old[index] ? patch(old[index], node) : parent.append(node)));
  for (const node of old.slice(fresh.length)) node.remove();
}

/**
 * Calls `action` with the value of `data-NAME` when an element that has it is pressed.
 * @param {string} name
 * @param {(value: string) => void} action
 */
export function onPress(name, action) {
  document.addEventListener("click", ({ target }) => {
    const pressed = target instanceof Element && target.closest(`[data-${name}]`);
    if (pressed) action(pressed.getAttribute(`data-${name}`) ?? "");
  });
}

/**
 * Calls `action` once `element` has a width, and whenever its size changes.
 * @param {Element} element
 * @param {() => void} action
 */
export function onResize(element, action) {
  // Drawing inside the observer's callback would resize what it observes.
  new ResizeObserver(() => requestAnimationFrame(action)).observe(element);
}

/** @type {(element: Element, attributes: Attributes, children: Child[]) => Element} */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value !== null && value !== undefined)
      element.setAttribute(name, String(value));
  }
  element.append(...nodes(children));
  return element;
}

/** @param {Child[]} children */
function nodes(children) {
  return children.flatMap((child) =>
    !child ? [] : [typeof child === "string" ? new Text(child) : child],
  );
}

/** @type {(old: ChildNode, fresh: Node) => void} */
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || !(old instanceof Element && fresh instanceof Element)) {
    old.replaceWith(fresh);
    return;
  }
  for (const name of old.getAttributeNames())
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  render(old, ...fresh.childNodes);
}
