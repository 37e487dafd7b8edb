// The summary, and the views that are tables.

import { badge, h, row, table } from "./dom.js";
import { counted, dollars, gpuOf, joined, linkTo, number, ranFor, share, since, size, sum, titleOf } from "./format.js";

export const MOST_COST_LINES = 200;

export function summary({ nodes, counts, cost }) {
  const cards = nodes.flatMap((node) => node.gpus);
  const [total, reserved] = [sum(cards, (card) => card.total_mib), sum(cards, (card) => card.reserved_mib)];
  const used = cards.some((card) => card.used_mib != null) && `${Math.round(share(sum(cards, (card) => card.used_mib), total))}% used`;
  const arriving = nodes.filter((node) => node.state === "starting").length;
  const present = nodes.filter((node) => !["starting", "stopped"].includes(node.state)).length;
  const idle = cost.lines.at(-1).dollars ?? 0;
  const unpriced = cost.unpriced_types.length > 0 && `${counted(cost.unpriced_types.length, "type")} without a price`;
  const money = (amount) => dollars(unpriced && !amount ? null : amount);
  const saved = cost.whole_card_total - cost.total;
  const tile = (title, figure, note) => h("div.panel", {}, h("h2", {}, title), h("strong", {}, figure), h("p", {}, note));
  return [
    tile("GPU memory reserved", total ? `${Math.round(share(reserved, total))}%` : "none",
      total ? joined(`${number(reserved / 1024)} of ${size(total)}`, used) : "no card is up"),
    tile("Running", number(counts.running ?? 0),
      joined(counts.starting && `${number(counts.starting)} starting`, `${number(counts.pending ?? 0)} waiting`)),
    tile("Nodes", number(present), joined(counted(cards.length, "card"), arriving && `${arriving} on the way`)),
    tile("Cost an hour", money(cost.hourly_now), unpriced || `${money(cost.hourly_now * 24)} a day at this rate`),
    tile("Spent in 24 hours", money(cost.total),
      saved > 0 ? `${dollars(saved)} saved by sharing` : "at the nodes' prices"),
    tile("Idle in 24 hours", money(idle), `${Math.round(share(idle, cost.total))}% of what was spent`),
  ];
}

export function actionsView(actions, total) {
  const rows = actions.map((action) => row(action.id, [
    h("a", { href: linkTo(action.id), title: action.id }, titleOf(action)),
    badge(action.state), action.project, gpuOf(action),
    action.peak.gpu_memory_mib != null && size(action.peak.gpu_memory_mib),
    action.node, `${since(action.submitted_at)} ago`, ranFor(action),
    action.attempts.length > 0 && dollars(action.cost), action.reason_code && h("code", {}, action.reason_code),
    action.reason ?? action.progress?.message ?? action.advice,
  ]));
  const headers = ["Action", "State", "Project", "GPU memory", "Peak", "Node", "Submitted", "Ran for", "Cost", "Reason", "Detail"];
  return h("div.stack", {},
    table(headers, rows, total ? "No action matches." : ["Nothing here yet. Try ", h("code", {}, "rayfleet run -- echo hello")]),
    rows.length > 0 && rows.length < total && h("p.muted", {}, `Showing ${rows.length} of ${number(total)}, newest first.`));
}

export function servicesView(services) {
  const rows = services.map((service) => {
    const replicas = service.instances.filter((replica) => replica.state !== "ended");
    const link = (replica) => (service.pool ? replica.id : h("a", { href: linkTo(replica.id), title: replica.state }, replica.id));
    return row(service.name, [
      h("strong", {}, service.name), badge(service.state),
      service.desired == null ? service.replicas : `${service.replicas} of ${service.desired}`,
      service.in_flight, service.queued, service.version, service.url,
      replicas.map((replica) => h("div", {}, link(replica))), service.failure ?? service.reason,
    ]);
  });
  const headers = ["Service", "State", "Ready", "In flight", "Queued", "Version", "Address", "Replicas", "Detail"];
  return table(headers, rows, ["No service is deployed. Add one with ", h("code", {}, "rayfleet service deploy -f FILE")]);
}

/** The last line of a bill is its idle time. `names` has those of the actions, when it is by action. */
export function costView({ bill, names }) {
  const [idle, charged] = [bill.lines.at(-1), bill.lines.slice(0, -1)];
  const rest = charged.splice(MOST_COST_LINES);
  if (rest.length) {
    const added = (field) => sum(rest, (line) => line[field]);
    charged.push({ key: `${number(rest.length)} more`, dollars: added("dollars"), whole_card_dollars: added("whole_card_dollars") });
  }
  const rows = [...charged, idle].map((line, place) => {
    const percent = share(line.dollars ?? 0, bill.total);
    return row(place, [
      line !== idle && names.has(line.key) ? h("a", { href: linkTo(line.key) }, names.get(line.key)) : line.key,
      h("div.share", { class: line === idle ? "idle" : null }, h("div", { style: `width: ${percent.toFixed(1)}%` })),
      line.dollars != null && `${Math.round(percent)}%`, dollars(line.dollars), dollars(line.whole_card_dollars),
    ]);
  });
  rows.push(row("total", ["Total", "", "", dollars(bill.total), dollars(bill.whole_card_total)].map((cell) => h("strong", {}, cell))));
  return h("div.stack", {},
    table([bill.by[0].toUpperCase() + bill.by.slice(1), "Share of the bill", "%", "Cost", "With whole cards"], rows),
    h("p.muted", {}, "A node's bill is split by what each action reserved; what nobody reserved is idle."),
    bill.unpriced_types.length > 0 &&
      h("p.advice", {}, `Left out, as their price is unknown: ${bill.unpriced_types.join(", ")}. Set provider.fleet.prices.`));
}
