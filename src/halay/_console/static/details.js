// How to get into a cluster, and what each of its nodes has.

import { h, setText } from "./dom.js";
import { count, size } from "./format.js";
import { card, copyButton } from "./widgets.js";

export function detailsCard() {
  const [ssh, hostfile] = ["SSH command", "Hostfile"].map((label) =>
    h("pre", { tabindex: 0, role: "region", "aria-label": label }),
  );
  const [image, resources, storage] = [h("dd"), h("dd"), h("dd", { class: "lines" })];
  const snippet = (what, source) => h("dd", { class: "snippet" }, source, copyButton(what, source));
  const facts = [
    ["SSH", snippet("the SSH command", ssh)],
    ["Hostfile", snippet("the hostfile", hostfile)],
    ["Image", image],
    ["Each node", resources],
    ["Storage", storage],
  ];
  const list = h("dl", { class: "card-body" }, facts.flatMap(([term, value]) => [h("dt", {}, term), value]));
  return {
    element: card("Details", null, list),
    update(cluster) {
      const gpus = cluster.gpus ? count(cluster.gpus, "GPU") : "no GPU";
      const mounts = cluster.mounts.map(
        (mount) => `${mount.source} at ${mount.target}${mount.read_only ? ", read-only" : ""}`,
      );
      setText(ssh, cluster.ssh_command);
      setText(hostfile, cluster.hostfile);
      setText(image, cluster.image);
      setText(resources, `${count(cluster.slots, "slot")}, ${gpus}, ${size(cluster.shm_bytes)} of shared memory`);
      setText(storage, mounts.join("\n") || "None");
    },
  };
}
