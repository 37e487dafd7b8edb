// The end of an action's log, as text.

import { send } from "./api.js";

const MOST_LINES = 1000;
const MOST_CHARACTERS = 300_000;
const ESCAPES = /\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b\x0c\x0e-\x1f]/g;

export class Log {
  #position = { tail: MOST_LINES };
  #decoder = new TextDecoder();
  #text = "";

  constructor(path) {
    this.path = path;
  }

  /** All that is kept, with what has been written since the last call. */
  async read() {
    const wasTail = "tail" in this.#position;
    const response = await send(`${this.path}/logs`, { query: this.#position });
    const header = (name) => response.headers.get(`rayfleet-${name}`);
    const attempt = Number(header("attempt"));
    if (Number(header("skipped"))) this.#text += "\n[some of this log was dropped]\n";
    this.#text += this.#decoder.decode(await response.arrayBuffer(), { stream: true });
    this.#position = { attempt, offset: header("next-offset") };
    if (header("next") === "attempt") {
      this.#text += `\n[attempt ${attempt + 1}]\n`;
      this.#position = { attempt: attempt + 1 };
    } else if (header("next") === "more" && !wasTail) {
      this.#text += "\n[skipping to the end]\n";
      this.#position = { attempt, tail: 50 };
    }
    this.#text = this.#text.slice(-MOST_CHARACTERS);
    return this.#text.replace(ESCAPES, "").split("\n").slice(-MOST_LINES - 1).map(lastDrawn).join("\n").replace(/^\n/, "");
  }
}

/** A progress bar redraws its line after a carriage return. */
function lastDrawn(line) {
  return line.split("\r").findLast(Boolean) ?? "";
}
