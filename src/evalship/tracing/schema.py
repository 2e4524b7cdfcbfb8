"""The tables of traces, for both engines. Format N is made by the first N migrations."""

# Ids sort by time, so the primary keys only grow at their end.
_FORMAT_1 = (
    """CREATE TABLE traces (
        id TEXT PRIMARY KEY,
        started REAL,
        source TEXT,
        outcome TEXT,
        latency INTEGER,  -- Microseconds, as is first_word.
        first_word INTEGER,
        cost REAL,
        cache TEXT,
        escalated INTEGER,
        suite TEXT,
        model TEXT,
        route TEXT,
        expires INTEGER,  -- Unix time in milliseconds.
        shelf INTEGER,  -- The partition that holds its text.
        detail BLOB,
        judged INTEGER,  -- 1 if sampled judges passed it, 0 if not, -1 if they could not say.
        flagged INTEGER
    ) WITHOUT ROWID""",
    "CREATE TABLE drops (time REAL, suite TEXT, count INTEGER)",
)
_FORMAT_2 = (
    "ALTER TABLE traces ADD weight REAL",  # How many replies this judged one stands for.
    "ALTER TABLE traces ADD judge_cost REAL",  # Of the sampled judges' calls that have a price.
    "ALTER TABLE traces ADD judge_unpriced INTEGER",  # How many of their calls have none.
    "ALTER TABLE traces ADD kind TEXT DEFAULT 'model'",
    "ALTER TABLE traces ADD parent TEXT",  # Format 3 leaves it empty.
)
_FORMAT_3 = (
    *(f'ALTER TABLE traces ADD "{name}" TEXT' for name in ("user", "session", "key", "version")),
    "ALTER TABLE traces ADD served_model TEXT",
    "ALTER TABLE traces ADD trace_id TEXT",  # What its steps name as their trace, if it has any.
    "ALTER TABLE traces ADD tools TEXT",  # JSON: a list of [name, whether it failed, calls].
    "ALTER TABLE traces ADD failovers TEXT",  # JSON lines: [model, outcome, skipped, answered by].
    "ALTER TABLE traces ADD trial TEXT",  # The id of the trial of a candidate that it was in.
    "ALTER TABLE traces ADD side INTEGER",  # 0 for the present suite, and 1 for the candidate.
    "ALTER TABLE traces ADD pair TEXT",  # For a shadow's call, the id of the request it repeats.
    "ALTER TABLE traces ADD digest INTEGER",  # A checksum of a request in a trial.
    "CREATE INDEX traces_by_trial ON traces (trial, id) WHERE trial IS NOT NULL",
    "CREATE INDEX traces_by_trace_id ON traces (trace_id) WHERE trace_id IS NOT NULL",
    """CREATE TABLE steps (
        trace TEXT,  -- The id of its row in traces. Its text is under the id "trace/id".
        id TEXT,
        kind TEXT,
        shelf INTEGER,
        expires INTEGER,
        facts TEXT,  -- A TraceRow, as JSON.
        PRIMARY KEY (trace, id)
    ) WITHOUT ROWID""",
    "CREATE INDEX calls_by_id ON steps (id) WHERE kind = 'model'",
    'CREATE INDEX traces_by_user ON traces ("user", id) WHERE "user" IS NOT NULL',
    "CREATE INDEX traces_by_session ON traces (session, id) WHERE session IS NOT NULL",
    "CREATE INDEX traces_by_flag ON traces (id) WHERE flagged = 1",
    # SQLite uses it only for a query that has this term, and so still reads a period in order.
    "CREATE INDEX traces_by_suite ON traces (suite) WHERE suite > ''",
    "CREATE TABLE state (suite TEXT, name TEXT, value TEXT, PRIMARY KEY (suite, name))",
    "CREATE TABLE batches (id TEXT PRIMARY KEY)",  # Those written, so that a retry adds nothing.
    "CREATE TABLE reply_ids (request_id TEXT PRIMARY KEY, reply_id TEXT)",
    "CREATE INDEX requests_by_reply_id ON reply_ids (reply_id)",
    "CREATE TABLE rejections (id TEXT PRIMARY KEY, receipt BLOB)",  # Flagged replies, for caches.
    "CREATE TABLE hash_key (secret BLOB)",
    "CREATE TABLE old_hash_keys (secret BLOB PRIMARY KEY)",  # Of files that were copied in.
    "INSERT INTO hash_key VALUES (randomblob(32))",
)
MIGRATIONS = (_FORMAT_1, _FORMAT_2, _FORMAT_3)
