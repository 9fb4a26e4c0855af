CREATE TABLE IF NOT EXISTS `leasehold_locks` (
    name       VARBINARY(1089) NOT NULL PRIMARY KEY,
    log        LONGBLOB        NOT NULL,
    keep_until BIGINT          NOT NULL
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;
