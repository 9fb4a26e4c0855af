-- Enqueues each claim at its proposed ticket or a higher one. A non-waiting claim is enqueued too,
-- because a single server cannot determine whether it will hold.

local Queue

-- One EXISTS call shows that no name has a counter, except the counters that this batch creates.
local has_no_counters =
  call('EXISTS', unpack(KEYS, TICKETS_OFFSET + 1, TICKETS_OFFSET + claim_count)) == 0
local visited_keys = {}

local function propose_claim(index)
  local tickets_key, ticket = KEYS[TICKETS_OFFSET + index], tonumber(tickets[index])
  local lease_ms = leases_ms[index]
  local counter = has_no_counters and not visited_keys[tickets_key] and 0 or read_counter(index)
  visited_keys[tickets_key] = true
  if ticket <= counter or ticket < min_ticket then
    ticket = (math.floor(math.max(counter, min_ticket) / ISSUER_COUNT) + 1) * ISSUER_COUNT + ISSUER_ID
  end
  if ticket <= max_ticket and acquire_inline(index, format_ticket(ticket), lease_ms) then
    record_ticket(index, ticket, counter)
    return ticket
  end

  Queue = Queue or load_queue_module()
  local queue, claim = Queue.read_keys(index, now), Queue.parse_claim(ARGV[CLAIM_OFFSET + index])
  Queue.normalize_entries(queue)
  local existing_entry = Queue.find_entry(queue, claim.id)
  local entry
  if existing_entry then
    entry = Queue.renew_entry(queue, existing_entry, claim.limit, lease_ms)
  elseif ticket <= max_ticket then
    record_ticket(index, ticket, counter)
    entry = Queue.enqueue_claim(queue, claim, ticket, lease_ms, true)
  end
  Queue.write_keys(queue)
  if not (existing_entry or entry) then
    error('WINDOW exceeded', 0)
  end
  return get_node_status(Queue, queue, entry, held_flags[index] == '1')
end

local responses = {}
for index = 1, claim_count do
  responses[index] = catch_claim_error(propose_claim, index)
end
responses[claim_count + 1], responses[claim_count + 2] = run_id, now
return responses
