-- The queue of one lock name. This file is the body of `load_queue_module`, which an uncontended
-- batch never calls.
--
-- A queue is one sorted set whose scores are all 0, so it expires and migrates as a unit. Its
-- members sort as text, and their first letter divides them into four indexes:
--
--   c ID TICKET EXPIRY h|w leased|lingering PERMITS LIMIT CLIENT LABEL    all claims, by id
--   e EXPIRY ID leased|lingering                                          all claims, by expiry
--   h LIMIT ID TICKET PERMITS                                             holders, by limit
--   w TICKET ID PERMITS LIMIT                                             waiters, by ticket
--
-- One additional member is VERSION. While the queue exists, the lock key contains the placeholder
-- `VERSION line HELD_PERMITS`, which excludes other libraries and counts the holders' permits.
-- No acquire, renewal or release reads the whole queue.

local Queue = {}

-- The first waiter's poll interval behind another library's lock, whose release publishes nothing.
local FOREIGN_LOCK_POLL_MS = 20

-- Raises FOREIGN, with the layout version of `value` if it has one.
local function raise_foreign_data(value)
  error('FOREIGN ' .. (match(value, '^leasehold/%d+') or 'queue'), 0)
end

-- Parses a claim argument, ID PERMITS LIMIT CLIENT LABEL. `owner` is CLIENT LABEL.
function Queue.parse_claim(record)
  local id, permits, limit, owner = match(record, '^(%x+) (%d+) (%d+) (%x+ .*)$')
  return id and { id = id, permits = permits, limit = limit, owner = owner, kind = 'leased' }
end

-- Parses a member of the `c` index. `state` is 'h' for a holder and 'w' for a waiter.
local function parse_entry(member)
  local id, ticket, expiry, state, kind, permits, limit, owner =
    match(member, '^c (%x+) (%d+) (%d+) ([hw]) (%l+) (%d+) (%d+) (%x+ .*)$')
  return id and {
    id = id, ticket = ticket, expiry = expiry, state = state, kind = kind,
    permits = permits, limit = limit, owner = owner,
  } or raise_foreign_data('')
end

-- Returns the members of `entry` in the `c` index, the `e` index, and the `h` or `w` index.
local function build_members(entry)
  local id, ticket, permits, limit = entry.id, entry.ticket, entry.permits, entry.limit
  local claim_member = 'c ' .. id .. ' ' .. ticket .. ' ' .. entry.expiry .. ' ' .. entry.state
    .. ' ' .. entry.kind .. ' ' .. permits .. ' ' .. limit .. ' ' .. entry.owner
  local expiry_member = 'e ' .. entry.expiry .. ' ' .. id .. ' ' .. entry.kind
  local state_member = entry.state == 'h'
      and 'h ' .. limit .. ' ' .. id .. ' ' .. ticket .. ' ' .. permits
    or 'w ' .. ticket .. ' ' .. id .. ' ' .. permits .. ' ' .. limit
  return claim_member, expiry_member, state_member
end

-- Returns the members that start with `prefix` and a space. '!' is the character after the space.
function Queue.get_members(queue, prefix, max_count)
  local lower_bound, upper_bound = '[' .. prefix .. ' ', '(' .. prefix .. '!'
  return call('ZRANGE', queue.key, lower_bound, upper_bound, 'BYLEX', 'LIMIT', '0', max_count or '-1')
end

function Queue.get_first_member(queue, prefix)
  return Queue.get_members(queue, prefix, '1')[1]
end

function Queue.find_entry(queue, id)
  local member = Queue.get_first_member(queue, 'c ' .. id)
  return member and parse_entry(member)
end

function Queue.add_entry(queue, entry)
  local claim_member, expiry_member, state_member = build_members(entry)
  call('ZADD', queue.key, '0', claim_member, '0', expiry_member, '0', state_member, '0', VERSION)
  if entry.state == 'h' then
    queue.held_permits = queue.held_permits + entry.permits
  end
end

function Queue.remove_entry(queue, entry)
  call('ZREM', queue.key, build_members(entry))
  if entry.state == 'h' then
    queue.held_permits = queue.held_permits - entry.permits
  end
end

-- Reads the keys of the claim at `index`, and writes nothing. `now` is in microseconds.
--
-- If the lock key exists, its value sets one field: `has_placeholder` for the queue's placeholder,
-- `inline_entry` for an uncontended claim, or `foreign_value` for another library's lock.
function Queue.read_keys(index, now)
  local queue = {
    lock_key = KEYS[LOCK_OFFSET + index], key = KEYS[QUEUE_OFFSET + index],
    held_permits = 0, now_ms = math.floor(now / 1000),
  }
  queue.exists = call('ZSCORE', queue.key, VERSION)
  if not queue.exists and call('EXISTS', queue.key) == 1 then
    local version = call('ZRANGE', queue.key, '[leasehold/', '+', 'BYLEX', 'LIMIT', '0', '1')[1]
    raise_foreign_data(version or '')
  end
  local value = call('GET', queue.lock_key)
  if value and find(value, '^leasehold/%d+ ') then
    local held_permits = match(value, '^leasehold/1 line (%d+)$')
    if held_permits then
      queue.has_placeholder = true
      queue.held_permits = queue.exists and tonumber(held_permits) or 0
    else
      local ticket, record = match(value, '^leasehold/1 (%d+) (.*)$')
      local entry = ticket and Queue.parse_claim(record) or raise_foreign_data(value)
      entry.ticket, entry.state = ticket, 'h'
      entry.expiry = format_number(math.max(call('PEXPIRETIME', queue.lock_key), 0))
      queue.inline_entry = entry
    end
  elseif value then
    queue.foreign_value = value
  end
  return queue
end

-- Returns the claim id that `inspect` and a forced release use for another library's lock.
function Queue.get_foreign_id(queue)
  return queue.foreign_value and string.sub(redis.sha1hex(queue.foreign_value), 1, 32)
end

-- Returns true if the keys alone prove that claim `id` is absent, so no queue has to be created.
function Queue.is_known_absent(queue, id)
  return not (queue.exists or queue.inline_entry and queue.inline_entry.id == id)
end

-- Makes the sorted set contain exactly the live claims: moves an inline claim into it, and removes
-- the expired claims. Must be called before any other change.
function Queue.normalize_entries(queue)
  local function remove_entries(members, id_pattern)
    for _, member in ipairs(members) do
      local entry = Queue.find_entry(queue, match(member, id_pattern) or '')
      Queue.remove_entry(queue, entry or raise_foreign_data(''))
    end
  end
  -- Deleting the lock key ends its holds, because another library may have acquired it since.
  if queue.exists and not queue.has_placeholder then
    remove_entries(Queue.get_members(queue, 'h'), '^h %d+ (%x+)')
    queue.held_permits = 0
  end
  if queue.inline_entry then
    Queue.add_entry(queue, queue.inline_entry)
  end
  local expired = call('ZRANGE', queue.key, '[e ', '(e ' .. format_number(queue.now_ms), 'BYLEX')
  remove_entries(expired, '^e %d+ (%x+)')
end

-- Applies the admission rule to a claim that has only holders ahead of it.
local function can_hold(queue, permits, limit)
  local total_permits = queue.held_permits + permits
  if queue.foreign_value or total_permits > tonumber(limit) then
    return false
  end
  local min_limit_holder = queue.held_permits > 0 and Queue.get_first_member(queue, 'h')
  return not min_limit_holder or total_permits <= tonumber(match(min_limit_holder, '^h (%d+)'))
end

-- Publishes `message` on the channel of the client that owns `entry`, unless the entry lingers.
local function notify_client(entry, message)
  if entry.kind == 'leased' then
    local channel = match(MARKER_KEY, '^[^/]+') .. '/wake:' .. match(entry.owner, '^%x+')
    call('PUBLISH', channel, entry.id .. ' ' .. message)
  end
end

-- Promotes the waiters that can now hold, and notifies their clients. `caller_entry` is updated in
-- place and is not notified of its grant, because the response reports it. `has_advanced` is true
-- if a claim has just been released. Returns true if a waiter remains.
function Queue.promote_waiters(queue, caller_entry, has_advanced)
  local function get_entry(id)
    return caller_entry and caller_entry.id == id and caller_entry
      or Queue.find_entry(queue, id)
      or raise_foreign_data('')
  end
  while true do
    local waiter = Queue.get_first_member(queue, 'w')
    if not waiter then
      return false
    end
    local id, permits, limit = match(waiter, '^w %d+ (%x+) (%d+) (%d+)$')
    if not can_hold(queue, permits or raise_foreign_data(''), limit) then
      -- A linger or another library's lock may expire before the first waiter's next poll.
      if has_advanced
        and (queue.foreign_value or find(Queue.get_first_member(queue, 'e'), 'lingering$'))
      then
        notify_client(get_entry(id), 'look')
      end
      return true
    end
    local entry, grant_suffix = get_entry(id), queue.held_permits == 0 and ' alone' or ' shared'
    -- A script cannot be killed after its first write, so corrupt data must not loop forever.
    if entry.state ~= 'w' then
      raise_foreign_data('')
    end
    Queue.remove_entry(queue, entry)
    entry.state, has_advanced = 'h', true
    Queue.add_entry(queue, entry)
    if entry ~= caller_entry then
      notify_client(entry, entry.ticket .. grant_suffix)
    end
  end
end

-- Returns true if the keys alone prove that a new `claim` would wait, so no queue has to be created.
function Queue.must_wait(queue, claim)
  local holder = queue.inline_entry
  return Queue.is_known_absent(queue, claim.id) and (
    queue.foreign_value
    or holder and holder.permits + claim.permits > math.min(holder.limit, claim.limit)
  )
end

-- Appends `claim` and returns its entry. Returns nil if it cannot hold and `can_wait` is false.
function Queue.enqueue_claim(queue, claim, ticket, lease_ms, can_wait)
  local is_held = not Queue.promote_waiters(queue) and can_hold(queue, claim.permits, claim.limit)
  if is_held or can_wait then
    claim.ticket, claim.expiry = format_number(ticket), format_number(queue.now_ms + lease_ms)
    claim.state = is_held and 'h' or 'w'
    Queue.add_entry(queue, claim)
    return claim
  end
end

-- Extends the lease of `entry`, and applies a higher `limit` or a `raised_ticket`. Returns the
-- entry, unless it is nil or lingering.
function Queue.renew_entry(queue, entry, limit, lease_ms, raised_ticket)
  local leased_entry = entry and entry.kind == 'leased' and entry
  if leased_entry then
    Queue.remove_entry(queue, entry)
    entry.expiry = format_number(math.max(entry.expiry, queue.now_ms + lease_ms))
    if tonumber(limit) > tonumber(entry.limit) then
      entry.limit = limit
    end
    if raised_ticket then
      entry.ticket, entry.state = raised_ticket, 'w'
    end
    Queue.add_entry(queue, entry)
  end
  Queue.promote_waiters(queue, leased_entry)
  return leased_entry
end

-- Writes the placeholder and sets both keys to expire with the last claim, or deletes them if the
-- queue is empty. Must be called after any change.
function Queue.write_keys(queue)
  local last_member = call('ZRANGE', queue.key, '(e!', '[e ', 'BYLEX', 'REV', 'LIMIT', '0', '1')[1]
  if last_member then
    local expiry = match(last_member, '^e 0*(%d+) ') or raise_foreign_data('')
    call('PEXPIREAT', queue.key, expiry)
    if not queue.foreign_value then
      local placeholder = VERSION .. ' line ' .. format_number(queue.held_permits)
      call('SET', queue.lock_key, placeholder, 'PXAT', expiry)
    end
  elseif queue.foreign_value then
    call('DEL', queue.key)
  else
    call('DEL', queue.key, queue.lock_key)
  end
end

-- Returns ABSENT if there is no `entry`, and the ticket for a holder. For a waiter, returns the
-- ticket, the 1-based position among the waiters, and the delay of the next poll in milliseconds.
function Queue.get_status(queue, entry)
  if not entry then
    return ABSENT
  elseif entry.state == 'h' then
    return tonumber(entry.ticket)
  end
  local position = call('ZLEXCOUNT', queue.key, '[w ', '(w ' .. entry.ticket) + 1
  local poll_delay_ms = match(Queue.get_first_member(queue, 'e'), '^e (%d+)') - queue.now_ms + 1
  if queue.foreign_value then
    poll_delay_ms = math.min(poll_delay_ms, position * FOREIGN_LOCK_POLL_MS)
  end
  return { tonumber(entry.ticket), position, poll_delay_ms }
end

-- Returns the live claims, each as ID TICKET PERMITS LIMIT REMAINING_MS KIND LABEL. Another
-- library's lock has ticket 0, and a negative REMAINING_MS if it has no expiry.
function Queue.list_entries(queue)
  local rows = {}
  local function append_row(entry)
    local remaining_ms = entry.expiry - queue.now_ms
    if remaining_ms >= 0 then
      local label = match(entry.owner, '^%x+ (.*)$')
      rows[#rows + 1] =
        { entry.id, entry.ticket, entry.permits, entry.limit, remaining_ms, entry.kind, label }
    end
  end
  if queue.foreign_value then
    local remaining_ms, label = call('PTTL', queue.lock_key), string.sub(queue.foreign_value, 1, 1024)
    rows[1] = { Queue.get_foreign_id(queue), 0, 1, 1, remaining_ms, 'leased', label }
  elseif queue.inline_entry then
    append_row(queue.inline_entry)
  end
  for _, member in ipairs(Queue.get_members(queue, 'c')) do
    local entry = parse_entry(member)
    if queue.has_placeholder or entry.state == 'w' then
      append_row(entry)
    end
  end
  return rows
end

return Queue
