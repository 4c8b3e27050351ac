// The catalogue of images, and the dialog that adds one.

import { call } from "./api.js";
import { h, keyedList, setMessage, setText } from "./dom.js";
import { choices, Fields, textInput } from "./fields.js";
import { providerTitle } from "./format.js";
import { poll } from "./poll.js";
import { alertBox, button, confirmation, loading, openDialog, table } from "./widgets.js";

const LOCATION_HINTS = {
  local: "The folder of a Python environment, or a root folder, on the console's machine.",
  kubernetes: "A container image's reference, with its tag. It needs Python and OpenSSH.",
};
const FRAMEWORK_HINTS = {
  local: "With none ticked, the console looks which it has.",
  kubernetes: "With none ticked, it is offered for all.",
};

export function imagesView({ signal, frameworks }) {
  const body = h("tbody");
  const headings = ["Name", "Runs on", "Frameworks", "Location", ""];
  const full = h("div", { class: "card", hidden: true }, table("Images", headings, body));
  const [waiting, problem, refusal] = [loading(), alertBox(), alertBox()];
  const showRows = keyedList(body, (image) => JSON.stringify(image), row);
  const add = button("Add image", () => addImage(frameworks, "local", refresh), { class: "primary" });

  const refresh = poll(signal, async () => {
    try {
      showRows((await call("GET", "images")).images);
      full.hidden = false;
      setMessage(problem, "");
    } catch (error) {
      if (!error.status) return 2000;
      setMessage(problem, error.message);
    }
    waiting.remove();
    return 5000;
  });

  function row(image) {
    const removal = button("Remove", () => remove(image), { class: "small", "aria-label": `Remove ${image.name}` });
    const element = h(
      "tr",
      {},
      h("th", { scope: "row" }, image.name),
      h("td", {}, providerTitle(image.provider)),
      h("td", { class: "prose" }, image.frameworks.map((name) => frameworks.get(name) ?? name).join(", ") || "None"),
      h("td", { class: "prose" }, h("code", {}, image.location)),
      h("td", { class: "end muted" }, image.built_in ? "Built in" : removal),
    );
    return { element };
  }

  async function remove({ name }) {
    const text = "It only leaves the catalogue. Its files stay, and clusters that use it keep it.";
    if (!(await confirmation(`Remove ${name}?`, text, "Remove image"))) return;
    try {
      await call("DELETE", `images/${encodeURIComponent(name)}`);
      setMessage(refusal, "");
      add.focus();
    } catch (error) {
      setMessage(refusal, error.message);
    }
    refresh();
  }

  const head = h("div", { class: "page-head" }, h("h1", {}, "Images"), add);
  const lead = h("p", { class: "muted" }, "An image is the software that every node of a cluster starts from.");
  return h("div", { class: "stack" }, head, lead, problem, refusal, waiting, full);
}

export function addImage(frameworks, provider, onAdded) {
  const fields = new Fields();
  const submit = h("button", { class: "primary" }, "Add to catalogue");
  const providers = Object.keys(LOCATION_HINTS).map((name) => [name, providerTitle(name)]);
  const [locationHint, frameworkHint] = [h("span"), h("span")];
  const form = fields.form(
    submit,
    send,
    fields.add("name", "Image name", textInput({ autofocus: true, required: true })),
    fields.addGroup("provider", "For", choices("radio", "provider", providers)),
    fields.add("location", "Location", textInput({ required: true }), locationHint),
    fields.addGroup("frameworks", "Frameworks", choices("checkbox", "frameworks", [...frameworks]), frameworkHint),
    fields.problem,
    h("div", { class: "actions" }, button("Cancel", () => dialog.close()), submit),
  );

  function showHints() {
    setText(locationHint, LOCATION_HINTS[form.elements.provider.value]);
    setText(frameworkHint, FRAMEWORK_HINTS[form.elements.provider.value]);
  }

  async function send() {
    const data = new FormData(form);
    const [name, provider, location] = ["name", "provider", "location"].map((field) => data.get(field).trim());
    try {
      const image = await call("POST", "images", { name, provider, location, frameworks: data.getAll("frameworks") });
      dialog.close();
      onAdded(image);
    } catch (error) {
      fields.show(error);
    }
  }

  form.elements.provider.value = provider;
  form.addEventListener("change", showHints);
  showHints();
  const dialog = openDialog("Add an image", form);
}
