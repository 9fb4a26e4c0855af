-- Checks the permissions and the marker. Takes no claims. Returns the remaining grace period, the
-- run_id and the server time.

-- Redis does not roll back a script after a denied command, so permissions are checked in advance.
local namespace, hash_tag = match(MARKER_KEY, '^([^/]+)/marker(.*)$')
local lock_key = namespace .. ':' .. hash_tag .. 'NAME'
local queue_key = namespace .. '/line:' .. hash_tag .. 'NAME'
local denied_commands = {}
for _, command in ipairs({
  { 'INFO' }, { 'TIME' }, { 'GET', MARKER_KEY }, { 'PERSIST', MARKER_KEY },
  { 'MGET', lock_key }, { 'SET', lock_key, '' }, { 'PEXPIRE', lock_key, '0' },
  { 'PEXPIRETIME', lock_key }, { 'PTTL', lock_key }, { 'DEL', lock_key },
  { 'EXISTS', queue_key }, { 'PEXPIREAT', queue_key, '0' }, { 'ZADD', queue_key, '0', '' },
  { 'ZREM', queue_key, '' }, { 'ZSCORE', queue_key, '' }, { 'ZRANGE', queue_key, '0', '0' },
  { 'ZLEXCOUNT', queue_key, '-', '+' }, { 'ZREMRANGEBYLEX', queue_key, '-', '+' },
  { 'PUBLISH', namespace .. '/wake:CLIENT', '' },
}) do
  if not redis.acl_check_cmd(unpack(command)) then
    denied_commands[#denied_commands + 1] = table.concat(command, ' ', 1, math.min(#command, 2))
  end
end
if #denied_commands > 0 then
  return redis.error_reply('NOPERM this user may not run ' .. table.concat(denied_commands, ', '))
end

local now, grace_remaining, _, run_id = check_marker(0)
return { grace_remaining, run_id, now }
