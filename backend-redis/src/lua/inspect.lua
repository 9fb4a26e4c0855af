-- Returns the queue entries of each lock key. Takes no claim arguments, and writes nothing.

local Queue, time = load_queue_module(), call('TIME')

local function inspect_queue(index)
  return Queue.list_entries(Queue.read_keys(index, time[1] * 1e6 + time[2]))
end

local responses = {}
for index = 1, claim_count do
  responses[index] = catch_claim_error(inspect_queue, index)
end
return responses
