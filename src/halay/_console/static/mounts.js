// The rows of the form in which storage is mounted.

import { h, setText } from "./dom.js";
import { emptyMount } from "./draft.js";
import { textInput } from "./fields.js";
import { button } from "./widgets.js";

const SOURCES = { local: ["Folder", "~/project"], kubernetes: ["Volume claim", "training-data"] };

// It changes `mounts` in place, and tells of that with an input event.
export function mountRows(mounts) {
  const rows = h("div", { class: "mounts" });
  const add = button("Add a mount", addRow, { class: "small" });
  const element = h("div", { class: "mounts" }, rows, h("div", {}, add));
  let provider = "local";

  function row(mount) {
    const bound = (input, key, property) => {
      input[property] = mount[key];
      input.addEventListener("input", () => (mount[key] = input[property]));
      return input;
    };
    const source = bound(textInput({ class: "source" }), "source", "value");
    const target = bound(textInput({ placeholder: "/workspace" }), "target", "value");
    const own = h(
      "div",
      { class: "mount" },
      h("label", {}, h("span"), source),
      h("label", {}, h("span", {}, "Path in the nodes"), target),
      h("label", { class: "tick" }, bound(h("input", { type: "checkbox" }), "readOnly", "checked"), "Read-only"),
      button("Remove", remove, { class: "quiet", "aria-label": "Remove this mount" }),
    );

    function remove() {
      mounts.splice(mounts.indexOf(mount), 1);
      own.remove();
      add.focus();
      element.dispatchEvent(new Event("input", { bubbles: true }));
    }

    return own;
  }

  function addRow() {
    mounts.push(emptyMount());
    rows.append(row(mounts.at(-1)));
    setProvider(provider);
    rows.lastChild.querySelector("input").focus();
  }

  function setProvider(name) {
    provider = name;
    for (const source of rows.querySelectorAll(".source")) {
      setText(source.previousSibling, SOURCES[name][0]);
      source.placeholder = SOURCES[name][1];
    }
  }

  rows.append(...mounts.map(row));
  return { element, setProvider };
}
