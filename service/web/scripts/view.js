// Puts things on the page.

export const element = (id) => document.getElementById(id);
export const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));

/** Text from the server or the user stays text, and what is between backticks becomes code. */
export function write(place, text) {
  const parts = text.split(/`([^`\n]+)`/);
  const code = (textContent) => Object.assign(document.createElement("code"), { textContent });
  place.replaceChildren(...parts.map((part, position) => (position % 2 ? code(part) : part)));
}

let told = null;

/** Shows a message over the page, where it is in view and moves nothing. */
export function tell(text, cause = "failure") {
  told = cause;
  write(element("message-text"), text);
  element("message").hidden = false;
}

export function withdraw(...causes) {
  if (!causes.length || causes.includes(told)) element("message").hidden = true;
}

/** Wraps a handler, so that its failure is shown on the page. Work that newer work replaced has not failed. */
export const telling = (handler) => async (event) => {
  try {
    await handler(event);
  } catch (error) {
    if (error.name !== "AbortError") tell(error.message);
  }
};

const work = new Map();

/** Aborts the request that was filling this element, so that a slow response cannot replace a newer one. */
export function takeOver(place) {
  work.get(place)?.abort();
  work.set(place, new AbortController());
  return work.get(place).signal;
}

let isPressed = false;
addEventListener("pointerdown", (event) => (isPressed = event.button === 0 && !event.target.closest("select")));
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => setTimeout(() => (isPressed = false)));

/** Waits for a click to end, since it is lost if its target moves. */
export async function afterClick(signal) {
  while (isPressed) await pause(20);
  signal?.throwIfAborted();
}

/** Fills a place with what the server rendered. */
export async function fill(place, html, signal) {
  await afterClick(signal);
  keepingFocus(place, () => (place.innerHTML = html));
}

/** Gives the keyboard's focus back after a redraw: to the same link or button if it is still there, or else to the place. */
export function keepingFocus(place, redraw) {
  const focused = place.contains(document.activeElement) && document.activeElement;
  redraw();
  if (!focused || focused.isConnected) return;
  const isSame = (each) => each.href === focused.href && each.textContent === focused.textContent;
  ([...place.querySelectorAll(focused.tagName)].find(isSame) ?? place).focus({ preventScroll: true });
}

/** Marks a control as being at fault, with the reason in `note`. An empty reason removes the mark. */
export function mark(control, note, reason) {
  control.ariaInvalid = reason ? "true" : null;
  write(note, reason);
  note.hidden = !reason;
}

export function bringIntoView(control) {
  const folded = control.closest("details");
  if (folded) folded.open = true;
  control.scrollIntoView({ block: "center" });
  control.focus({ preventScroll: true });
}

export const copyOf = (template) => element(template).content.firstElementChild.cloneNode(true);
