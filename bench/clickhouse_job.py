"""The topic-to-table benchmark for ClickHouse, without the GeoIP lookup. Runs in chdb's virtualenv."""

import sys
from pathlib import Path

from chdb import session

brokers, topic, group, server, password = sys.argv[1:]
columns = "ip String, referrer String, host String, url String"
# By default the client waits for a second whenever its queue is full.
Path("clickhouse.xml").write_text(
    "<clickhouse><kafka><fetch_queue_backoff_ms>5</fetch_queue_backoff_ms>"
    "<max_partition_fetch_bytes>4194304</max_partition_fetch_bytes></kafka></clickhouse>"
)
clickhouse = session.Session(":memory:?config-file=clickhouse.xml")
clickhouse.query(
    f"""CREATE TABLE events ({columns}, event_time String) ENGINE = Kafka('{brokers}', '{topic}', '{group}', 'JSONEachRow')
        SETTINGS kafka_commit_on_select = 1, kafka_max_block_size = 100000"""
)
clickhouse.query(
    f"""CREATE TABLE target ({columns}, event_timestamp String)
        ENGINE = PostgreSQL('{server}', 'postgres', 'processed_events', 'postgres', '{password}')"""
)
# In chdb, a materialized view on a Kafka table inserts no rows.
while True:
    clickhouse.query(
        "INSERT INTO target SELECT * FROM events SETTINGS stream_like_engine_allow_direct_select = 1"
    )
