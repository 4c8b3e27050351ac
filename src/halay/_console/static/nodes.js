// A cluster's nodes, their logs, and the form that changes their number.

import { call, clusterPath } from "./api.js";
import { h, keyedList, setMessage, setText } from "./dom.js";
import { numberInput, numberOf } from "./fields.js";
import { count } from "./format.js";
import { badge, button, card, press, setBadge, setEnabled, showText, table } from "./widgets.js";

// `act` runs a call, and shows why it has failed.
export function nodesCard(name, act) {
  const path = clusterPath(name);
  const body = h("tbody");
  const showRows = keyedList(body, (node) => node.name, row);
  const wanted = numberInput({ min: 1, required: true, "aria-label": "Number of nodes" });
  const submit = h("button", { class: "small" }, "Scale");
  const stopped = h("p", { class: "card-note", hidden: true });
  const onsubmit = (event) => {
    event.preventDefault();
    press(submit, () => act(() => call("POST", `${path}/scale`, { nodes: numberOf(wanted.value) })));
  };
  let lastSize = "";

  function row(node) {
    const [state, address, note] = [badge(), h("td"), h("small")];
    const log = button("Log", () => showLog(node.name), { class: "quiet small", "aria-label": `Log of ${node.name}` });
    const title = h("th", { scope: "row" }, node.name);
    const cells = [h("td", {}, node.role), h("td", {}, state, note), address, h("td", { class: "end" }, log)];
    return {
      element: h("tr", {}, title, cells),
      update(current) {
        const replaced = current.replacements ? `Replaced ${count(current.replacements, "time")}.` : "";
        setBadge(state, current.state);
        setMessage(note, `${current.note} ${replaced}`.trim());
        setText(address, current.address || "–");
      },
    };
  }

  function showLog(node) {
    const read = async () => (await call("GET", `${path}/nodes/${node}/log`)).text || "The node has said nothing.";
    return act(async () => {
      const reload = button("Reload", async () => show(await read().catch((error) => error.message)));
      const text = await read();
      const content = showText(`Log of ${node}`, "", reload);
      const show = (newest) => {
        setText(content, newest);
        content.scrollTop = content.scrollHeight;
      };
      show(text);
    });
  }

  const form = h("form", { class: "row scale", onsubmit }, wanted, submit);
  return {
    element: card("Nodes", form, table("Nodes", ["Name", "Role", "Status", "Address", ""], body), stopped),
    update(cluster, isSettled) {
      showRows(cluster.nodes);
      setEnabled(submit, isSettled);
      const note = "The cluster is stopped, by you or by a reboot. Start it to go on.";
      setMessage(stopped, cluster.state === "Stopped" ? note : "");
      // The field follows the cluster until the user types another number.
      const size = String(cluster.size);
      if (size !== lastSize && wanted.value === lastSize) wanted.value = size;
      lastSize = size;
    },
  };
}
