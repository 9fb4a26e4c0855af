"""Increments a counter non-atomically while holding redis-py's Lock.

Usage: increment_counter.py PACKAGE_DIRECTORY PORT LOCK_KEY COUNTER_KEY UPDATE_COUNT
"""

import sys
import time


def increment_counter(port: int, lock_key: str, counter_key: str, update_count: int) -> None:
    import redis

    client = redis.Redis(host="127.0.0.1", port=port)
    for _ in range(update_count):
        with client.lock(lock_key, timeout=60, sleep=0.001):
            value = int(client.get(counter_key) or 0)
            time.sleep(0.002)
            client.set(counter_key, value + 1)
        time.sleep(0.002)


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    increment_counter(int(sys.argv[2]), sys.argv[3], sys.argv[4], int(sys.argv[5]))
