-- Detects data loss and enforces the grace period. `incarnation.rs` is the client side.

-- Returns true if INFO shows that the running server may have lost keys, or may have been assigned
-- a slot without its keys. CONFIG RESETSTAT counts because it erases the other statistics.
local function may_have_lost_keys()
  local command_stats = call('INFO', 'commandstats')
  for _, command in ipairs({
    'flushall', 'flushdb', 'swapdb', 'replicaof', 'slaveof', 'config|resetstat',
    'cluster|setslot', 'cluster|reset',
  }) do
    if find(command_stats, 'cmdstat_' .. command .. ':calls=[1-9]') then
      return true
    end
  end
  return not find(call('INFO', 'stats'), 'evicted_keys:0\r', 1, true)
end

-- Raises EVICTS if the server has a memory limit and a policy that can evict keys.
local function check_eviction_policy()
  local memory_info = call('INFO', 'memory')
  local policy = match(memory_info, 'maxmemory_policy:(%S+)')
  if policy and policy ~= 'noeviction' and not find(memory_info, '\nmaxmemory:0\r', 1, true) then
    error(redis.error_reply('EVICTS ' .. policy))
  end
end

-- Reads the marker, and replaces it if it is missing or belongs to another incarnation. Reserves
-- `ticket_count` tickets from the counter, except during the grace period.
--
-- The marker is VERSION RUN_ID PROMOTION_ID EPOCH GRACE_START COUNTER. GRACE_START is the latest
-- time at which the server may have lost data.
--
-- Returns the server time, the remaining grace period, the first reserved ticket and the run_id.
-- Times are in microseconds.
local function check_marker(ticket_count)
  local info = call('INFO', 'server', 'replication')
  local _, role_end = find(info, 'role:master', 1, true)
  if not role_end then
    error(redis.error_reply('READONLY This server is a replica.'))
  end
  local _, run_id_offset = find(info, 'run_id:', 1, true)
  local _, promotion_id_offset = find(info, 'master_replid2:', role_end, true)
  if not (run_id_offset and promotion_id_offset) then
    error(redis.error_reply('NORUN in INFO'))
  end
  local run_id = string.sub(info, run_id_offset + 1, run_id_offset + 40)
  local promotion_id = string.sub(info, promotion_id_offset + 1, promotion_id_offset + 40)
  -- Redis resets master_replid2 to zeros when it no longer needs it, which is not a data loss.
  local was_promoted = promotion_id ~= '0000000000000000000000000000000000000000'
  if ARGV[3] == '1' then
    check_eviction_policy()
  end

  local time = call('TIME')
  local now, grace_period = time[1] * 1e6 + time[2], tonumber(ARGV[2])
  local marker = call('GET', MARKER_KEY)
  local marker_prefix, stored_run_id, stored_promotion_id, stored_epoch, grace_start, counter
  if marker then
    marker_prefix, stored_run_id, stored_promotion_id, stored_epoch, grace_start, counter =
      match(marker, '^(leasehold/1 (%x+) (%x+) (%d+) (%d+) )(%d+)$')
    if not marker_prefix then
      error(redis.error_reply('FOREIGN ' .. (match(marker, '^leasehold/%d+') or 'marker')))
    end
    grace_start, counter = tonumber(grace_start), tonumber(counter)
  end

  -- One process can have several incarnations: a primary that was replaced and promoted again has
  -- missed writes. If it was never reconfigured as a replica, only the epoch shows the change.
  local epoch = ARGV[4] ~= '' and ARGV[4] or stored_epoch or '0'
  if stored_run_id ~= run_id
    or (was_promoted and stored_promotion_id ~= promotion_id)
    or stored_epoch ~= epoch
  then
    grace_start = now
    if not (marker or was_promoted or epoch ~= '0' or may_have_lost_keys()) then
      -- The uptime is a difference of whole seconds, so the start precedes `start_seconds + 1`.
      local start_seconds = match(info, 'server_time_usec:(%d+)%d%d%d%d%d%d\r')
        - match(info, 'uptime_in_seconds:(%-?%d+)')
      grace_start = math.min(now, (start_seconds + 1) * 1e6)
    end
    -- A lost ticket was at most one grace period ahead of the clock when it was issued.
    counter = math.max(counter or 0, math.max(now, grace_start + grace_period) + grace_period)
    marker_prefix =
      table.concat({ VERSION, run_id, promotion_id, epoch, format_number(grace_start), '' }, ' ')
    call('SET', MARKER_KEY, marker_prefix .. format_number(counter))
  end

  local grace_remaining = grace_period > 0 and math.max(grace_start + grace_period - now, 0) or 0
  local first_ticket = math.max(counter + 1, now)
  if ticket_count > 0 and grace_remaining == 0 then
    call('SET', MARKER_KEY, marker_prefix .. format_number(first_ticket + ticket_count - 1))
  end
  return now, grace_remaining, first_ticket, run_id
end

-- Calls `check_marker`, and raises GRACE during the grace period. Returns the server time, the
-- first reserved ticket and the run_id.
local function require_grace_ended(ticket_count)
  local now, grace_remaining, first_ticket, run_id = check_marker(ticket_count)
  if grace_remaining > 0 then
    error(redis.error_reply('GRACE ' .. format_number(grace_remaining)))
  end
  return now, first_ticket, run_id
end
