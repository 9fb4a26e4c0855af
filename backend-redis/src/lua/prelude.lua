-- The first part of every lock script. A script processes a batch of `claim_count` claims:
--
--   KEYS  the marker key, then `claim_count` each of lock keys, queue keys and, for Redlock,
--         ticket keys
--   ARGV  claim_count, the grace period in microseconds, 1 to check the eviction policy, the
--         Sentinel epoch or '', `claim_count` claims or ids, then the script's numeric columns
--
-- A script returns an array with one value per claim, or one number that applies to every claim.
--
-- Lua numbers are exact up to 2^53, but `tostring` keeps only 14 digits. Tickets and timestamps
-- therefore use `format_number`, whose fixed width also makes text order equal numeric order.

local call, find, match, KEYS, ARGV = redis.call, string.find, string.match, KEYS, ARGV

local VERSION = 'leasehold/1'
local MARKER_KEY, claim_count = KEYS[1], tonumber(ARGV[1])

-- The claim at `index` uses KEYS[LOCK_OFFSET + index], KEYS[QUEUE_OFFSET + index] and
-- ARGV[CLAIM_OFFSET + index].
local LOCK_OFFSET, QUEUE_OFFSET, CLAIM_OFFSET = 1, 1 + claim_count, 4

-- An uncontended claim is stored inline, as the value of its lock key:
-- VERSION TICKET ID PERMITS LIMIT CLIENT LABEL. This is the position of ID in that value.
local ID_POSITION = 30

local ABSENT = 0

-- Formats `number` as 16 zero-padded digits.
local function format_number(number)
  -- This is faster than '%016.0f', and each half fits in an integer on a 32-bit server.
  local low_digits = math.fmod(number, 1e8)
  return string.format('%08d%08d', (number - low_digits) / 1e8, low_digits)
end

-- Returns one value per claim. A column is one argument, which contains either a space-separated
-- number per claim or one number for all claims.
local function parse_column(column_index)
  local argument, values = ARGV[CLAIM_OFFSET + claim_count + column_index], {}
  local iterator = find(argument, ' ', 1, true) and string.gmatch(argument, '%d+')
  for index = 1, claim_count do
    values[index] = iterator and iterator() or argument
  end
  return values
end

-- Calls `handler(index)`. An error becomes the response for that claim, and the batch continues.
local function catch_claim_error(handler, index)
  local succeeded, result = pcall(handler, index)
  return succeeded and result or redis.error_reply(result)
end
