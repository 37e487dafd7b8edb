// The end of an action's log, as text.

import { send } from "./api.js";

const MOST_LINES = 1000;
const MOST_CHARACTERS = 300_000;
const BYTES_BEHIND_A_BAR = 2_000_000;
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
    let response = await send(`${this.path}/logs`, { query: this.#position });
    const header = (name) => response.headers.get(`rayfleet-${name}`);
    const attempt = Number(header("attempt"));
    let bytes = await response.arrayBuffer();
    const end = Number(header("next-offset"));
    if (!this.#text && wasTail && bytes.byteLength < Math.min(end, BYTES_BEHIND_A_BAR) && isMostlyRedraws(bytes)) {
      // The head counts each redraw as a line, but here they all make one. So look further back.
      response = await send(`${this.path}/logs`, { query: { attempt, offset: Math.max(end - BYTES_BEHIND_A_BAR, 0) } });
      bytes = await response.arrayBuffer();
    }
    if (Number(header("skipped"))) this.#text += "\n[some of this log was dropped]\n";
    this.#text += this.#decoder.decode(bytes, { stream: true });
    this.#position = { attempt, offset: header("next-offset") };
    if (header("next") === "attempt") {
      this.#text += `\n[attempt ${attempt + 1}]\n`;
      this.#position = { attempt: attempt + 1 };
    } else if (header("next") === "more" && !wasTail) {
      this.#text += "\n[skipping to the end]\n";
      this.#position = { attempt, tail: 50 };
    }
    const lines = this.#text.split("\n").slice(-MOST_LINES - 1);
    this.#text = lines.map(lastDrawn).join("\n").slice(-MOST_CHARACTERS);
    return this.#text.replace(ESCAPES, "").replaceAll("\r", "").replace(/^\n/, "");
  }
}

/** A progress bar redraws its line after a carriage return. One at the end stays, for the next redraw. */
function lastDrawn(line) {
  const drawn = line.split("\r").findLast(Boolean) ?? "";
  return line.endsWith("\r") ? `${drawn}\r` : drawn;
}

function isMostlyRedraws(bytes) {
  return new TextDecoder().decode(bytes).split("\n").length < MOST_LINES / 2;
}
