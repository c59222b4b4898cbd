// Turns the server's running totals into figures for the last minute.

const WINDOW_MS = 60_000;
let samples = [];

const keyOf = (model) => JSON.stringify([model.name, model.version]);

// Returns the upper edge of the bucket that holds a quantile.
function quantile(counts, edges, share) {
  let left = share * counts.reduce((sum, count) => sum + count, 0);
  if (!left) return "";
  const bucket = counts.findIndex((count) => (left -= count) <= 0);
  return bucket < edges.length ? `≤ ${edges[bucket] * 1000} ms` : `> ${edges.at(-1)} s`;
}

// Returns the models with their figures, and the seconds that those cover.
export function withRates(status, at) {
  samples.push({ at, models: new Map(status.models.map((model) => [keyOf(model), model])) });
  samples = samples.filter((sample) => sample.at >= at - WINDOW_MS);
  const seconds = (at - samples[0].at) / 1000;
  const models = status.models.map((model) => {
    const past = samples.map((sample) => sample.models.get(keyOf(model)));
    const since = (read, from, to = model) => Math.max(read(to) - read(from), 0);
    const first = past.find(Boolean);
    const latencies = model.latencies.map((_, bucket) => since((m) => m.latencies[bucket], first));
    const trend = samples.slice(1).map((sample, index) => {
      const served = past[index] ? since((m) => m.successes, past[index], past[index + 1] ?? past[index]) : 0;
      return (1000 * served) / (sample.at - samples[index].at);
    });
    return {
      ...model,
      perSecond: seconds && since((m) => m.successes, first) / seconds,
      failed: since((m) => m.failures, first),
      p50: quantile(latencies, status.latency_edges_s, 0.5),
      p99: quantile(latencies, status.latency_edges_s, 0.99),
      trend,
    };
  });
  return { models, seconds };
}
