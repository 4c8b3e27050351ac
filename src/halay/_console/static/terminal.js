// Turns a program's output into lines of plain text, much as a terminal would show them. It comes in any pieces.

const MOST_COLUMNS = 4000;
const MOST_ESCAPE_CHARACTERS = 2000;
// A control sequence, a title or link, a short escape, a control character, or plain text.
const PIECE = new RegExp(
  [
    /\x1b\[[0-?]*[ -/]*[@-~]/,
    /\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)/,
    /\x1b[ -/]*[0-~]/,
    /[\x00-\x08\x0a-\x1f\x7f]/,
    /[^\x00-\x08\x0a-\x1f\x7f]+/,
  ].map((part) => part.source).join("|"),
  "g",
);
const UNFINISHED_ESCAPE = /\x1b(?:\[[0-?]*[ -/]*|\][^\x07\x1b\n]*\x1b?|[ -/]*)$/;

export class Terminal {
  // The one that is still being written.
  line = "";
  #column = 0;
  #held = "";

  // Returns the lines that this has completed.
  write(text) {
    const all = this.#held + text;
    this.#held = UNFINISHED_ESCAPE.exec(all.slice(-MOST_ESCAPE_CHARACTERS))?.[0] ?? "";
    const lines = [];
    for (const [piece] of all.slice(0, all.length - this.#held.length).matchAll(PIECE)) {
      if (piece === "\n") {
        lines.push(this.line);
        [this.line, this.#column] = ["", 0];
      } else if (piece === "\r" || /^\x1b\[[01]?G$/.test(piece)) this.#column = 0;
      else if (piece === "\b") this.#column = Math.max(0, this.#column - 1);
      else if (piece === "\x1b[K" || piece === "\x1b[0K") this.line = this.line.slice(0, this.#column);
      else if (piece === "\x1b[2K") this.line = "";
      else if (/^[^\x00-\x08\x0a-\x1f\x7f]/.test(piece)) this.#print(piece);
    }
    return lines;
  }

  #print(text) {
    const end = this.#column + text.length;
    const line = this.line.padEnd(this.#column).slice(0, this.#column) + text + this.line.slice(end);
    this.line = line.length > MOST_COLUMNS ? `${line.slice(0, MOST_COLUMNS)}…` : line;
    this.#column = Math.min(end, MOST_COLUMNS + 1);
  }
}
