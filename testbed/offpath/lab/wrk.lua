-- With only `done` defined, wrk runs no Lua while it measures.
function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '\nresult: {"microseconds": %.0f, "responses": %.0f, "bad_status": %.0f, "broken": %.0f, ' ..
    '"mean": %f, "p50": %f, "p99": %f}\n',
    summary.duration, summary.requests, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout,
    summary.requests > 0 and latency.mean or 0, latency:percentile(50), latency:percentile(99)))
end
