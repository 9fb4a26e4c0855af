-- Helpers for the scripts that renew or release existing claims.

-- When Redis is out of memory, it rejects a script only if the first write can allocate memory.
-- Renewals and releases must still succeed, so their first write is a no-op PERSIST.
local function load_queue_module_ignoring_oom()
  call('PERSIST', MARKER_KEY)
  return load_queue_module()
end

-- Returns the value of each claim's lock key, or false where the key is missing.
local function read_lock_values()
  return call('MGET', unpack(KEYS, LOCK_OFFSET + 1, LOCK_OFFSET + claim_count))
end

-- Returns true if `lock_value` is an inline claim that matches the argument at `index`.
local function is_inline_claim(index, lock_value)
  return lock_value
    and find(lock_value, ARGV[CLAIM_OFFSET + index], ID_POSITION, true) == ID_POSITION
end

-- Renews the claim at `index` and returns its ticket, if it is inline and its limit is unchanged.
local function renew_inline(index, lock_value, lease_ms)
  if is_inline_claim(index, lock_value) then
    call('PEXPIRE', KEYS[LOCK_OFFSET + index], lease_ms, 'GT')
    return tonumber(string.sub(lock_value, #VERSION + 2, ID_POSITION - 2))
  end
end
