// Requests to the head. The token stays in this tab, and travels only as a header.

const TOKEN = "rayfleet-token";
const LONGEST_WAIT_MS = 30_000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN));
// Anything else could not be sent in a header.
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token.replace(/[^!-~]/g, ""));

export async function send(path, { query = {}, body, method = "GET" } = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const response = await fetch(`v1/${path}?${new URLSearchParams(given)}`, {
    method,
    body: body && JSON.stringify(body),
    headers: {
      authorization: `Bearer ${sessionStorage.getItem(TOKEN)}`,
      "content-type": "application/json",
      "rayfleet-prefer": "id", // the page never goes by an action's name
    },
    cache: "no-store",
    signal: AbortSignal.timeout(LONGEST_WAIT_MS),
  }).catch(() => {
    throw new Refusal(0, "The head does not answer. If this lasts, run `rayfleet dashboard` again.");
  });
  if (response.ok) return response;
  const error = await response.json().catch(() => ({}));
  throw new Refusal(response.status, error.message ?? `The head answered with HTTP ${response.status}.`);
}

export const get = async (path, query) => (await send(path, { query })).json();
export const post = async (path, body = {}) => (await send(path, { method: "POST", body })).json();

/** For what is costly to work out: asks again only after `seconds`, and later still if the answer was slow. */
export function seldom(seconds, ask) {
  let kept = { until: 0 };
  return async (...question) => {
    const [key, began] = [JSON.stringify(question), Date.now()];
    if (key !== kept.key || began > kept.until) {
      const answer = await ask(...question);
      kept = { key, answer, until: began + Math.max(seconds * 1000, 30 * (Date.now() - began)) };
    }
    return kept.answer;
  };
}
