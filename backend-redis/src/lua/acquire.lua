-- Enqueues claims. Columns: the lease in milliseconds, and 1 if the claim can wait.

local leases_ms, wait_flags = parse_column(1), parse_column(2)
local now, first_ticket = require_grace_ended(claim_count)
local Queue

local function acquire_claim(index)
  local queue, claim = Queue.read_keys(index, now), Queue.parse_claim(ARGV[CLAIM_OFFSET + index])
  local lease_ms, can_wait = leases_ms[index], wait_flags[index] == '1'
  if not can_wait and Queue.must_wait(queue, claim) then
    return ABSENT
  end
  Queue.normalize_entries(queue)
  local entry = Queue.find_entry(queue, claim.id)
  if entry then
    entry = Queue.renew_entry(queue, entry, claim.limit, lease_ms)
  else
    entry = Queue.enqueue_claim(queue, claim, first_ticket + index - 1, lease_ms, can_wait)
  end
  Queue.write_keys(queue)
  return Queue.get_status(queue, entry)
end

-- Tickets order only the claims of one name, so all uncontended claims can share `first_ticket`.
local ticket_text, responses = format_number(first_ticket), {}
for index = 1, claim_count do
  if acquire_inline(index, ticket_text, leases_ms[index]) then
    responses[index] = first_ticket
  else
    Queue = Queue or load_queue_module()
    responses[index] = catch_claim_error(acquire_claim, index)
  end
end
return Queue and responses or first_ticket
