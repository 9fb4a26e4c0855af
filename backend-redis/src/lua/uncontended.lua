-- The uncontended fast path of the scripts that create claims.

-- A free lock can have a queue if another library has just released it. One EXISTS call excludes
-- that case for most batches.
local has_no_queues =
  call('EXISTS', unpack(KEYS, QUEUE_OFFSET + 1, QUEUE_OFFSET + claim_count)) == 0

-- Stores the claim at `index` inline if its name has no other claim. Returns a true value on
-- success. `ticket_text` is the result of `format_number`.
local function acquire_inline(index, ticket_text, lease_ms)
  local value = VERSION .. ' ' .. ticket_text .. ' ' .. ARGV[CLAIM_OFFSET + index]
  return (has_no_queues or call('EXISTS', KEYS[QUEUE_OFFSET + index]) == 0)
    and call('SET', KEYS[LOCK_OFFSET + index], value, 'NX', 'PX', lease_ms)
end
