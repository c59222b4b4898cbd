-- Records which run of the server holds the journal. If writes may have been lost since the last, it raises the
-- generation, which ends every open sequence. It returns the journal's format, its birth, which tells it from others,
-- its generation and its view. It changes nothing if the view is not the one that the caller has read.
--
-- Unless the caller's proof decides, as views.py explains, nothing was lost only if the last run synced each write to
-- its log, and this run has replayed that very log.
-- shoal:logged proves the second. It is written to the log alone, so that no snapshot and no replica has it. A rewrite
-- of the log leaves it out too, which is why this script runs every second or two.

local format, run, synced, former_primary, birth_seen_before, proof, old_view, view = unpack(ARGV)
local fields = redis.call('HMGET', 'shoal:journal', 'format', 'run', 'synced', 'former_primary', 'birth', 'taken_for_new')
local old_format, old_run, was_synced, old_former_primary, birth, taken_for_new = unpack(fields)
if old_format and old_format ~= format and old_format ~= '1' then return {tonumber(old_format) or -1, '', 0, ''} end
local function facts()
  local generation, stored_view = unpack(redis.call('HMGET', 'shoal:journal', 'generation', 'view'))
  return {tonumber(format), birth or '', tonumber(generation) or 0, stored_view or ''}
end
if facts()[4] ~= old_view then return facts() end

local replayed = redis.call('GET', 'shoal:logged') == old_run
redis.call('DEL', 'shoal:logged')  -- A full server refuses only a script's first write, and no deletion.
local restarted = old_run and old_run ~= run
local promoted = former_primary ~= '' and former_primary ~= (old_former_primary or former_primary)
-- Only a process that knew the earlier journal can tell an emptied server from a new one, and it may not be first here.
if not birth then
  birth, taken_for_new = table.concat(redis.call('TIME'), '.'), not old_run
  redis.call('HSET', 'shoal:journal', 'birth', birth)
  if taken_for_new then redis.call('HSET', 'shoal:journal', 'taken_for_new', 1) end
end
local was_emptied = taken_for_new and birth_seen_before ~= '' and birth_seen_before ~= birth
local may_lack_writes = promoted or (restarted and not (was_synced == '1' and replayed))
if was_emptied or proof == 'behind' or (may_lack_writes and proof ~= 'complete') then
  -- A generation is the second at which it began, so that none is used again after its own record was lost.
  local raised = redis.call('HINCRBY', 'shoal:journal', 'generation', 1)
  redis.call('HSET', 'shoal:journal', 'generation', math.max(raised, tonumber(redis.call('TIME')[1])))
  redis.call('HDEL', 'shoal:journal', 'taken_for_new')
end
redis.call('HSET', 'shoal:journal', 'format', format, 'run', run, 'synced', synced, 'former_primary', former_primary)
if view ~= old_view then redis.call('HSET', 'shoal:journal', 'view', view) end
redis.set_repl(redis.REPL_AOF)
redis.call('SET', 'shoal:logged', run)
redis.set_repl(redis.REPL_NONE)
redis.call('DEL', 'shoal:logged')
return facts()
