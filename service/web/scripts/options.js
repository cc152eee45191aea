// The options: a purpose sets some, and each is offered only while it has an effect.

import { element } from "./view.js";

const form = element("options");
let kind = "convert";

function update() {
  const valueOf = (name) => (name === "kind" ? kind : form.elements[name].value);
  for (const part of form.querySelectorAll("[data-needs]")) {
    part.hidden = !Object.entries(JSON.parse(part.dataset.needs)).every(([name, values]) => values.includes(valueOf(name)));
    for (const control of part.querySelectorAll("[name]")) control.disabled = part.hidden;
  }
  element("start").textContent = kind === "verify" ? "Verify" : "Convert";
}

/** Sets a purpose's options, and puts back those that only other purposes set. */
function adopt(purpose) {
  for (const other of form.elements.purpose) {
    for (const name of Object.keys(JSON.parse(other.dataset.options))) form.elements[name].value = form.elements[name].dataset.default;
  }
  for (const [name, value] of Object.entries(JSON.parse(purpose.dataset.options))) form.elements[name].value = value;
}

export function offerFor(task) {
  kind = task;
  update();
}

export function reset() {
  form.reset();
  update();
}

export function chosen() {
  const options = new FormData(form);
  options.delete("purpose");
  return options;
}

form.addEventListener("change", ({ target }) => {
  if (target.name === "purpose") adopt(target);
  update();
});
