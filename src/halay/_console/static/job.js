// A cluster's job: its command, its ranks, its throughput and its output.

import { call, clusterPath } from "./api.js";
import { h, setMessage, setText } from "./dom.js";
import { textInput } from "./fields.js";
import { duration } from "./format.js";
import { logPane } from "./log.js";
import { throughputPlot } from "./plot.js";
import { poll } from "./poll.js";
import { rankTable } from "./ranks.js";
import { alertBox, badge, button, card, confirmation, press, setBadge, setEnabled, toast } from "./widgets.js";

const ACTIVE = ["Running", "Stopping"];
// Further behind than this, the log jumps to the end: the pane would drop what lies between anyway.
const MOST_BYTES_BEHIND = 1 << 20;
// What has been typed for each cluster and not yet started. It outlasts a visit to another view.
const typedCommands = new Map();

export function jobCard(name, signal) {
  const path = `${clusterPath(name)}/job`;
  const [state, summary] = [badge(), h("span", { class: "muted" })];
  const [log, plot, ranks] = [logPane(), throughputPlot(), rankTable()];
  const [problem, refusal] = [alertBox("warning"), alertBox()];
  const command = textInput({ class: "command", "aria-label": "Command", required: true });
  const start = h("button", { class: "primary" }, "Start job");
  const stop = button("Stop job", stopJob, { class: "danger" });
  const note = h("p", { class: "muted" });
  const ran = h("code");
  const output = h("div", {}, h("h3", {}, "Output of ", ran), log.element);
  const columns = h("div", { class: "columns" }, plot.element, ranks.element);
  const results = h("div", { class: "stack", hidden: true }, columns, output);
  let cluster = null;
  let job; // Undefined until the node has been asked, and null if it has none.
  let changes = 0;

  const canAsk = () => cluster?.nodes[0]?.state === "Running";
  const refresh = poll(signal, async () => {
    if (!canAsk()) return 5000;
    const [asked, before, began] = [job, changes, performance.now()];
    const follows = asked && asked.log_size - asked.log_end < MOST_BYTES_BEHIND;
    try {
      const answer = await call("GET", follows ? `${path}?offset=${asked.log_end}` : path);
      setMessage(problem, "");
      if (changes !== before) return 0; // It may be older than the answer to a start or a stop.
      // The offset belonged to another job's log.
      const isOther = follows && answer.job && answer.job.id !== asked.id;
      take(isOther ? (await call("GET", path)).job : answer.job);
    } catch (error) {
      // The page's head tells of a cluster that has stopped or gone, and of a console that is down.
      if (![0, 404, 409].includes(error.status)) setMessage(problem, error.message);
      return 3000;
    }
    // Up to three bytes may be the start of a character.
    if (job && job.log_size - job.log_end > 3) return 100;
    // Each call is a login, which costs far more on Kubernetes than on this machine.
    const cost = Math.min(performance.now() - began, 2500);
    return ACTIVE.includes(job?.state) ? Math.max(1000, 2 * cost) : 5000;
  });

  function take(newest) {
    if (newest && (newest.id !== job?.id || newest.log_start !== job.log_end)) log.reset(newest.log_start > 0);
    job = newest;
    show();
    if (job) log.append(job.log);
  }

  function show() {
    const known = canAsk() ? job : undefined;
    const isActive = ACTIVE.includes(known?.state);
    setBadge(state, known?.state ?? "");
    setText(summary, known ? describe(known) : "");
    setEnabled(start, known !== undefined && !isActive);
    setEnabled(stop, isActive);
    setText(stop, known?.state === "Stopping" ? "Kill job" : "Stop job");
    setMessage(note, explain(known));
    results.hidden = !known;
    const suggestion = job?.command ?? cluster?.example_command ?? "";
    const text = typedCommands.get(name) ?? suggestion;
    // A text field drops line breaks, which would turn a script that came through the API into another command.
    if (command.value !== text) command.value = text.includes("\n") ? "" : text;
    if (!known) return;
    setText(ran, known.command);
    ranks.update(known.ranks, isActive);
    plot.update(known.throughput, known.seconds, isActive);
  }

  function explain(known) {
    if (!canAsk()) return "A job needs the launcher node, which is not running.";
    if (known === undefined) return "Asking the launcher node…";
    if (known === null) return "No job yet. The command runs on the launcher node, and goes on when you leave.";
    if (known.state === "Stopping") return "The job has about a minute to save its state. Kill job ends it at once.";
    return known.state === "Lost" ? "The launcher node went down while this job ran. Start it again." : "";
  }

  // It asks before a kill, which a double click would otherwise be.
  async function stopJob() {
    const { id, state } = job;
    const text = "It ends at once, and cannot finish saving its state.";
    if (state === "Stopping" && !(await confirmation("Kill the job?", text, "Kill it"))) return;
    if (job?.id === id && ACTIVE.includes(job.state)) await change(`${path}/stop`);
  }

  async function change(target, body) {
    setMessage(refusal, "");
    try {
      const answer = await call("POST", target, body);
      changes += 1;
      if (body && body.command === typedCommands.get(name)) typedCommands.delete(name);
      take(answer.job);
    } catch (error) {
      if (signal.aborted) toast(`${name}: ${error.message}`, { tone: "bad" });
      setMessage(refusal, error.message);
    }
    refresh();
  }

  command.addEventListener("input", () => typedCommands.set(name, command.value));
  const onsubmit = (event) => {
    event.preventDefault();
    press(start, () => change(path, { command: command.value }));
  };
  state.role = "status";
  const form = h("form", { class: "row job-form", onsubmit }, command, start, stop);
  const body = h("div", { class: "card-body stack" }, form, refusal, problem, note, results);
  return {
    element: card("Job", h("div", { class: "row" }, summary, state), body),
    update(found) {
      const couldAsk = canAsk();
      cluster = found;
      if (canAsk() !== couldAsk) {
        job = undefined; // It may have ended with its node.
        changes += 1;
        refresh();
      }
      show();
    },
  };
}

function describe(job) {
  return duration(job.seconds) + (job.state === "Failed" ? ` · exit code ${job.exit_code}` : "");
}
