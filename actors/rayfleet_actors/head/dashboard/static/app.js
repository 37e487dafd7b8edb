// Routes, signs in and keeps the page current. An address is #/VIEW or #/VIEW/ACTION.

import { refreshPanel, setUpPanel, showPanel } from "./action.js";
import { Refusal, get, hasToken, keepToken, post, seldom } from "./api.js";
import { byId, show } from "./dom.js";
import { fleetView } from "./fleet.js";
import { sum, titleOf } from "./format.js";
import { MOST_COST_LINES, actionsView, costView, servicesView, summary } from "./tables.js";

const PAUSE_MS = 1500;
const MOST_QUEUED = 30;
const THEME = "rayfleet-theme";
const main = document.querySelector("main");

const daysAgo = (days) => (days ? Date.now() / 1000 - days * 86400 : null);
const costOfTheDay = seldom(10, () => get("cost", { by: "type", since: daysAgo(1) }));
const billOf = seldom(10, async (by, days) => {
  const bill = await get("cost", { by, since: daysAgo(days) });
  const keys = bill.lines.slice(0, -1).slice(0, MOST_COST_LINES).map((line) => line.key);
  const ids = by === "action" ? keys.filter((key) => key !== "plain Ray") : [];
  const actions = ids.length ? await post("wait", { ids }).catch(() => []) : [];
  return { bill, names: new Map(actions.map((action) => [action.id, titleOf(action)])) };
});

const filter = () => byId("filter").value.trim();
const matches = (...words) => words.some((word) => word?.toLowerCase().includes(filter().toLowerCase()));

const VIEWS = {
  async fleet(fleet) {
    return fleetView({ ...fleet, queue: await get("actions", { state: "pending", limit: MOST_QUEUED }) }, matches);
  },
  async actions({ counts }) {
    const actions = await get("newest-actions", { state: byId("state").value, text: filter() });
    return actionsView(actions, sum(Object.values(counts), (count) => count));
  },
  async services() {
    return servicesView(await get("services"));
  },
  async cost() {
    const [by, key] = [byId("by").value, byId("label").value.trim()];
    if (by === "label" && !key) return "Type the key of a label.";
    return costView(await billOf(by === "label" ? `label:${key}` : by, Number(byId("period").value)));
  },
};

let view = "fleet";
let about = null;
let busy = false;
let again = false;
let timer;

/** One round at a time; a call during one asks for another right after it. */
async function refresh() {
  clearTimeout(timer);
  again = busy;
  if (busy) return;
  busy = true;
  const began = Date.now();
  try {
    if (!hasToken()) throw new Refusal(401, "");
    await draw();
    showLink(null);
  } catch (error) {
    if (error.status === 401) askForToken(error.message);
    else showLink(error.message);
  }
  busy = false;
  if (again) refresh();
  else if (!document.hidden && byId("sign-in").hidden) timer = setTimeout(refresh, Math.max(PAUSE_MS, 3 * (Date.now() - began)));
}

async function draw() {
  about ??= await get("cluster");
  const panel = refreshPanel(about.role);
  try {
    const wanted = view;
    const [nodes, counts, cost] = await Promise.all([get("nodes"), get("counts"), costOfTheDay()]);
    const content = await VIEWS[wanted]({ nodes, counts });
    document.title = `${about.name} · rayfleet`;
    show(byId("cluster"), `${about.name} · ${about.cloud}`);
    show(byId("summary"), summary({ nodes, counts, cost }));
    if (wanted === view) show(byId("view"), content);
  } finally {
    await panel;
  }
}

function showLink(problem) {
  main.hidden = false;
  main.classList.toggle("stale", Boolean(problem));
  byId("sign-in").hidden = true;
  byId("link").classList.toggle("live", !problem);
  show(byId("link"), problem ? "Reconnecting" : "Live");
  show(byId("problem"), problem);
}

function askForToken(refusal) {
  about = null;
  main.hidden = true;
  showPanel(undefined);
  byId("sign-in").hidden = false;
  byId("link").classList.remove("live");
  show(byId("link"), "Signed out");
  show(byId("refusal"), refusal);
  byId("token").focus();
}

function route() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    keepToken(token);
    about = null;
    history.replaceState(null, "", "#/fleet");
  }
  const [, name, id] = location.hash.split("/");
  const wanted = Object.hasOwn(VIEWS, name) ? name : "fleet";
  if (wanted !== view) {
    show(byId("view"));
    byId("filter").value = "";
  }
  view = wanted;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${view}` ? "page" : null;
    if (link.ariaCurrent) show(byId("title"), link.textContent);
  }
  showPanel(id || undefined); // an id needs no escapes
  showControls();
}

function showControls() {
  for (const control of document.querySelectorAll("[data-views]")) control.hidden = !control.dataset.views.includes(view);
  byId("label").hidden ||= byId("by").value !== "label";
  refresh();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = theme === "dark" ? "Light" : "Dark";
  byId("theme").ariaLabel = `${byId("theme").textContent} theme`;
}

const dark = matchMedia("(prefers-color-scheme: dark)");
dark.onchange = () => setTheme(localStorage.getItem(THEME) ?? (dark.matches ? "dark" : "light"));
dark.onchange();
byId("theme").onclick = () => {
  localStorage.setItem(THEME, document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  dark.onchange();
};
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  keepToken(byId("token").value);
  byId("token").value = "";
  refresh();
};
document.querySelector(".toolbar").oninput = showControls;
document.onvisibilitychange = () => document.hidden || refresh();
document.onkeydown = (event) => {
  if (event.key === "/" && !event.target.closest("input, dialog") && !byId("filter").hidden) {
    event.preventDefault();
    byId("filter").focus();
  }
};
setUpPanel({ closed: () => (location.hash = `#/${view}`), changed: refresh });
onhashchange = route;
route();
