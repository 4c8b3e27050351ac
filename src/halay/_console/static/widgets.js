// The small parts that several views share.

import { h, newId, setText } from "./dom.js";

const TONES = {
  good: ["running", "succeeded"],
  busy: ["creating", "changing", "starting", "stopping", "deleting"],
  warning: ["degraded", "unknown", "lost", "busy", "starved", "suspended"],
  bad: ["dead", "failed", "frozen", "unreachable"],
};

export function badge(state = "") {
  return setBadge(h("span"), state);
}

export function setBadge(element, state) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(state.toLowerCase()));
  element.className = `badge tone-${tone ?? "plain"}`;
  element.hidden = !state;
  setText(element, state.charAt(0).toUpperCase() + state.slice(1));
  return element;
}

// A button is never `disabled`, which would take the focus from a user who has just pressed it.
export function button(label, action, attributes = {}) {
  const element = h("button", { type: "button", ...attributes }, label);
  element.addEventListener("click", () => press(element, action));
  return element;
}

export async function press(element, action) {
  if (element.ariaDisabled === "true" || element.classList.contains("busy")) return;
  const outcome = action();
  if (!(outcome instanceof Promise)) return;
  setBusy(element, true);
  try {
    await outcome;
  } finally {
    setBusy(element, false);
  }
}

export function setBusy(element, isBusy) {
  element.classList.toggle("busy", isBusy);
  element.ariaBusy = isBusy ? "true" : null;
}

export function setEnabled(element, isEnabled) {
  element.ariaDisabled = isEnabled ? null : "true";
}

export function alertBox(tone = "bad") {
  return h("p", { class: `notice tone-${tone}`, role: "alert", hidden: true });
}

export function card(title, extras, ...content) {
  const id = newId();
  const head = h("div", { class: "card-head" }, h("h2", { id }, title), extras);
  return h("section", { class: "card", "aria-labelledby": id }, head, ...content);
}

export function table(label, headings, body) {
  const cell = (text) => h("th", { scope: "col" }, text || h("span", { class: "unseen" }, "Actions"));
  const head = h("thead", {}, h("tr", {}, headings.map(cell)));
  return h("div", { class: "table-frame" }, h("table", { "aria-label": label }, head, body));
}

export function emptyState(heading, text, ...actions) {
  const logo = h("img", { src: "/static/logo.svg", alt: "", width: 44, height: 44 });
  return h("div", { class: "card empty" }, logo, heading, h("p", {}, text), ...actions);
}

export function loading() {
  return h("p", { class: "loading busy", role: "status" }, "Loading…");
}

export function backLink() {
  return h("a", { class: "back", href: "#/" }, "← Clusters");
}

export function copyButton(what, source) {
  const element = button("Copy", copy, { class: "small", "aria-label": `Copy ${what}` });

  function copy() {
    // A page on plain HTTP has no clipboard, unless it is on loopback.
    (navigator.clipboard?.writeText(source.textContent) ?? Promise.reject()).then(
      () => say("Copied"),
      () => {
        getSelection().selectAllChildren(source);
        say(document.execCommand("copy") ? "Copied" : "Press Ctrl-C");
      },
    );
  }

  function say(text) {
    element.textContent = text;
    setTimeout(() => (element.textContent = "Copy"), 2000);
  }

  return element;
}

// The browser keeps the focus inside it, closes it on Escape, and then gives the focus back.
export function openDialog(title, content, kind = "") {
  const id = newId();
  const dialog = h("dialog", { class: kind, "aria-labelledby": id }, h("h2", { id }, title), content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export function showText(title, text, ...buttons) {
  const content = h("pre", { class: "terminal", tabindex: 0, role: "region", "aria-label": title }, text);
  const close = button("Close", () => dialog.close(), { autofocus: true });
  const actions = h("div", { class: "actions" }, copyButton("the text", content), ...buttons, close);
  const dialog = openDialog(title, [content, actions], "wide");
  return content;
}

export function confirmation(title, text, label) {
  return new Promise((resolve) => {
    const cancel = button("Cancel", () => dialog.close(), { autofocus: true });
    const agree = button(label, () => dialog.close("yes"), { class: "danger solid" });
    const dialog = openDialog(title, [h("p", {}, text), h("div", { class: "actions" }, cancel, agree)]);
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"));
  });
}

// For news of something that was begun in a view which has since been left. Bad news stays until it is dismissed.
export function toast(text, { tone = "good", link } = {}) {
  const dismiss = button("×", () => element.remove(), { class: "quiet small", "aria-label": "Dismiss" });
  const element = h("div", { class: `toast tone-${tone}` }, h("span", {}, text, " ", link), dismiss);
  link?.addEventListener("click", () => element.remove());
  document.getElementById("toasts").append(element);
  if (tone === "good") setTimeout(() => element.remove(), 6000);
}
