// The form for a new cluster.

import { call } from "./api.js";
import { h, setMessage, setText } from "./dom.js";
import { discardDraft, loadDraft, requestOf, saveDraft } from "./draft.js";
import { choices, Fields, numberInput, textInput } from "./fields.js";
import { providerTitle } from "./format.js";
import { addImage } from "./images.js";
import { mountRows } from "./mounts.js";
import { poll } from "./poll.js";
import { backLink, button, card, showText, toast } from "./widgets.js";

const PROVIDERS = [
  ["local", providerTitle("local"), "Containers beside the console"],
  ["kubernetes", providerTitle("kubernetes"), "Pods, through your kubeconfig"],
];
// A create that failed after its form was left. The next form shows it.
let unseenFailure = null;

export function createView({ signal, frameworks }) {
  const draft = loadDraft();
  const fields = new Fields();
  const [image, imageHint, mounts] = [h("select"), h("span"), mountRows(draft.mounts)];
  const progress = h("p", { class: "muted progress", role: "status", hidden: true });
  const submit = h("button", { class: "primary" }, "Create cluster");
  let catalogue = null;

  const grid = (...content) => h("div", { class: "field-grid" }, content);
  const section = (title, ...content) => card(title, null, h("div", { class: "card-body fields" }, content));
  const imageRow = h("div", { class: "row" }, image, button("Add image", offerImage));
  const kubernetes = grid(
    fields.add("context", "Context", textInput(), "Empty for the kubeconfig's current one."),
    fields.add("namespace", "Namespace", textInput(), "Empty for that of the context."),
  );
  const more = h(
    "details",
    { open: Boolean(draft.slots || draft.variables) },
    h("summary", {}, "Slots and variables"),
    grid(
      fields.add("slots", "Slots", numberInput({ min: 1 }), "Its ranks. Empty for one for each GPU, or else 1."),
      fields.add("variables", "Variables", h("textarea", { rows: 2, spellcheck: "false" }), "NAME=VALUE, one a line."),
    ),
  );
  const form = fields.form(
    submit,
    create,
    section(
      "Cluster",
      fields.addGroup("framework", "Framework", choices("radio", "framework", [...frameworks])),
      grid(
        fields.add("name", "Name", textInput({ required: true }), "Lower-case letters, digits and hyphens."),
        fields.add("nodes", "Nodes", numberInput({ min: 1, required: true }), "The launcher and its workers."),
      ),
      fields.addGroup("provider", "Runs on", choices("radio", "provider", PROVIDERS)),
      kubernetes,
    ),
    section(
      "Each node",
      fields.add("image", "Image", imageRow, imageHint),
      grid(
        fields.add("gpus", "GPUs", numberInput({ min: 0, required: true }), "0 to train on the CPU."),
        fields.add("shm_size", "Shared memory", textInput({ required: true }), "The size of /dev/shm, as in 8G."),
      ),
      fields.addGroup("mounts", "Storage", mounts.element, "All nodes share it. Commands start in the first mount."),
      more,
    ),
    fields.problem,
    h("div", { class: "actions" }, progress, button("Dry run", dryRun), submit),
  );

  for (const [name, value] of Object.entries(draft)) {
    if (name !== "mounts") form.elements[name].value = value;
  }
  form.addEventListener("input", ({ target }) => {
    if (target.name in draft) draft[target.name] = target.value;
    if (["provider", "framework", "image"].includes(target.name)) showChoices();
    saveDraft();
  });

  function showChoices() {
    kubernetes.hidden = draft.provider !== "kubernetes";
    mounts.setProvider(draft.provider);
    if (!catalogue) return;
    const fitting = catalogue.filter(fits);
    const chosen = fitting.find((each) => each.name === draft.image) ?? fitting[0];
    const names = fitting.map((each) => each.name);
    if (!image.length || [...image.options].map((each) => each.value).join() !== names.join()) {
      image.replaceChildren(...names.map((name) => new Option(name, name)));
      if (!chosen) image.append(new Option("No image fits", ""));
    }
    image.value = draft.image = chosen?.name ?? "";
    setText(imageHint, chosen?.location ?? `The catalogue has none here with ${frameworks.get(draft.framework)}.`);
  }

  function fits(each) {
    return each.provider === draft.provider && each.frameworks.includes(draft.framework);
  }

  function offerImage() {
    addImage(frameworks, draft.provider, (added) => {
      catalogue = [added, ...(catalogue ?? [])];
      if (fits(added)) draft.image = added.name;
      showChoices();
      saveDraft();
      const message = `${added.name} is in the catalogue, but not for this framework and place.`;
      if (fits(added)) fields.clear();
      else fields.show({ field: "image", message });
    });
  }

  async function loadCatalogue() {
    try {
      catalogue = (await call("GET", "images")).images;
      showChoices();
    } catch (error) {
      setText(imageHint, error.message);
      if (!signal.aborted) setTimeout(loadCatalogue, 3000);
    }
  }

  async function dryRun() {
    if (!form.reportValidity()) return;
    try {
      const { text } = await call("POST", "dry-run", requestOf(draft));
      fields.clear();
      if (!signal.aborted) showText("What would be made", text);
    } catch (error) {
      fields.show(error);
    }
  }

  async function create() {
    const request = requestOf(draft);
    const page = `#/clusters/${request.name}`;
    const done = new AbortController();
    fields.clear();
    showProgress(request.name, AbortSignal.any([signal, done.signal]));
    try {
      await call("POST", "clusters", request);
      // The form may have been filled in for the next cluster meanwhile.
      if (loadDraft().name.trim() === request.name) discardDraft();
      if (signal.aborted) toast(`${request.name} is running.`, { link: h("a", { href: page }, "Open it") });
      else location.hash = page;
    } catch (error) {
      if (!signal.aborted) return fields.show(error);
      unseenFailure = loadDraft().name.trim() === request.name ? error : null;
      const link = h("a", { href: "#/new" }, "Back to the form");
      toast(`${request.name} was not created. ${error.message}`, { tone: "bad", link });
    } finally {
      done.abort();
      setMessage(progress, "");
    }
  }

  // On Kubernetes it takes minutes, and a node's note says what it waits for.
  function showProgress(name, until) {
    setMessage(progress, `Creating ${name}…`);
    poll(until, async () => {
      const cluster = (await call("GET", "clusters").catch(() => null))?.clusters.find((each) => each.name === name);
      if (cluster?.state === "Creating" && !until.aborted) {
        const running = cluster.nodes.filter((node) => node.state === "Running").length;
        const note = cluster.nodes.find((node) => node.note)?.note ?? "You may leave this page.";
        setMessage(progress, `Creating ${name}: ${running} of ${cluster.size} nodes run. ${note}`);
      }
      return 1500;
    });
  }

  showChoices();
  loadCatalogue().then(() => {
    if (unseenFailure) fields.show(unseenFailure);
    unseenFailure = null;
  });
  return h("div", { class: "stack narrow" }, h("div", {}, backLink(), h("h1", {}, "New cluster")), form);
}
