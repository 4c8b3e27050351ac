// The view for a browser that has no token.

import { signIn } from "./api.js";
import { h, setMessage } from "./dom.js";
import { Fields, textInput } from "./fields.js";

export const WRONG_TOKEN = "That is not this console's token. Use the link that it printed when it started.";

export function signInView(problem, onSignedIn) {
  const fields = new Fields();
  const input = textInput({ type: "password", autofocus: true, required: true });
  const submit = h("button", { class: "primary" }, "Sign in");
  setMessage(fields.problem, problem);

  async function send() {
    try {
      await signIn(input.value.trim().replace(/^.*#token=/, ""));
      onSignedIn();
    } catch (error) {
      fields.show(error.status === 401 ? { field: "token", message: WRONG_TOKEN } : error);
    }
  }

  const command = h("code", {}, "halay console");
  return h(
    "div",
    { class: "card sign-in" },
    h("h1", {}, "Sign in"),
    h("p", { class: "muted" }, "Open the link that ", command, " has printed, or paste it or its token here."),
    fields.form(submit, send, fields.problem, fields.add("token", "Token", input), submit),
  );
}
