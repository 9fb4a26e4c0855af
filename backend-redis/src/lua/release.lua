-- Releases claims by id. Column: the linger in milliseconds. Returns 1 for each claim that existed.

local lingers_ms = parse_column(1)
local Queue, now, grace_remaining

local function release_claim(index)
  local queue, id = Queue.read_keys(index, now), ARGV[CLAIM_OFFSET + index]
  local linger_ms = tonumber(lingers_ms[index])
  local is_foreign_lock = linger_ms == 0 and Queue.get_foreign_id(queue) == id
  if is_foreign_lock then
    call('DEL', queue.lock_key)
    queue.foreign_value = nil
  elseif Queue.is_known_absent(queue, id) then
    return 0
  end
  Queue.normalize_entries(queue)
  local entry = Queue.find_entry(queue, id)
  if entry then
    Queue.remove_entry(queue, entry)
    if linger_ms > 0 then
      entry.expiry, entry.kind = format_number(queue.now_ms + linger_ms), 'lingering'
      Queue.add_entry(queue, entry)
    end
  end
  -- A queue restored from an old snapshot may not contain the current holder, so no waiter is
  -- promoted during the grace period.
  if grace_remaining == 0 then
    Queue.promote_waiters(queue, nil, true)
  end
  Queue.write_keys(queue)
  return (entry or is_foreign_lock) and 1 or 0
end

local responses, inline_keys = {}, {}
for index, lock_value in ipairs(read_lock_values()) do
  if lingers_ms[index] == '0' and is_inline_claim(index, lock_value) then
    responses[index], inline_keys[#inline_keys + 1] = 1, KEYS[LOCK_OFFSET + index]
  end
end
if #inline_keys > 0 then
  call('DEL', unpack(inline_keys))
end
if #inline_keys == claim_count then
  return 1
end

Queue = load_queue_module_ignoring_oom()
now, grace_remaining = check_marker(0)
for index = 1, claim_count do
  responses[index] = responses[index] or catch_claim_error(release_claim, index)
end
return responses
