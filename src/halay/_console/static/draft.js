// What has been typed into the form for a new cluster. It outlasts a refusal, another view and a reload.

import { numberOf } from "./fields.js";

const KEY = "halay-draft";
let draft = null;

export function emptyMount() {
  return { source: "", target: "", readOnly: false };
}

export function loadDraft() {
  draft ??= {
    framework: "horovod",
    provider: "local",
    name: "",
    nodes: "2",
    image: "",
    gpus: "0",
    slots: "",
    shm_size: "1G",
    mounts: [emptyMount()],
    variables: "",
    context: "",
    namespace: "",
    ...withStorage(() => JSON.parse(sessionStorage.getItem(KEY))),
  };
  return draft;
}

export function saveDraft() {
  withStorage(() => sessionStorage.setItem(KEY, JSON.stringify(draft)));
}

export function discardDraft() {
  draft = null;
  withStorage(() => sessionStorage.removeItem(KEY));
}

export function requestOf({ framework, provider, image, ...typed }) {
  const mounts = typed.mounts
    .map((mount) => [mount.source.trim(), mount.target.trim(), mount.readOnly])
    .filter(([source, target]) => source || target)
    .map(([source, target, readOnly]) => `${source}${target && `:${target}`}${readOnly ? ":ro" : ""}`);
  return {
    framework,
    provider,
    image,
    name: typed.name.trim(),
    nodes: numberOf(typed.nodes),
    gpus: numberOf(typed.gpus),
    slots: numberOf(typed.slots),
    shm_size: typed.shm_size,
    mounts,
    variables: typed.variables.split("\n").filter((line) => line.trim()),
    ...(provider === "kubernetes" && { context: typed.context.trim(), namespace: typed.namespace.trim() }),
  };
}

function withStorage(use) {
  try {
    return use();
  } catch {
    return null; // The browser allows none, so the draft lasts as long as the page.
  }
}
