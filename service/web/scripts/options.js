// The options: a purpose sets some, each is offered only while it has an effect, and a wrong one is marked.

import { call } from "./service.js";
import { afterClick, bringIntoView, element, mark, takeOver, telling, write } from "./view.js";

const form = element("options");
const controls = [...form.querySelectorAll("[data-default]")];
const byHand = new Map(); // The user's own values, which come back when a purpose no longer overrides them.
let task = { kind: "convert", baseline: "False" };

function update() {
  const suitsTask = (control) => JSON.parse(control.parentElement.dataset.needs).kind?.includes(task.kind) ?? true;
  const sentValue = (control) => (suitsTask(control) ? control.value : control.dataset.default);
  const valueOf = (name) => task[name] ?? sentValue(form.elements[name]);
  for (const part of form.querySelectorAll("[data-needs]")) {
    part.hidden = !Object.entries(JSON.parse(part.dataset.needs)).every(([name, values]) => values.includes(valueOf(name)));
    for (const control of part.querySelectorAll("[name]")) control.disabled = part.hidden;
  }
  element("start").textContent = task.kind[0].toUpperCase() + task.kind.slice(1);
}

function adopt(purpose) {
  const wanted = JSON.parse(purpose.dataset.options);
  for (const control of controls) control.value = wanted[control.name] ?? byHand.get(control) ?? control.dataset.default;
  update();
  const spelled = (control, value) => `\`${control.name}=${value}\``;
  const notes = [...byHand].filter(([control, value]) => value !== control.dataset.default).map(([control, value]) => {
    if (control.disabled) return `Your ${spelled(control, value)} has no effect here.`;
    if (control.value === value) return `Your ${spelled(control, value)} is kept.`;
    return `This needs ${spelled(control, control.value)}, in place of your \`${value}\`.`;
  });
  write(element("options-notice"), notes.join(" "));
}

export function offerFor(kind, hasBaseline) {
  task = { kind, baseline: hasBaseline ? "True" : "False" };
  update();
}

export function reset() {
  takeOver(form);
  form.reset();
  byHand.clear();
  element("options-notice").replaceChildren();
  blame(null);
  update();
}

/** Advice is written as `name=value`, so a field takes that too. */
export function chosen() {
  const given = controls.filter((control) => !control.disabled && control.value.trim());
  return Object.fromEntries(given.map(({ name, value }) => [name, value.trim().replace(new RegExp(`^${name}=`), "")]));
}

/** Marks the options of a fault, and no others. Gives the first of them, beside which the reason is written. */
export function blame(fault) {
  const blamed = controls.filter((control) => !control.disabled && fault?.options.includes(control.name));
  for (const control of controls) mark(control, element(`fault-${control.name}`), control === blamed[0] ? fault.detail : "");
  for (const control of blamed) control.ariaInvalid = "true";
  return blamed[0];
}

async function faultOf(signal) {
  const request = { method: "POST", body: JSON.stringify(chosen()), signal, needsToken: false };
  return JSON.parse((await call("/page/options", request)).body);
}

/** Throws if the service would refuse the options, so that no file is uploaded in vain. */
export async function validate(signal) {
  takeOver(form);
  const fault = await faultOf(signal), control = blame(fault);
  if (control) bringIntoView(control);
  if (fault) throw new Error(fault.detail);
}

form.addEventListener("change", telling(async ({ target }) => {
  if (target.name === "purpose") adopt(target);
  else byHand.set(target, target.value);
  update();
  const signal = takeOver(form), fault = await faultOf(signal);
  await afterClick(signal);
  blame(fault);
}));
