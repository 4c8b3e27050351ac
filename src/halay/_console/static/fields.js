// A form's fields, each with its label, its hint, and a place for what the console has against it.

import { h, newId, setMessage } from "./dom.js";
import { alertBox, press } from "./widgets.js";

export function textInput(attributes = {}) {
  return h("input", { type: "text", autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });
}

export function numberInput(attributes = {}) {
  return h("input", { type: "number", step: 1, ...attributes });
}

// Text that is no number reads as empty. Either way the console refuses the null, or takes it for the default.
export function numberOf(text) {
  return text === "" ? null : Number(text);
}

export function choices(type, name, options) {
  const choice = ([value, title, detail]) => {
    const words = h("span", {}, title, detail && h("small", {}, detail));
    return h("label", { class: "choice" }, h("input", { type, name, value }), words);
  };
  return h("div", { class: "choices" }, options.map(choice));
}

export class Fields {
  #fields = new Map();
  // For an error that belongs to no field.
  problem = alertBox();

  // `content` is a control, or an element with one in it.
  add(name, label, content, hint = "") {
    const control = content.matches("input, select, textarea") ? content : content.querySelector("input, select");
    control.id = newId();
    control.name = name;
    const element = h("div", { class: "field" }, h("label", { for: control.id }, label), content);
    return this.#register(name, element, control, hint);
  }

  addGroup(name, label, content, hint = "") {
    const element = h("fieldset", { class: "field" }, h("legend", {}, label), content);
    return this.#register(name, element, element, hint);
  }

  // The browser checks the numbers, and the console all else.
  form(submit, action, ...content) {
    const onsubmit = (event) => {
      event.preventDefault();
      press(submit, action);
    };
    return h("form", { onsubmit }, ...content);
  }

  clear() {
    setMessage(this.problem, "");
    for (const field of this.#fields.values()) this.#mark(field, "");
  }

  show(error) {
    this.clear();
    const field = this.#fields.get(error.field);
    if (!field || field.element.closest("[hidden]")) {
      setMessage(this.problem, error.message);
      this.problem.scrollIntoView({ block: "nearest" });
      return;
    }
    this.#mark(field, error.message);
    field.element.closest("details")?.setAttribute("open", "");
    field.element.querySelector("input, select, textarea, button").focus({ preventScroll: true });
    field.element.scrollIntoView({ block: "center" });
  }

  #register(name, element, control, hint) {
    const help = h("p", { class: "hint", id: newId(), hidden: !hint }, hint);
    const error = h("p", { class: "field-error", id: newId(), role: "alert", hidden: true });
    const field = { element, control, error };
    control.setAttribute("aria-describedby", `${error.id} ${help.id}`);
    element.append(error, help);
    element.addEventListener("input", () => this.#mark(field, ""));
    this.#fields.set(name, field);
    return element;
  }

  #mark({ control, error }, message) {
    setMessage(error, message);
    control.ariaInvalid = message ? "true" : null;
  }
}
