-- wrk counts statuses from 400 up by itself. To see the redirects too it must call Lua for every
-- response, which it does only if `response` is still defined once `init` has run.
local threads = {}
redirects = 0

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  if args[1] ~= "inspect" then response = nil end
end

function response(status)
  if status >= 300 and status < 400 then redirects = redirects + 1 end
end

function done(summary, latency)
  local redirected = 0
  for _, thread in ipairs(threads) do redirected = redirected + thread:get("redirects") end
  local errors = summary.errors
  io.write(string.format(
    '\nresult: {"microseconds": %.0f, "responses": %.0f, "bad_status": %.0f, "broken": %.0f, ' ..
    '"mean": %f, "p50": %f, "p99": %f}\n',
    summary.duration, summary.requests, errors.status + redirected,
    errors.connect + errors.read + errors.write + errors.timeout,
    summary.requests > 0 and latency.mean or 0, latency:percentile(50), latency:percentile(99)))
end
