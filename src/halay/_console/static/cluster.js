// A cluster's page.

import { call, clusterPath } from "./api.js";
import { detailsCard } from "./details.js";
import { h, setMessage, setText } from "./dom.js";
import { count, providerTitle } from "./format.js";
import { jobCard } from "./job.js";
import { nodesCard } from "./nodes.js";
import { poll } from "./poll.js";
import {
  alertBox, backLink, badge, button, confirmation, emptyState, loading, setBadge, setEnabled, toast,
} from "./widgets.js";

export function clusterView(name, { signal, frameworks }) {
  const path = clusterPath(name);
  const [state, subtitle] = [badge(), h("p", { class: "muted" })];
  const [problem, refusal, waiting] = [alertBox("warning"), alertBox(), loading()];
  const labLink = h("p", { class: "notice", role: "status", hidden: true });
  const jupyter = button("Open JupyterLab", openJupyter, { class: "primary" });
  const power = button("Stop", switchPower);
  const removal = button("Delete", () => remove(false), { class: "danger" });
  const actions = h("div", { class: "actions", hidden: true }, jupyter, power, removal);
  const [nodes, details, job] = [nodesCard(name, act), detailsCard(), jobCard(name, signal)];
  const columns = h("div", { class: "columns" }, nodes.element, details.element);
  const content = h("div", { class: "stack", hidden: true }, columns, job.element);
  const back = h("a", { class: "button", href: "#/" }, "Show clusters");
  const gone = emptyState(h("h2", {}, `There is no cluster named ${name}`), "It may have been deleted.", back);
  let cluster = null;
  let isDeleting = false;
  gone.hidden = true;
  state.role = "status";

  const refresh = poll(signal, async () => {
    try {
      show(await call("GET", path));
    } catch (error) {
      if (error.status === 404 && !isDeleting) show(null);
      else if (error.status && error.status !== 404) setMessage(problem, error.message);
      if (error.status) waiting.remove();
    }
    return 1500;
  });

  function show(found) {
    cluster = found;
    waiting.remove();
    gone.hidden = Boolean(cluster);
    content.hidden = actions.hidden = subtitle.hidden = !cluster;
    setBadge(state, cluster?.state ?? "");
    setMessage(problem, cluster?.problem ?? "");
    job.update(cluster);
    if (!cluster) return;
    const facts = [frameworks.get(cluster.framework), count(cluster.size, "node"), providerTitle(cluster.provider)];
    const isSettled = !["Creating", "Deleting", "Unknown"].includes(cluster.state);
    setText(subtitle, facts.join(" · "));
    setEnabled(jupyter, cluster.nodes[0]?.state === "Running");
    setEnabled(power, isSettled);
    jupyter.classList.toggle("primary", cluster.state !== "Stopped");
    power.classList.toggle("primary", cluster.state === "Stopped");
    if (!power.ariaBusy) setText(power, cluster.state === "Stopped" ? "Start" : "Stop");
    nodes.update(cluster, isSettled);
    details.update(cluster);
  }

  // Returns the error, if there is one, after showing it.
  async function act(action) {
    setMessage(refusal, "");
    try {
      await action();
    } catch (error) {
      if (signal.aborted) toast(`${name}: ${error.message}`, { tone: "bad" });
      setMessage(refusal, error.message);
      refusal.scrollIntoView({ block: "center" });
      return error;
    } finally {
      refresh();
    }
  }

  async function switchPower() {
    const action = power.textContent === "Start" ? "start" : "stop";
    const text = "Its jobs and JupyterLab end. Mounted storage stays, and you can start the cluster again.";
    if (action === "start" || (await confirmation(`Stop ${name}?`, text, "Stop cluster"))) {
      await act(() => call("POST", `${path}/${action}`));
    }
  }

  async function remove(isForced) {
    const text = isForced
      ? "The console forgets the cluster even if its nodes cannot be removed. You must then remove them yourself."
      : "Its nodes, its jobs and its home folder go for good. Mounted storage stays as it is.";
    const verb = isForced ? "Forget" : "Delete";
    if (!(await confirmation(`${verb} ${name}?`, text, `${verb} cluster`))) return;
    isDeleting = true;
    const error = await act(() => call("DELETE", `${path}?force=${isForced}`));
    isDeleting = false;
    if (!error) {
      toast(`${name} is deleted.`);
      if (!signal.aborted) location.hash = "#/";
    } else if (error.status === 500 && !isForced) {
      refusal.append(" ", button("Forget it", () => remove(true), { class: "small danger" }));
    }
  }

  async function openJupyter() {
    // A browser allows a new tab only right after a click, and JupyterLab takes seconds to start.
    const tab = open("/static/starting.html");
    labLink.hidden = true;
    const error = await act(async () => {
      const { port, token } = await call("POST", `${path}/jupyter`);
      const address = `http://${location.hostname}:${port}/lab?token=${encodeURIComponent(token)}`;
      if (tab && !tab.closed) {
        tab.opener = null;
        tab.location.replace(address);
      } else {
        const link = h("a", { href: address, target: "_blank", rel: "noreferrer" }, "Open it in a new tab");
        labLink.replaceChildren("JupyterLab is ready. ", link);
        labLink.hidden = false;
      }
    });
    if (error) tab?.close();
  }

  const title = h("div", {}, backLink(), h("div", { class: "row" }, h("h1", {}, name), state), subtitle);
  const head = h("div", { class: "page-head" }, title, actions);
  return h("div", { class: "stack" }, head, problem, refusal, labLink, waiting, gone, content);
}
