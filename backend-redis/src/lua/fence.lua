-- Performs a fenced read or write. KEYS[1] is the hash. ARGV is the token as 19 digits and, for a
-- write, the value. Returns the hash's highest token and, for an accepted read, the value.
--
-- Tokens exceed 2^53, so they are compared as fixed-width text, which preserves numeric order.

local key, token, value = KEYS[1], ARGV[1], ARGV[2]
local fence = redis.call('HGET', key, 'fence')
local highest_token = fence and string.match(fence, '^leasehold/1 (%d+)$')
if fence and not (highest_token and #highest_token == 19) then
  return redis.error_reply('FOREIGN ' .. (string.match(fence, '^leasehold/%d+') or 'fence'))
end
if highest_token and highest_token > token then
  return { highest_token, false }
end

if value then
  redis.call('HSET', key, 'fence', 'leasehold/1 ' .. token, 'value', value)
  return { token, false }
end
redis.call('HSET', key, 'fence', 'leasehold/1 ' .. token)
return { token, redis.call('HGET', key, 'value') }
