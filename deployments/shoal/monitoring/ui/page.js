// Names and messages come from models and clients, so they only ever enter the page as text nodes.

const POLL_MS = 1000;
const HISTORY = 60;
const SVG = "http://www.w3.org/2000/svg";

const summary = document.getElementById("summary");
const login = document.getElementById("login");
const tables = document.getElementById("tables");
let token = "";
let recent = new Map();

function element(tag, children, className = "") {
  const made = document.createElement(tag);
  made.append(...children);
  if (className) made.className = className;
  return made;
}

function table(title, rows, columns) {
  if (!rows.length) return "";
  const kind = (name) => (name.startsWith("#") ? "number" : "");
  const names = Object.keys(columns);
  const head = element("tr", names.map((name) => element("th", [name.replace("#", "")], kind(name))));
  const body = rows.map((row) => element("tr", names.map((name) => element("td", [columns[name](row)], kind(name)))));
  return element("section", [element("h2", [title]), element("table", [head, ...body])]);
}

function state(text) {
  return element("span", [text.toLowerCase() || "not loaded"], { READY: "good", UNAVAILABLE: "bad" }[text.toUpperCase()]);
}

function sparkline(values) {
  const top = Math.max(...values, 1);
  const line = document.createElementNS(SVG, "polyline");
  line.setAttribute("points", values.map((value, index) => `${index * 2},${19 - (18 * value) / top}`).join(" "));
  const picture = document.createElementNS(SVG, "svg");
  picture.append(line);
  return picture;
}

// Returns the upper edge of the bucket that holds a quantile.
function quantile(counts, edges, share) {
  let left = share * counts.reduce((sum, count) => sum + count, 0);
  if (!left) return "";
  const bucket = counts.findIndex((count) => (left -= count) <= 0);
  return bucket < edges.length ? `≤ ${edges[bucket] * 1000} ms` : `> ${edges.at(-1)} s`;
}

// Adds to each model its request rates and latencies since the previous poll.
function withRates(models) {
  const before = recent;
  const at = performance.now();
  recent = new Map();
  return models.map((model) => {
    const key = JSON.stringify([model.name, model.version]);
    const old = before.get(key) ?? { ...model, at: 0, rates: [] };
    const perSecond = (field) => (Math.max(model[field] - old[field], 0) * 1000) / (at - old.at);
    const fresh = model.latencies.map((count, bucket) => Math.max(count - old.latencies[bucket], 0));
    const rates = [...old.rates, perSecond("successes")].slice(-HISTORY);
    recent.set(key, { ...model, at, rates, fresh, failing: perSecond("failures") });
    return recent.get(key);
  });
}

function show(status) {
  const short = (node) => node.slice(0, 8);
  const pairs = (object) => Object.entries(object).map(([key, value]) => `${key}=${JSON.stringify(value)}`).join("  ");
  const edges = status.latency_edges_s;
  tables.replaceChildren(
    table("Models", withRates(status.models), {
      Model: (m) => m.name,
      Version: (m) => m.version,
      State: (m) => state(m.state),
      "#Requests/s": (m) => m.rates.at(-1).toFixed(0),
      "Last minute": (m) => sparkline(m.rates),
      "#Failures/s": (m) => m.failing.toFixed(0),
      "#p50": (m) => quantile(m.fresh, edges, 0.5),
      "#p99": (m) => quantile(m.fresh, edges, 0.99),
      "Queued, by priority": (m) => Object.entries(m.queued).map(([level, depth]) => `${level}: ${depth}`).join(", ") || "none",
      "#Sequences": (m) => m.sequences,
      Note: (m) => m.reason,
    }),
    table("Instances", status.instances, {
      Instance: (i) => i.name,
      Version: (i) => i.version,
      State: (i) => state(i.state),
      "Host policy": (i) => i.host_policy,
      Node: (i) => short(i.node),
      "#PID": (i) => i.pid || "",
      Note: (i) => i.detail,
    }),
    table("Processes", [...status.routers, ...status.stores, { ...status.controller, role: "controller" }], {
      Role: (p) => p.role,
      Node: (p) => short(p.node),
      "#PID": (p) => p.pid,
      HTTP: (p) => p.http ?? "",
      gRPC: (p) => p.grpc ?? "",
      Metrics: (p) => p.metrics ?? "",
    }),
    table("Journal", status.journal ? [status.journal] : [], {
      Location: (j) => j.location,
      "#MiB": (j) => (j.bytes / 2 ** 20).toFixed(1),
      Note: (j) => (j.error ? `It ${j.error}` : `It survives ${j.survives}`),
    }),
    table("Nodes", status.nodes, {
      Node: (n) => short(n.id),
      Address: (n) => n.address,
      "#CPUs": (n) => n.resources.CPU ?? 0,
      "#GPUs": (n) => n.resources.GPU ?? 0,
      Labels: (n) => pairs({ ...n.labels, "ray.io/node-id": short(n.id) }),
      Note: (n) => (n.draining ? "draining" : ""),
    }),
    table("Host policies", Object.entries(status.host_policies), {
      Policy: ([name]) => name,
      Settings: ([, settings]) => pairs(settings),
    }),
  );
}

async function poll() {
  let problem = "";
  try {
    const response = await fetch("/shoal/status", { headers: token ? { Authorization: `Bearer ${token}` } : {} });
    const answer = await response.json();
    login.hidden = response.status !== 401;
    if (!response.ok) throw new Error(answer.error);
    show(answer);
    summary.textContent = `${answer.name}, at ${new Date().toLocaleTimeString()}`;
  } catch (error) {
    summary.textContent = problem = `No status: ${error.message}`;
  }
  summary.className = problem && "bad";
  tables.className = problem && "stale";
  setTimeout(poll, POLL_MS);
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  token = document.getElementById("token").value.trim();
});
poll();
