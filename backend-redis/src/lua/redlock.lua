-- Helpers for the Redlock scripts. Columns: the lease in milliseconds, the ticket, and 1 if the
-- claim is known to hold. ARGV ends with the ticket window in microseconds and this server's issuer
-- id. A response ends with the server's run_id and time.
--
-- Each name has a sorted set of the tickets that this server has issued. Its last member is the
-- name's counter. A ticket is within the window around the clock when it is issued, so older
-- tickets can be deleted.

local leases_ms, tickets, held_flags = parse_column(1), parse_column(2), parse_column(3)
local TICKETS_OFFSET = 1 + 2 * claim_count
local TICKET_WINDOW, ISSUER_ID = tonumber(ARGV[#ARGV - 1]), tonumber(ARGV[#ARGV])
-- A ticket is a multiple of ISSUER_COUNT plus the id of its issuer.
local ISSUER_COUNT = 16

local now, _, run_id = require_grace_ended(0)
local min_ticket, max_ticket = now - TICKET_WINDOW, now + TICKET_WINDOW

local function read_counter(index)
  local last_ticket = call('ZRANGE', KEYS[TICKETS_OFFSET + index], '-1', '-1')[1]
  if last_ticket and not (#last_ticket == 16 and find(last_ticket, '^%d+$')) then
    error('FOREIGN tickets', 0)
  end
  return tonumber(last_ticket or 0)
end

-- Returns `ticket` as text, and the expiry time of a set whose last member it is. The result is
-- cached, because most claims of a batch have the same ticket.
local cached_ticket, cached_text, cached_expiry
local function format_ticket(ticket)
  if ticket ~= cached_ticket then
    cached_ticket, cached_text = ticket, format_number(ticket)
    cached_expiry = string.format('%.0f', math.ceil((ticket + TICKET_WINDOW) / 1000))
  end
  return cached_text, cached_expiry
end

-- Records `ticket`, which raises the name's `counter` if it is higher. Returns false if another
-- claim has had the ticket. Issuer ids prevent that, unless clients list the servers in different
-- orders.
local function record_ticket(index, ticket, counter)
  local key, ticket_text, expiry = KEYS[TICKETS_OFFSET + index], format_ticket(ticket)
  if counter > 0 then
    call('ZREMRANGEBYLEX', key, '-', '(' .. format_number(min_ticket))
  end
  local is_new = call('ZADD', key, '0', ticket_text) == 1
  if ticket > counter then
    call('PEXPIREAT', key, expiry)
  end
  return is_new
end

-- Extends Queue.get_status with the data that the client needs to merge the servers' queues: a
-- holder's ticket if `entry` waits, and otherwise its predecessors, unless `is_known_held` is true.
local function get_node_status(Queue, queue, entry, is_known_held)
  local status = Queue.get_status(queue, entry)
  if not entry
    or entry.state == 'h' and (is_known_held or queue.held_permits == tonumber(entry.permits))
  then
    return status
  end
  local min_limit, holder_ticket =
    match(Queue.get_first_member(queue, 'h') or '', '^h (%d+) %x+ (%d+)')
  if entry.state == 'w' then
    status[4] = tonumber(holder_ticket or 0)
    return status
  end
  -- A sum is sufficient if the limit allows counting every server's holders separately, as it does
  -- for readers.
  if queue.held_permits * ISSUER_COUNT <= tonumber(min_limit) then
    return { status, { { '', queue.held_permits - entry.permits, min_limit } } }
  end
  local predecessors = {}
  for _, holder in ipairs(Queue.get_members(queue, 'h')) do
    local limit, id, ticket, permits = match(holder, '^h (%d+) (%x+) (%d+) (%d+)$')
    if tonumber(ticket) < status then
      predecessors[#predecessors + 1] = { id, permits, limit }
    end
  end
  return { status, predecessors }
end
