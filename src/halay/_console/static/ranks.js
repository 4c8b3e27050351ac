// What each rank of a job is doing.

import { h, keyedList, setMessage, setText } from "./dom.js";
import { badge, setBadge, table } from "./widgets.js";

export function rankTable() {
  const body = h("tbody");
  const frame = table("Ranks", ["Rank", "Node", "Status", "Waited", "Operation"], body);
  const none = h("p", { class: "placeholder" });
  frame.classList.add("ranks");
  const showRows = keyedList(body, (_, index) => index, () => {
    const [state, rank, host, share] = [badge(), h("th", { scope: "row" }), h("td"), h("td")];
    const operation = h("td", { class: "clipped" });
    return {
      element: h("tr", {}, rank, host, h("td", {}, state), share, operation),
      update(each) {
        setText(rank, each.rank ?? "new");
        setText(host, each.host);
        setBadge(state, each.state);
        setText(share, each.waiting_share === null ? "–" : `${Math.round(100 * each.waiting_share)}%`);
        setText(operation, (operation.title = each.operation ?? "") || "–");
      },
    };
  });
  return {
    element: h("div", {}, h("h3", {}, "Ranks"), frame, none),
    update(ranks, isActive) {
      showRows(ranks);
      frame.hidden = !ranks.length;
      const text = isActive ? "Ranks that use Halay show here once they have started." : "The job has ended.";
      setMessage(none, ranks.length ? "" : text);
    },
  };
}
