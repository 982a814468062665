-- wrk counts statuses from 400 up by itself. To see the redirects too it must call Lua for every
-- response, which it does only if `response` is still defined once `init` has run.
local threads, began = {}, os.clock()
redirects = 0

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  if args[1] ~= "inspect" then response = nil end
  connections = tonumber(args[2])
end

function response(status)
  if status >= 300 and status < 400 then redirects = redirects + 1 end
end

-- wrk's own `latency(i)` scans the whole histogram for each bin, which can take minutes. This is
-- its `stats`, with a bin for each microsecond.
local ffi = require("ffi")
ffi.cdef("typedef struct { uint64_t count, limit, min, max, data[]; } wrk_stats;")

-- The latencies that were measured, as JSON pairs of microseconds and a count.
--
-- Before `done`, wrk's `stats_correct` adds requests that were never sent: for each real one, a copy
-- at every multiple of the mean interval below it, down to that interval. So a bin above the
-- interval has gained just what the bin one interval higher now holds.
local function measured(summary, latency, connections)
  local stats = ffi.cast("wrk_stats **", latency)[0]
  assert(tonumber(stats.min) == latency.min and tonumber(stats.max) == latency.max,
    "this version of wrk keeps its latencies in another form")
  local rounds = math.floor(summary.requests / connections)
  local interval = rounds > 0 and math.floor(summary.duration / rounds) or math.huge
  local bins, most = {}, latency.max
  for time = latency.min, most do
    local count = tonumber(stats.data[time])
    if time > interval and time + interval <= most then
      count = count - tonumber(stats.data[time + interval])
    end
    if count > 0 then table.insert(bins, string.format("[%.0f,%.0f]", time, count)) end
  end
  return table.concat(bins, ",")
end

function done(summary, latency)
  local busy = os.clock() - began
  local redirected = 0
  for _, thread in ipairs(threads) do redirected = redirected + thread:get("redirects") end
  local errors = summary.errors
  io.write(string.format(
    '\nresult: {"microseconds": %.0f, "busy_us": %.0f, "responses": %.0f, "bad_status": %.0f, ' ..
    '"broken": %.0f, "beyond_timeout": %.0f, "histogram": [%s]}\n',
    summary.duration, busy * 1e6, summary.requests, errors.status + redirected,
    errors.connect + errors.read + errors.write, errors.timeout,
    measured(summary, latency, threads[1]:get("connections"))))
end
