// What the page shows of a status, with what is wrong first.

import { withRates } from "./rates.js";
import { Table } from "./table.js";

const RECENT_FAULT_S = 300;
const LONG_BATCH_S = 30;
const SHOWN_EVENTS = 20;

const main = document.getElementById("tables");
const toned = (tone, text) => ({ tone, text });
const short = (node) => node.slice(0, 8);
const time = (seconds) => new Date(seconds * 1000).toLocaleTimeString();
const percent = (share) => (share == null ? "" : `${Math.round(100 * share)}%`);
const pairs = (object) => Object.entries(object).map(([key, value]) => `${key}=${JSON.stringify(value)}`).join("  ");
const nameOf = (model) => (model.version ? `${model.name} version ${model.version}` : model.name);
const faultOf = (instance) => instance.last_fault && `At ${time(instance.last_fault.time)}, ${instance.last_fault.cause}`;

function stateOf(model, all) {
  if (!model.state) return toned("quiet", "not loaded");
  if (model.state === "LOADING") return toned("", "loading");
  if (model.reason === "unloaded") return toned("quiet", "unloaded");
  if (model.state !== "READY") {
    return toned(all.some((other) => other.name === model.name && other.state === "READY") ? "warning" : "bad", "unavailable");
  }
  return toned(model.reason ? "warning" : model.asleep ? "quiet" : "good", model.asleep ? "asleep" : "ready");
}

function noteOf(model) {
  const rollout = model.rollout && `Its rollout has ${percent(model.rollout)} of the requests.`;
  const notes = [model.reason !== "unloaded" && model.reason, rollout, model.rolled_back].filter(Boolean);
  return toned(model.rolled_back ? "warning" : model.reason ? model.shown.tone : "", notes.join("\n"));
}

function linksOf(status) {
  return status.routers.flatMap((router) =>
    Object.entries(router.ray_fallbacks ?? {}).map(([actor, reason]) => ({ pid: router.pid, actor, reason })),
  );
}

function problemsOf(status, models) {
  const found = [];
  const add = (tone, subject, text) => found.push({ tone, subject, text });
  for (const model of models) {
    if (["bad", "warning"].includes(model.shown.tone)) add(model.shown.tone, nameOf(model), model.reason);
    if (model.rolled_back) add("warning", model.name, model.rolled_back);
    if (model.failed) add("warning", nameOf(model), "Some of its requests have failed within the last minute.");
  }
  for (const instance of status.instances) {
    const subject = `${instance.name} of ${instance.model}`;
    if (instance.last_fault?.time > status.time - RECENT_FAULT_S) {
      add("warning", subject, `${faultOf(instance)}. ${instance.state === "ready" ? "It was" : "It is being"} replaced.`);
    }
    if (instance.running_s >= LONG_BATCH_S) add("warning", subject, `It has been on one batch for over ${LONG_BATCH_S} s.`);
    if (!instance.node && instance.detail) add("warning", subject, instance.detail);
  }
  for (const router of status.silent_routers) add("bad", `router ${router.pid}`, "It has stopped reporting.");
  if (status.journal?.error) add("bad", "the journal", `It ${status.journal.error}.`);
  for (const node of status.nodes.filter((node) => node.draining)) add("warning", `node ${short(node.id)}`, "It is being drained.");
  for (const link of linksOf(status)) add("warning", `router ${link.pid}`, `It uses Ray calls to reach ${link.actor}: ${link.reason}`);
  return [...found.filter((problem) => problem.tone === "bad"), ...found.filter((problem) => problem.tone !== "bad")];
}

const problems = new Table(main, "Problems", {
  key: (p) => [p.subject, p.text],
  columns: [
    ["Where", (p) => toned(p.tone, p.subject)],
    ["What", (p) => p.text, "prose"],
  ],
});
const models = new Table(main, "Models", {
  key: (m) => [m.name, m.version],
  note: noteOf,
  columns: [
    ["Model", (m) => m.name],
    ["Version", (m) => m.version],
    ["State", (m) => m.shown],
    ["Instances", (m) => m.instances, "number"],
    ["Traffic", (m) => percent(m.share), "number"],
    ["Requests/s", (m) => m.perSecond.toFixed(m.perSecond < 10 ? 2 : 0), "number"],
    ["Trend", (m) => m.trend, "trend"],
    ["Failed", (m) => toned(m.failed ? "bad" : "", m.failed), "number"],
    ["p50", (m) => m.p50, "number"],
    ["p99", (m) => m.p99, "number"],
    ["Queued", (m) => Object.entries(m.queued).map(([level, depth]) => `${depth} at ${level}`).join(", ") || 0, "number"],
    ["Sequences", (m) => m.sequences, "number"],
  ],
});
const instances = new Table(main, "Instances", {
  key: (i) => i.id,
  note: (i) => toned(i.last_fault ? "warning" : "", [i.detail, faultOf(i)].filter(Boolean).join("\n")),
  columns: [
    ["Instance", (i) => i.name],
    ["Model", (i) => i.model],
    ["Version", (i) => i.version],
    ["State", (i) => toned(i.state === "ready" ? "good" : "", i.state)],
    ["Host policy", (i) => i.host_policy],
    ["Node", (i) => short(i.node)],
    ["PID", (i) => i.pid || "", "number"],
    ["Restarts", (i) => i.restarts, "number"],
    ["On batch", (i) => (i.running_s ? `${i.running_s} s` : ""), "number"],
  ],
});
const events = new Table(main, "Recent events", {
  key: (e) => [e.time, e.text],
  columns: [
    ["Time", (e) => time(e.time)],
    ["Event", (e) => toned({ error: "bad", warning: "warning" }[e.level], e.text), "prose"],
  ],
});
const processes = new Table(main, "Processes", {
  key: (p) => [p.role, p.node, p.pid],
  columns: [
    ["Role", (p) => p.role],
    ["Node", (p) => short(p.node)],
    ["PID", (p) => p.pid, "number"],
    ["HTTP", (p) => p.http],
    ["gRPC", (p) => p.grpc],
    ["Metrics", (p) => p.metrics],
  ],
});
const journal = new Table(main, "Journal", {
  key: () => "",
  note: (j) => (j.error ? toned("bad", `It ${j.error}.`) : `It survives ${j.survives}.`),
  columns: [
    ["Location", (j) => j.location, "prose"],
    ["Open sequences", (j) => j.sequences, "number"],
    ["MiB", (j) => (j.bytes / 2 ** 20).toFixed(1), "number"],
  ],
});
const nodes = new Table(main, "Nodes", {
  key: (n) => n.id,
  columns: [
    ["Node", (n) => short(n.id)],
    ["Address", (n) => n.address],
    ["State", (n) => (n.draining ? toned("warning", "draining") : toned("good", "up"))],
    ["CPUs", (n) => n.resources.CPU ?? 0, "number"],
    ["GPUs", (n) => n.resources.GPU ?? 0, "number"],
    ["Labels", (n) => pairs({ ...n.labels, "ray.io/node-id": short(n.id) }), "prose"],
  ],
});
const policies = new Table(main, "Host policies", {
  key: ([name]) => name,
  columns: [
    ["Policy", ([name]) => name],
    ["Settings", ([, settings]) => pairs(settings), "prose"],
  ],
});

// Returns the page's headline.
export function show(status) {
  const rated = withRates(status, performance.now());
  for (const model of rated.models) {
    const own = status.instances.filter((i) => i.model === model.name && i.version === model.version);
    model.instances = own.filter((instance) => instance.state === "ready").length;
    model.shown = stateOf(model, status.models);
  }
  const wrong = problemsOf(status, rated.models);
  const sequences = status.models.reduce((sum, model) => sum + model.sequences, 0);
  problems.show(wrong);
  models.show(rated.models, `Rates, failures and latencies cover the last ${Math.round(rated.seconds)} s.`);
  instances.show(status.instances);
  events.show(status.events.slice(-SHOWN_EVENTS).reverse());
  const journals = status.journal?.pid ? [{ ...status.journal, role: "journal" }] : [];
  processes.show([...status.routers, ...journals, { ...status.controller, role: "controller" }]);
  journal.show(status.journal ? [{ ...status.journal, sequences }] : []);
  nodes.show(status.nodes);
  policies.show(Object.entries(status.host_policies));
  if (!wrong.length) return toned("good", `Server ${status.name} has no problems.`);
  return toned(wrong[0].tone, `Server ${status.name} has ${wrong.length} problem${wrong.length > 1 ? "s" : ""}.`);
}
