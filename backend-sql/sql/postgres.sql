-- Pages are left half empty and only the name is indexed, so that a write stays on its page.
CREATE TABLE IF NOT EXISTS "leasehold_locks" (
    name       bytea            PRIMARY KEY,
    log        text COLLATE "C" NOT NULL,
    keep_until bigint           NOT NULL
) WITH (fillfactor = 40, toast_tuple_target = 8160);
-- This fails, before anything is locked or changed, if the table is somebody else's.
SELECT name, log, keep_until FROM "leasehold_locks" WHERE false;
-- A log is rewritten too often to be worth compressing. ALTER TABLE waits for every reader and blocks
-- renewals meanwhile, so it is skipped on a table that is already in use.
DO $$ BEGIN
    IF EXISTS (SELECT FROM pg_attribute
               WHERE attrelid = '"leasehold_locks"'::regclass AND attname = 'log' AND attstorage <> 'e') THEN
        ALTER TABLE "leasehold_locks" ALTER log SET STORAGE EXTERNAL;
    END IF;
END $$;

-- Adds a record to the log of each name, and returns the logs. Text arrives in hex.
--
-- As a procedure it keeps its plans with no prepared statement, and it commits before it answers,
-- so a client that stops reading holds no row.
--
-- timeout_ms limits the waits for locks. statement_timeout is unsuitable: it also cancels the wait
-- for a synchronous standby, and the commit is then reported as successful.
CREATE OR REPLACE PROCEDURE "leasehold_locks_append_v2"(
    names text[], records text[], keeps bigint[],
    snapshot_names text[], snapshots text[],
    durable boolean, timeout_ms integer,
    INOUT logs text
) LANGUAGE plpgsql AS $$
DECLARE
    setting text;
    deadline_ms float8 := date_part('epoch', clock_timestamp()) * 1e3 + timeout_ms;
BEGIN
    -- At a stricter level, two writers of one row would fail instead of taking turns.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    setting := set_config('lock_timeout', timeout_ms::text, true);
    setting := set_config('plan_cache_mode', 'force_generic_plan', true);
    IF NOT durable THEN
        setting := set_config('synchronous_commit', 'off', true);
    ELSIF current_setting('synchronous_commit') = 'off' THEN
        setting := set_config('synchronous_commit', 'on', true);
    END IF;

    WITH appended AS (
        INSERT INTO "leasehold_locks" AS stored (name, log, keep_until)
        SELECT
            decode(name, 'hex'),
            E'leasehold-sql/1\n\nat ' || (date_part('epoch', clock_timestamp()) * 1e6)::bigint
                || convert_from(decode(calls, 'hex'), 'UTF8'),
            (date_part('epoch', clock_timestamp()) * 1e6)::bigint + keep
        FROM unnest(names, records, keeps) AS given (name, calls, keep)
        -- lock_timeout applies to each wait, so it is set to the remaining time before each row.
        WHERE set_config(
            'lock_timeout',
            greatest(1, deadline_ms - date_part('epoch', clock_timestamp()) * 1e3)::integer::text,
            true
        ) IS NOT NULL
        ON CONFLICT (name) DO UPDATE
        SET log = stored.log || substr(excluded.log, 17),
            keep_until = greatest(stored.keep_until, excluded.keep_until)
        WHERE starts_with(stored.log, E'leasehold-sql/1\n')
        RETURNING name, log
    )
    SELECT string_agg(encode(name, 'hex') || ' ' || log, E'\t') INTO logs FROM appended;

    -- These rows all exist by now. Unlike a join, an upsert is sure to use the index.
    IF cardinality(snapshots) > 0 THEN
        INSERT INTO "leasehold_locks" AS stored (name, log, keep_until)
        SELECT decode(name, 'hex'), convert_from(decode(snapshot, 'hex'), 'UTF8'), 0
        FROM unnest(snapshot_names, snapshots) AS given (name, snapshot)
        ON CONFLICT (name) DO UPDATE
        SET log = excluded.log || split_part(stored.log, right(excluded.log, 22), 2)
        WHERE strpos(stored.log, right(excluded.log, 22)) > 0;
    END IF;
    COMMIT;
END
$$;
