-- Renews claims. Column: the lease in milliseconds.

local leases_ms = parse_column(1)
local now = require_grace_ended(0)
local Queue

local function renew_claim(index)
  local queue, claim = Queue.read_keys(index, now), Queue.parse_claim(ARGV[CLAIM_OFFSET + index])
  if Queue.is_known_absent(queue, claim.id) then
    return ABSENT
  end
  Queue.normalize_entries(queue)
  local entry = Queue.find_entry(queue, claim.id)
  entry = Queue.renew_entry(queue, entry, claim.limit, leases_ms[index])
  Queue.write_keys(queue)
  return Queue.get_status(queue, entry)
end

local responses = {}
for index, lock_value in ipairs(read_lock_values()) do
  responses[index] = renew_inline(index, lock_value, leases_ms[index])
  if not responses[index] then
    Queue = Queue or load_queue_module_ignoring_oom()
    responses[index] = catch_claim_error(renew_claim, index)
  end
end
return responses
