// Chooses the view from the address.

import { call, connection, hasToken, onTokenChange, signIn, signOut } from "./api.js";
import { clusterView } from "./cluster.js";
import { createView } from "./create.js";
import { h } from "./dom.js";
import { imagesView } from "./images.js";
import { listView } from "./list.js";
import { poll } from "./poll.js";
import { signInView, WRONG_TOKEN } from "./sign-in.js";
import { emptyState, loading } from "./widgets.js";

const byId = (id) => document.getElementById(id);
let leaving = new AbortController();
let frameworks = null;

// A view takes `signal`, which ends when it is left, and `frameworks`, which maps their names to their titles.
function choose(path, context) {
  const name = /^\/clusters\/([a-z][a-z0-9-]*)$/.exec(path)?.[1];
  if (name) return [name, clusterView(name, context)];
  if (path === "" || path === "/") return ["Clusters", listView(context)];
  if (path === "/new") return ["New cluster", createView(context)];
  if (path === "/images") return ["Images", imagesView(context)];
  const back = h("a", { class: "button", href: "#/" }, "Show clusters");
  return ["No such page", emptyState(h("h1", {}, "No such page"), "The console has nothing at this address.", back)];
}

function display(title, element) {
  document.title = `${title} · Halay`;
  byId("view").replaceChildren(element);
  scrollTo(0, 0);
  const first = element.querySelector("[autofocus]") ?? element.querySelector("h1");
  if (first?.matches("h1")) first.tabIndex = -1;
  first?.focus({ preventScroll: true });
}

async function route(problem = "") {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if (location.hash.startsWith("#token=")) {
    const candidate = location.hash.slice("#token=".length);
    history.replaceState(null, "", "#/");
    await signIn(candidate).catch((error) => (problem = error.status === 401 ? WRONG_TOKEN : error.message));
    if (signal.aborted) return;
  }
  const path = location.hash.slice(1);
  byId("navigation").hidden = !hasToken();
  byId("to-images").ariaCurrent = path === "/images" ? "page" : null;
  byId("to-clusters").ariaCurrent = path === "/images" ? null : "page";
  if (!hasToken()) display("Sign in", signInView(problem, route));
  else if (frameworks) display(...choose(path, { signal, frameworks }));
  else loadFrameworks(signal);
}

function loadFrameworks(signal) {
  display("Loading", loading());
  poll(signal, async () => {
    try {
      frameworks = new Map((await call("GET", "frameworks")).frameworks.map((each) => [each.name, each.title]));
      if (!signal.aborted) route();
    } catch (error) {
      if (error.status && !signal.aborted) {
        display("Refused", emptyState(h("h1", {}, "The console refuses this page"), error.message));
      }
    }
    return 2000;
  });
}

// Not every view asks on its own, and the warning must go when the console is back.
let reconnection;
connection.addEventListener("unreachable", () => {
  byId("offline").hidden = !hasToken();
  clearTimeout(reconnection);
  if (hasToken()) reconnection = setTimeout(() => call("GET", "frameworks").catch(() => {}), 3000);
});
connection.addEventListener("reachable", () => (byId("offline").hidden = true));
connection.addEventListener("refused", () => {
  signOut();
  route("The console has a new token. Enter it to go on.");
});
byId("sign-out").addEventListener("click", () => {
  signOut();
  route();
});
onTokenChange(route);
addEventListener("hashchange", () => route());
route();
