// Figures as people read them. An unknown value is never shown as zero.

export const LIVE_STATES = ["pending", "starting", "running"];

export const sum = (items, pick) => items.reduce((total, item) => total + (pick(item) ?? 0), 0);
export const share = (part, whole) => (whole ? Math.min(100, (100 * part) / whole) : 0);
export const number = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 1 });
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const titleOf = (action) => action.name ?? action.id;

export function size(mib) {
  if (mib == null) return "unknown";
  return mib > 0 && mib < 1024 ? `${Math.round(mib)} MiB` : `${number(mib / 1024)} GiB`;
}

export function byteSize(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${number(bytes / 1024 ** power)} ${units[power]}`;
}

export function dollars(amount) {
  if (amount == null) return "unknown";
  if (amount > 0 && amount < 0.0001) return "<$0.0001";
  const digits = amount > 0 && amount < 0.1 ? 4 : 2;
  return `$${amount.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m ${whole % 60}s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)}h ${Math.floor(whole / 60) % 60}m`;
  return `${Math.floor(whole / 86400)}d ${Math.floor(whole / 3600) % 24}h`;
}

export const since = (time) => duration(Date.now() / 1000 - time);

export function ranFor({ started_at, ended_at }) {
  if (started_at == null) return null;
  return ended_at == null ? since(started_at) : duration(ended_at - started_at);
}

/** The GPU memory that an action holds, else what it asked for. */
export function gpuOf({ gpus, spec }) {
  if (gpus.length) return size(sum(gpus, (slice) => slice.memory_mib)) + (gpus.length > 1 ? ` on ${gpus.length} cards` : "");
  const each = spec.gpu_memory?.replace(/(?=[MG]iB)/, " ");
  if (each) return spec.gpus && spec.gpus !== 1 ? `${spec.gpus} × ${each}` : each;
  return spec.gpus === "all" ? "all cards" : spec.gpus ? counted(spec.gpus, "card") : "no GPU";
}

/** The address of an action's panel over the present view. */
export function linkTo(id) {
  return `#/${location.hash.split("/")[1] || "fleet"}/${encodeURIComponent(id)}`;
}
