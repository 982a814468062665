-- Counts requests by interval. A connection sends one for each response, and `request` costs wrk
-- far less than `response`, for which it must parse the headers.
local ffi = require("ffi")
ffi.cdef("typedef struct { long s, ns; } moment; int clock_gettime(int, moment *);")
local CLOCK_MONOTONIC, moment = 1, ffi.new("moment")
local threads, text, interval, began = {}
counts = {}

local function now()
  ffi.C.clock_gettime(CLOCK_MONOTONIC, moment)
  return tonumber(moment.s) + tonumber(moment.ns) / 1e9
end

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  text, interval, began = wrk.format(), tonumber(args[1]), now()
end

function request()
  local index = math.floor((now() - began) / interval) + 1
  while #counts < index do table.insert(counts, 0) end
  counts[index] = counts[index] + 1
  return text
end

function done(summary)
  local errors = summary.errors
  io.write(string.format(
    '\nresult: {"counts": [%s], "errors": %.0f}\n', table.concat(threads[1]:get("counts"), ","),
    errors.status + errors.connect + errors.read + errors.write + errors.timeout))
end
