CREATE TYPE weblog_ingest.agent AS (
    browser text,
    browser_version text,
    os text,
    os_version text,
    device text,
    is_bot boolean
);
COMMENT ON TYPE weblog_ingest.agent IS 'The browser, operating system and device type parsed from a user agent';

CREATE FUNCTION weblog_ingest.user_agent(agent text) RETURNS weblog_ingest.agent
LANGUAGE c STRICT STABLE PARALLEL SAFE COST 20 AS 'MODULE_PATHNAME', 'weblog_user_agent';
COMMENT ON FUNCTION weblog_ingest.user_agent IS 'The browser, system and device of a user agent, and whether it is a bot';

CREATE TYPE weblog_ingest.url AS (
    scheme text,
    host text,
    path text,
    query text,
    fragment text,
    is_asset boolean
);
COMMENT ON TYPE weblog_ingest.url IS 'The parts of a URL';

CREATE FUNCTION weblog_ingest.url_parts(url text) RETURNS weblog_ingest.url
LANGUAGE c STRICT IMMUTABLE PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'weblog_url_parts';
COMMENT ON FUNCTION weblog_ingest.url_parts IS 'The parts of a URL, or of the path and query of a request';

CREATE FUNCTION weblog_ingest.url_params(url text) RETURNS jsonb
LANGUAGE c STRICT IMMUTABLE PARALLEL SAFE COST 20 AS 'MODULE_PATHNAME', 'weblog_url_params';
COMMENT ON FUNCTION weblog_ingest.url_params IS 'The decoded parameters in the query of a URL';

CREATE TYPE weblog_ingest.traffic_source AS (source text, channel text);
COMMENT ON TYPE weblog_ingest.traffic_source IS 'The referring site and its channel';

CREATE FUNCTION weblog_ingest.referrer_source(referrer text) RETURNS weblog_ingest.traffic_source
LANGUAGE c STRICT STABLE PARALLEL SAFE COST 20 AS 'MODULE_PATHNAME', 'weblog_referrer_source';
COMMENT ON FUNCTION weblog_ingest.referrer_source IS 'The source and channel of a referrer, by the table referrers';
