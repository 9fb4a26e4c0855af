-- Renews each claim. A claim stored below its final ticket is raised to that ticket, or removed if
-- it cannot be raised. This script never lowers a ticket and never creates a claim.

local Queue

local function confirm_claim(index)
  local queue, claim = Queue.read_keys(index, now), Queue.parse_claim(ARGV[CLAIM_OFFSET + index])
  if Queue.is_known_absent(queue, claim.id) then
    return ABSENT
  end
  local counter, ticket = read_counter(index), tonumber(tickets[index])
  Queue.normalize_entries(queue)
  local entry = Queue.find_entry(queue, claim.id)
  local is_below_ticket = entry and entry.kind == 'leased' and ticket > tonumber(entry.ticket)
  local is_raised = is_below_ticket and min_ticket <= ticket and ticket <= max_ticket
    and record_ticket(index, ticket, counter)
  -- At the lower ticket, the entry could deadlock with a claim that it waits for on another server.
  if is_below_ticket and not is_raised then
    Queue.remove_entry(queue, entry)
    entry = nil
  end
  local raised_ticket = is_raised and format_number(ticket)
  entry = Queue.renew_entry(queue, entry, claim.limit, leases_ms[index], raised_ticket)
  Queue.write_keys(queue)
  return get_node_status(Queue, queue, entry, held_flags[index] == '1')
end

local responses = {}
for index, lock_value in ipairs(read_lock_values()) do
  responses[index] = renew_inline(index, lock_value, leases_ms[index])
  if not responses[index] or responses[index] < tonumber(tickets[index]) then
    Queue = Queue or load_queue_module_ignoring_oom()
    responses[index] = catch_claim_error(confirm_claim, index)
  end
end
responses[claim_count + 1], responses[claim_count + 2] = run_id, now
return responses
