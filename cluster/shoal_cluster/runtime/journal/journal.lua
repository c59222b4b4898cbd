-- Format 2 of the journal in Valkey or Redis. It applies one batch, by the same rules as transaction.py.
--
-- ARGV has the constants, the batch's header, and then each operation as its tag and its fields. A model's keys are:
--   model       a hash of its clock and its counts      open, ended   its rows, by when they expire or ended
--   s:SCOPE     the rows of a scope, by pin             holders       how many open rows each holder has
--   r:ROW       a row's records                         c:ROW         a session's callables
--   k:SCOPE     the receipts of a scope, by key         due           every key, by when to check it
--   notes       its notes, by scope                     noted         their scopes, in the order of writing
-- The models of one server's name share shoal:logs:NAME, their rows by the size of their records, and a field of
-- shoal:logs, which is the sum of those sizes. A field of shoal:clocks has the server's clock.
-- Nothing has a Redis expiry, because time must stand still while the server is down.

local cursor = 0
local function text() cursor = cursor + 1; return ARGV[cursor] end
local function number() return tonumber(text()) end
local function flag() return text() == '1' end
local function bit(value) return value and 1 or 0 end
local call, pack, spread, unpack = redis.call, cmsgpack.pack, unpack, cmsgpack.unpack

local KEY_BYTES, KEPT_STEPS, MAX_TICK, MAX_SERVER_TICK = number(), number(), number(), number()
local MAX_TOMBSTONES, MAX_CALLABLES, MAX_NOTES = number(), number(), number()
local MAX_MARGIN, max_logs, used = number(), number(), number()
local wall, name, window, max_bytes = number(), text(), number(), number()
local function prefix_of(model_name) return 'shoal:' .. #model_name .. ':' .. model_name .. ':' end
local prefix = prefix_of(name)
local OPEN, ENDED, HOLDERS, DUE = prefix .. 'open', prefix .. 'ended', prefix .. 'holders', prefix .. 'due'
local NOTES, NOTED = prefix .. 'notes', prefix .. 'noted'
local namespace = name:match('^[^/]*')
local LOGS = 'shoal:logs:' .. namespace
local TOO_LARGE, DERIVED_KEY, STEP_KEY = '\193', 'd', 's'

if wall == 0 then
  local time = call('TIME')
  wall = time[1] * 1000 + math.floor(time[2] / 1000)
end
-- A full server refuses only a script's first write, and no deletion. This script keeps within the limit by itself.
call('DEL', 'shoal:nothing')
local generation, view = spread(call('HMGET', 'shoal:journal', 'generation', 'view'))
generation = tonumber(generation) or 0
local may_lack_keys = generation > 0 and wall < (generation + 1) * 1000 + window
local last = tonumber(call('HGET', 'shoal:models', name)) or wall
call('HSET', 'shoal:models', name, wall)
local stored = call('GET', prefix .. 'model')
local model = stored and unpack(stored)
  or {now = 0, keys = 0, bytes = 0, evicted = 0, sessions = 0, generation = generation}
local function tick(since, longest) return math.min(math.max(wall - since, 0), longest) end
model.now = (model.now or model.clock) + tick(last, MAX_TICK)
local now, first_position = model.now, wall * 10
local clock = call('HGET', 'shoal:clocks', namespace)
local server_now, server_wall = unpack(clock or pack(wall, wall))
server_now = server_now + tick(server_wall, MAX_SERVER_TICK)
call('HSET', 'shoal:clocks', namespace, pack(server_now, wall))
model.evicted = math.min(model.evicted, now + window)  -- The window may have been shortened.

-- `free` is what the server can still take besides a reserve, and with less than `margin` it is nearly full.
local free, margin = math.huge, 0
if now >= (model.unlimited_until or 0) then
  local info = call('INFO', 'memory')
  local function figure(field) return tonumber(info:match('\n' .. field .. ':(%d+)')) or 0 end
  local limit = figure('maxmemory')
  if limit > 0 then
    margin = math.min(math.floor(limit / 8), MAX_MARGIN)
    free = limit - margin - (used > 0 and used or figure('used_memory')) + figure('mem_not_counted_for_evict')
  else
    model.unlimited_until = now + 1000  -- Asking takes as long as a batch does.
  end
end
local logs = tonumber(call('HGET', 'shoal:logs', namespace)) or 0

local function load(scope, pin)
  local data = call('HGET', prefix .. 's:' .. scope, pin)
  return data and unpack(data)
end

local function save(scope, pin, row) call('HSET', prefix .. 's:' .. scope, pin, pack(row)) end

local function count(row, change)
  if call('HINCRBY', HOLDERS, row.holder, change) == 0 then call('HDEL', HOLDERS, row.holder) end
  model.sessions = model.sessions + change * bit(row.session)
end

-- `id` has the row's model, scope and pin.
local function resize(id, row, size)
  if size == row.log then return end
  logs, free = call('HINCRBY', 'shoal:logs', namespace, size - row.log), free - (size - row.log)
  if logs == 0 then call('HDEL', 'shoal:logs', namespace) end
  if size > 0 then call('ZADD', LOGS, size, id) else call('ZREM', LOGS, id) end
  row.log = size
end

local function discard(id, row)
  local model_name, scope, pin = unpack(id)
  call('DEL', prefix_of(model_name) .. 'r:' .. pack(scope, pin))
  resize(id, row, 0)
end

-- Drops logs that are larger than `own_log`, the largest first, until `size` more bytes fit.
local function make_room(size, own_log)
  while true do
    local lacking = math.max(logs + size - max_logs, size - free)
    -- If all the logs together would not make the room, they stay.
    if lacking <= 0 or lacking > logs then return lacking <= 0 end
    local id, largest = spread(call('ZRANGE', LOGS, -1, -1, 'WITHSCORES'))
    if not id or tonumber(largest) <= own_log then return false end
    local model_name, scope, pin = unpack(id)
    local rows = prefix_of(model_name) .. 's:' .. scope
    local row = unpack(call('HGET', rows, pin))
    discard(id, row)
    row.dropped = true
    call('HSET', rows, pin, pack(row))
  end
end

local function log(scope, pin, row, record, truncate)
  local id = pack(name, scope, pin)
  if truncate then
    discard(id, row)
    row.dropped = nil
  end
  if record == '' or row.dropped then return end
  if record ~= TOO_LARGE and make_room(#record, row.log + #record) then
    call('RPUSH', prefix .. 'r:' .. pack(scope, pin), record)
    resize(id, row, row.log + #record)
  else
    discard(id, row)
    row.dropped = true
  end
end

-- Returns an answer as it is stored. A small one may use the reserve.
local function fitting(answer)
  if answer == TOO_LARGE or #answer > math.max(free, KEY_BYTES) then return '' end
  free = free - #answer
  return answer
end

local function finish(scope, pin, row, reason)
  local id = pack(scope, pin)
  if row.reason == '' then
    count(row, -1)
    call('ZREM', OPEN, id)
    call('DEL', prefix .. 'c:' .. id)
    discard(pack(name, scope, pin), row)
  end
  row.reason, row.ended = reason, wall
  call('ZADD', ENDED, now, id)
  save(scope, pin, row)
  return row
end

local function begin(scope, pin, row)
  row.start_position, row.began = row.position, wall
  local fields = call('HGETALL', prefix .. 's:' .. scope)
  for index = 1, #fields, 2 do
    if fields[index] ~= pin then row.began = math.max(row.began, unpack(fields[index + 1]).began + 1) end
  end
  return row
end

local function blank(scope, pin)
  return begin(scope, pin, {
    token = '', holder = '', position = first_position, steps = 0, started = 0, recoverable = true, ttl = 0,
    number = 0, strikes = 0, ends = 0, log = 0,
  })
end

local function current(scope, pin, position)
  local row = load(scope, pin)
  if row and row.reason == '' and row.position < position then finish(scope, pin, row, 'lost') end
  return row
end

local function describe(pin, row)
  local remaining = row.reason == '' and row.expires - now or 0
  local since, key, fingerprint = spread(row.calling or {false, '', ''})
  return {
    pin, row.token, row.holder, row.position, bit(row.recoverable and not row.dropped), row.reason, remaining,
    row.steps, row.started, row.number, row.strikes, since and server_now - since, key, fingerprint,
    row.start_position, wall - row.began, row.reason == '' and 0 or wall - row.ended,
  }
end

local function load_key(scope, key)
  local data = call('HGET', prefix .. 'k:' .. scope, key)
  return data and unpack(data)
end

-- Replaces or deletes a receipt, and keeps the counts.
local function put_key(scope, key, old, new, due)
  model.keys = model.keys + bit(new and new.counted) - bit(old and old.counted)
  model.bytes = model.bytes + (new and #new.answer or 0) - (old and #old.answer or 0)
  if new then
    call('HSET', prefix .. 'k:' .. scope, key, pack(new))
    call('ZADD', DUE, due, pack(scope, key))
  else
    call('HDEL', prefix .. 'k:' .. scope, key)
    call('ZREM', DUE, pack(scope, key))
  end
end

local function is_kept(scope, receipt)
  local row = receipt.pin and load(scope, receipt.pin)
  return row and row.reason == '' and row.started > 0
    and receipt.step >= row.started and receipt.step > row.steps - KEPT_STEPS
end

local function live(scope, receipt)
  return receipt and (receipt.expires > now or is_kept(scope, receipt)) and receipt
end

local function describe_key(receipt)
  return {receipt.fingerprint, bit(receipt.applied), receipt.answer, bit(receipt.lease > now), receipt.step or 0}
end

local function end_all(ids, reason_for)
  for _, id in ipairs(ids) do
    local scope, pin = unpack(id)
    local row = load(scope, pin)
    local reason = reason_for(row)
    if reason then finish(scope, pin, row, reason) else call('ZADD', OPEN, row.expires, id) end
  end
end

-- Turns a model of format 1 into format 2. A process that still runs format 1 then fails on the clock's new name,
-- connects again, and is refused.
local function migrate()
  model.clock = nil
  for _, rows in ipairs({OPEN, ENDED}) do
    for _, id in ipairs(call('ZRANGE', rows, 0, -1)) do
      local scope, pin = unpack(id)
      local row, size = load(scope, pin), 0
      row.number = row.started > 0 and row.steps - row.started + 1 or 0
      row.strikes, row.ends, row.log = 0, 0, 0
      row.ended = 0
      row.began, row.start_position = 0, row.started > 0 and row.started or row.position
      for _, record in ipairs(call('LRANGE', prefix .. 'r:' .. id, 0, -1)) do size = size + #record end
      resize(pack(name, scope, pin), row, size)
      free = free + size  -- The server has counted it already.
      save(scope, pin, row)
    end
  end
  -- The key "n" + KEY said that the request KEY had called a sequence. A stateless request that did so from a shared
  -- batch cannot run again, because it would derive other keys. A step's such key never had an answer.
  for _, id in ipairs(call('ZRANGE', DUE, 0, -1)) do
    local scope, key = unpack(id)
    if key:sub(1, 1) == 'n' then
      local note, old = load_key(scope, key), load_key(scope, key:sub(2))
      put_key(scope, key, note, false)
      if not note.pin and (note.answer == 'shared' or note.answer == '') and not (old and old.applied) then
        note.answer = ''
        put_key(scope, key:sub(2), old, note, note.expires)
      end
    end
  end
end

local function age_derived_keys(by)
  local ids = call('ZRANGE', DUE, 0, -1, 'WITHSCORES')
  for index = 1, #ids, 2 do
    local scope, key = unpack(ids[index])
    if key:sub(1, 1) == DERIVED_KEY then
      local receipt = load_key(scope, key)
      receipt.expires = receipt.expires - by
      put_key(scope, key, receipt, receipt, ids[index + 1] - by)
    end
  end
  model.evicted = model.evicted - by
end

-- A START may have been lost, and its steps would then get the replies of the same numbers in the sequence before.
local function forget_numbers()
  for _, id in ipairs(call('ZRANGE', DUE, 0, -1)) do
    local scope, key = unpack(id)
    if key:sub(1, 1) == STEP_KEY then put_key(scope, key, load_key(scope, key), false) end
  end
end

local function sweep()
  local behind = server_now - now
  if behind > (model.behind or behind) then age_derived_keys(behind - model.behind) end
  model.behind = behind
  if model.generation ~= generation then  -- The server has restarted, and may have lost writes.
    model.generation = generation
    end_all(call('ZRANGE', OPEN, 0, -1), function() return 'lost' end)
    forget_numbers()
  end
  end_all(call('ZRANGEBYSCORE', OPEN, '-inf', now), function(row) return row.expires <= now and 'expired' end)
  for _, id in ipairs(call('ZRANGEBYSCORE', DUE, '-inf', now)) do
    local scope, key = unpack(id)
    local old, new = load_key(scope, key), false
    if is_kept(scope, old) then
      new = load_key(scope, key)
      new.counted = false
    end
    put_key(scope, key, old, new, now + window)
  end
end

local function renew_note(scope)
  model.noted = (model.noted or 0) + 1
  call('ZADD', NOTED, model.noted, scope)
end

local function evict(evictions)
  local rank
  -- Answers give way early, so that they neither crowd the server nor cost a sequence its log.
  local excess = math.min(2 * margin - free, model.bytes - math.floor(margin / 4))
  excess = math.max(excess, model.keys * KEY_BYTES + model.bytes - max_bytes)
  while model.bytes > 0 and excess > 0 do
    -- Finding a key by its rank takes logarithmic time, but by its offset from a score linear time.
    rank = rank and rank + 1 or call('ZCOUNT', DUE, '-inf', model.evicted - 1)
    local id, due = spread(call('ZRANGE', DUE, rank, rank, 'WITHSCORES'))
    if not id then break end
    local scope, key = unpack(id)
    local old = load_key(scope, key)
    if old.answer ~= '' then
      local size = #old.answer
      old.answer, model.bytes = '', model.bytes - size
      excess, free = excess - size, free + size
      call('HSET', prefix .. 'k:' .. scope, key, pack(old))
      model.evicted = tonumber(due)
    end
  end
  for _ = MAX_TOMBSTONES + 1, call('ZCARD', ENDED) do
    local scope, pin = unpack(call('ZPOPMIN', ENDED)[1])
    call('HDEL', prefix .. 's:' .. scope, pin)
  end
  for _ = 1, math.min(call('ZCARD', NOTED) - MAX_NOTES, evictions) do
    local scope = call('ZPOPMIN', NOTED)[1]
    if call('EXISTS', prefix .. 'k:' .. scope) == 1 then renew_note(scope) else call('HDEL', NOTES, scope) end
  end
end

-- Receipts that another version's sequence wrote since must stay below the new START.
local function may_count_on(scope, row)
  for _, other in ipairs(row.calling and {} or call('HVALS', prefix .. 's:' .. scope)) do
    if unpack(other).steps > row.steps then return false end
  end
  return true
end

local operations = {}

operations['41'] = function()  -- Lookup
  local scope, key, touch, pin, position, handle = text(), text(), flag(), text(), number(), text()
  local note = flag() and call('HGET', NOTES, scope)
  if position > 0 then current(scope, pin, position) end
  local rows, fields = {}, call('HGETALL', prefix .. 's:' .. scope)
  for index = 1, #fields, 2 do
    local row = unpack(fields[index + 1])
    if touch and row.reason == '' then
      row.expires = now + row.ttl
      save(scope, fields[index], row)
    end
    rows[#rows + 1] = describe(fields[index], row)
  end
  local receipt = key ~= '' and live(scope, load_key(scope, key))
  local callable = handle ~= '0' and call('HGET', prefix .. 'c:' .. pack(scope, '0'), handle)
  receipt = receipt and describe_key(receipt) or {}
  return {rows, receipt, callable or '', note or '', now, server_now, generation, bit(may_lack_keys)}
end

operations['43'] = function()  -- Claim
  local scope, pin, expected, position, fresh = text(), text(), text(), number(), flag()
  local token, holder, ttl, max_sessions, seen_generation = text(), text(), number(), number(), number()
  local stays_calling = flag()
  local row, id = current(scope, pin, position), pack(scope, pin)
  local is_open = row and row.reason == '' or false
  if not (is_open and row.token == token) then
    if (row and row.token or '') ~= expected or is_open == fresh then return 0 end
    if seen_generation >= 0 and seen_generation ~= generation then return 0 end
    if max_sessions > 0 and model.sessions >= max_sessions then return 0 end
    row = row or blank(scope, pin)
    if fresh then
      row.position = math.max(row.position + 1, first_position)
      local may_be_repeat = row.ends > 0 or row.calling
      if row.steps == 0 or not may_be_repeat or not may_count_on(scope, row) then row.steps = row.position end
      if not stays_calling then row.calling = nil end
      row.reason, row.started, row.recoverable, row.session = '', 0, true, max_sessions > 0
      row.number, row.strikes, row.ends, row.dropped = 0, 0, 0, nil
      begin(scope, pin, row)
      call('ZREM', ENDED, id)
    else
      count(row, -1)
    end
    row.token, row.holder, row.ttl, row.expires = token, holder, ttl, now + ttl
    count(row, 1)
    call('ZADD', OPEN, row.expires, id)
    save(scope, pin, row)
  end
  return {describe(pin, row), call('LRANGE', prefix .. 'r:' .. id, 0, -1), call('HKEYS', prefix .. 'k:' .. scope)}
end

operations['45'] = function()  -- Write
  local scope, pin, token, position, recoverable = text(), text(), text(), number(), flag()
  local is_step, starts, truncate, record = flag(), flag(), flag(), text()
  local key, fingerprint, answer, counted, reason = text(), text(), text(), flag(), text()
  local step_number, strikes, calls, kept = number(), number(), flag(), flag()
  local row = current(scope, pin, position) or finish(scope, pin, blank(scope, pin), 'lost')
  if row.token ~= token or row.reason ~= '' or row.position ~= position then
    return bit(row.token == token and row.position - row.ends == position + 1)
  end
  row.position, row.steps, row.recoverable, row.expires = position + 1, row.steps + bit(is_step), recoverable, now + row.ttl
  if starts then begin(scope, pin, row).started = row.steps end
  row.strikes = strikes
  if is_step then
    row.number, row.calling = step_number, nil
  elseif calls then
    row.calling = row.calling or {server_now, key, fingerprint}
  end
  log(scope, pin, row, record, truncate)
  if key ~= '' and not calls then
    local receipt = {
      pin = kept and pin or nil, step = row.steps, holder = '', lease = 0, expires = now + window, counted = counted,
      fingerprint = fingerprint, applied = true, answer = fitting(answer),
    }
    put_key(scope, key, load_key(scope, key), receipt, receipt.expires)
  end
  if reason ~= '' then finish(scope, pin, row, reason) else save(scope, pin, row) end
  return 1
end

operations['46'] = function()  -- End
  local scope, pin, token, position, reason = text(), text(), text(), number(), text()
  local row = current(scope, pin, position)
  if (row and row.token or '') ~= token or (row and row.position or 0) ~= position then
    if not row or row.ends == 0 or row.token ~= token then return 0 end
    return bit(row.position == position + 1 or (token == '' and position == 0))  -- It is a resend.
  end
  row = row or blank(scope, pin)
  row.position, row.ends = row.position + 1, row.ends + 1
  if reason == 'superseded' then begin(scope, pin, row) end
  finish(scope, pin, row, reason)
  return 1
end

operations['47'] = function()  -- Keep
  local scope, key, fingerprint, holder, answer, lease = text(), text(), text(), text(), text(), number()
  local needs_lease = flag() or (answer == '' and lease == 0)
  local leased = number()
  local stored_key = load_key(scope, key)
  local old = live(scope, stored_key)
  if leased > 0 and leased <= server_now - window and not (old and old.step == leased) then
    return old and describe_key(old) or 1
  end
  if old and old.holder ~= holder then
    if old.fingerprint ~= fingerprint or old.applied or needs_lease or (old.lease > now and answer == '') then
      return describe_key(old)
    end
  elseif not old and answer == '' and lease > 0 and ((model.keys + 1) * KEY_BYTES > max_bytes or free < 0) then
    return 0
  end
  local new = (answer ~= '' or lease > 0) and {
    holder = lease > 0 and holder or '', lease = lease > 0 and now + lease or 0, counted = true,
    expires = now + window + (answer ~= '' and 0 or lease),
    step = old and (old.step or 0) or (leased > 0 and leased or server_now),
    fingerprint = fingerprint, applied = answer ~= '', answer = fitting(answer),
  }
  put_key(scope, key, stored_key, new, new and new.expires)
  return 1
end

operations['48'] = function()  -- SetCallable
  local scope, handle, data = text(), text(), text()
  local row, callables = load(scope, '0'), prefix .. 'c:' .. pack(scope, '0')
  if not row or row.reason ~= '' then return 0 end
  call('HDEL', callables, handle)
  if data == '' then return 1 end
  return call('HLEN', callables) < MAX_CALLABLES and call('HSET', callables, handle, data) or 0
end

operations['53'] = function()  -- Note
  local scope, expected, data = text(), text(), text()
  local old = call('HGET', NOTES, scope) or ''
  if old ~= expected then return bit(old == data) end
  if data == '' then
    call('HDEL', NOTES, scope)
    call('ZREM', NOTED, scope)
  else
    call('HSET', NOTES, scope, data)
    renew_note(scope)
  end
  return 1
end

operations['49'] = function()  -- Census
  local unload = text() .. '/'
  if unload ~= '/' then
    end_all(call('ZRANGE', OPEN, 0, -1), function(row) return row.holder:sub(1, #unload) == unload and 'unloaded' end)
  end
  return {call('HGETALL', HOLDERS), call('EXISTS', DUE)}
end

local function delete_model()
  end_all(call('ZRANGE', OPEN, 0, -1), function() return 'unloaded' end)
  for _, id in ipairs(call('ZRANGE', ENDED, 0, -1)) do call('UNLINK', prefix .. 's:' .. unpack(id)) end
  for _, id in ipairs(call('ZRANGE', DUE, 0, -1)) do call('UNLINK', prefix .. 'k:' .. unpack(id)) end
  call('UNLINK', ENDED, DUE, NOTES, NOTED, prefix .. 'model')
  call('HDEL', 'shoal:models', name)
  for _, other in ipairs(call('HKEYS', 'shoal:models')) do
    if other:match('^[^/]*') == namespace then return end
  end
  call('HDEL', 'shoal:clocks', namespace)
end

if model.clock then migrate() end
local results = {}
if ARGV[cursor + 1] == 'delete' then
  delete_model()
else
  sweep()
  while cursor < #ARGV do
    results[#results + 1] = operations[text()]()
  end
  make_room(0, 0)
  evict(2 * #results)
  call('SET', prefix .. 'model', pack(model))
end
local is_full, is_crowded = (model.keys + 1) * KEY_BYTES > max_bytes, free < margin or logs > 0.9 * max_logs
return {bit(is_full), bit(is_crowded), results, generation, view or ''}
