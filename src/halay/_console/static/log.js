// The pane with a job's output. It follows the end, unless the user has scrolled up.

import { h, setText } from "./dom.js";
import { Terminal } from "./terminal.js";

const MOST_LINES = 2000;

export function logPane() {
  const [lines, last] = [h("div", { class: "log-lines" }), h("div", { class: "log-last" })];
  const cut = h("div", { class: "log-cut" }, "Earlier output is in ~/.halay-job/log on the launcher node.");
  // A screen reader must not read out every line of a training run.
  const attributes = { class: "terminal log", tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output" };
  const element = h("div", attributes, cut, lines, last);
  let terminal = new Terminal();
  let follows = true;
  let lastTop = 0;

  // Being away from the end is not enough to tell: lines wrap anew when the window narrows.
  function noteScrolling() {
    if (element.scrollHeight - element.scrollTop - element.clientHeight < 10) follows = true;
    else if (element.scrollTop < lastTop) follows = false;
    lastTop = element.scrollTop;
  }

  function follow() {
    if (follows) element.scrollTop = element.scrollHeight;
    lastTop = element.scrollTop;
  }

  element.addEventListener("scroll", noteScrolling);
  new ResizeObserver(follow).observe(element);
  return {
    element,
    reset(isCut) {
      terminal = new Terminal();
      lines.replaceChildren();
      last.replaceChildren();
      cut.hidden = !isCut;
      follows = true;
    },
    append(text) {
      if (!text) return;
      noteScrolling();
      const added = terminal.write(text);
      if (lines.childElementCount + added.length > MOST_LINES) cut.hidden = false;
      lines.append(...added.slice(-MOST_LINES).map((line) => h("div", {}, line)));
      for (let excess = lines.childElementCount - MOST_LINES; excess > 0; excess--) lines.firstChild.remove();
      setText(last, terminal.line);
      follow();
    },
  };
}
