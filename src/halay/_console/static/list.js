// The list of clusters.

import { call } from "./api.js";
import { h, keyedList, setMessage, setText } from "./dom.js";
import { age, providerTitle } from "./format.js";
import { poll } from "./poll.js";
import { alertBox, badge, emptyState, loading, setBadge, table } from "./widgets.js";

export function listView({ signal, frameworks }) {
  const body = h("tbody");
  const headings = ["Name", "Status", "Nodes", "Framework", "Image", "Runs on", "Created"];
  const full = h("div", { class: "card", hidden: true }, table("Clusters", headings, body));
  const empty = emptyState(
    h("h2", {}, "No clusters yet"),
    "A cluster is a launcher node and its workers, with SSH keys and a hostfile in place, ready for your script.",
    h("a", { class: "button primary", href: "#/new" }, "Create your first cluster"),
  );
  const waiting = loading();
  const problem = alertBox();
  const showRows = keyedList(body, (cluster) => cluster.name, (cluster) => row(cluster, frameworks));
  empty.hidden = true;

  poll(signal, async () => {
    try {
      const { clusters, problems } = await call("GET", "clusters");
      showRows(clusters);
      full.hidden = !clusters.length;
      empty.hidden = Boolean(clusters.length || problems.length);
      const unknown = clusters.filter((each) => each.problem).map((each) => `${each.name}: ${each.problem}`);
      setMessage(problem, [...problems, ...unknown].join("\n"));
      waiting.remove();
    } catch (error) {
      if (error.status) {
        setMessage(problem, error.message);
        waiting.remove();
      }
    }
    return 1500;
  });

  const create = h("a", { class: "button primary", href: "#/new" }, "New cluster");
  const head = h("div", { class: "page-head" }, h("h1", {}, "Clusters"), create);
  return h("div", { class: "stack" }, head, problem, waiting, full, empty);
}

function row({ name }, frameworks) {
  const state = badge();
  const cells = Array.from({ length: 5 }, () => h("td"));
  const link = h("a", { href: `#/clusters/${name}` }, name);
  return {
    element: h("tr", {}, h("th", { scope: "row" }, link), h("td", {}, state), cells),
    update(cluster) {
      setBadge(state, cluster.state);
      const running = cluster.nodes.filter((node) => node.state === "Running").length;
      [
        `${cluster.problem ? "?" : running} of ${cluster.size}`,
        frameworks.get(cluster.framework) ?? cluster.framework,
        cluster.image,
        providerTitle(cluster.provider),
        age(cluster.created),
      ].forEach((text, index) => setText(cells[index], text));
    },
  };
}
