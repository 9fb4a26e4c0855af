CREATE TABLE IF NOT EXISTS "leasehold_locks" (
    name       BLOB    NOT NULL PRIMARY KEY,
    log        TEXT    NOT NULL,
    keep_until INTEGER NOT NULL
) WITHOUT ROWID;
